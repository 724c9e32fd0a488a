//! The limits of a request.

use std::time::{Duration, Instant};

use logitguard::engine::{Engine, EngineConfig, Request};
use logitguard::limits::*;
use logitguard::model::{Batch, Model, ModelSpec};
use logitguard::text::Vocabulary;
use logitguard::{
    BoxError, Error, Logits, RepetitionDetection, Sampler, SamplerConfig, SamplingParams, StopWord,
};

use crate::caps::within;

const WIDTH: usize = 8192;
const CONTEXT: usize = 1 << 16;
const BATCH: usize = 16;

/// Always prefers token 0, whose text is "a".
struct Monotonous(Vec<f32>);

impl Model for Monotonous {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(WIDTH, CONTEXT)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        self.0.resize(batch.logit_rows() * WIDTH, 0.0);
        self.0.iter_mut().step_by(WIDTH).for_each(|logit| *logit = 500.0);
        Ok(Logits::new(&self.0, WIDTH)?)
    }
}

fn engine() -> Engine<Monotonous> {
    let vocabulary = Vocabulary::new((0..WIDTH).map(|id| if id == 0 { "a" } else { "z" }));
    let config =
        EngineConfig::new().with_max_batch(BATCH).with_kv_tokens(CONTEXT).with_vocabulary(vocabulary.into());
    Engine::new(Monotonous(Vec::new()), config.with_draft_tokens(MAX_DRAFT_TOKENS)).unwrap()
}

/// Words and strings that the output comes close to, and never completes.
fn words(count: usize, tokens: usize) -> impl Iterator<Item = Vec<u32>> {
    (0..count).map(move |index| [vec![0; tokens - 2], vec![1 + (index % 4096) as u32, 0]].concat())
}

fn stops(count: usize, bytes: usize) -> Vec<String> {
    (0..count).map(|index| format!("{}{:04}", "a".repeat(bytes - 4), index % 4096)).collect()
}

type Setter = fn(SamplingParams, usize) -> SamplingParams;

/// Each sets a parameter to its limit, times the given factor.
const PARAMETERS: [(&str, Setter); 11] = [
    ("dry_sequence_breakers", |it, by| {
        let words = (0..(MAX_BREAKERS * by) as u32).map(|index| [index % 4096, 1 + index / 4096 % 4096]);
        it.with_dry_multiplier(0.1)
            .with_dry_base(1.0)
            .with_dry_penalty_last_n(-1)
            .with_dry_sequence_breakers(words)
    }),
    ("logit_bias", |it, by| it.with_logit_bias((0..(MAX_LOGIT_BIASES * by) as u32).map(|id| (id, 100.0)))),
    ("allowed_token_ids", |it, by| {
        it.with_allowed_token_ids((0..MAX_VOCAB_SIZE * by).map(|id| (id % WIDTH) as u32))
    }),
    ("bad_words", |it, by| it.with_bad_words(words(MAX_WORDS, MAX_WORD_TOKENS * by))),
    ("stop_words", |it, by| {
        it.with_stop_words(words(MAX_WORDS * by, MAX_WORD_TOKENS).map(StopWord::spanning))
    }),
    ("stop_token_ids", |it, by| it.with_stop_token_ids((1..).take(MAX_STOP_IDS * by))),
    ("repetition_detection", |it, by| {
        it.with_repetition_detection(RepetitionDetection::new(1..=MAX_RUN_LENGTH * by, MAX_RUN_LENGTH))
    }),
    ("logprob_token_ids", |it, by| it.with_logprob_token_ids((0..).take(MAX_LOGPROB_TOKEN_IDS * by))),
    ("logprobs", |it, by| it.with_logprobs(20 * by)),
    ("frequency_penalty", |it, by| it.with_frequency_penalty(-2.0 * by as f32)),
    ("presence_penalty", |it, by| it.with_presence_penalty(2.0 * by as f32)),
];

/// Submits under a cap that stands for "stalls no one", and runs to the end.
fn run(name: &str, request: Request, tokens: usize, mebibytes: usize) {
    let (mut engine, n) = (engine(), request.n());
    within(name, 60, mebibytes, || {
        let started = Instant::now();
        let handle = engine.submit(request).unwrap();
        println!("  set-up: {:.1?}", started.elapsed());
        assert!(started.elapsed() < Duration::from_secs(2), "{name}: the set-up stalls the engine");
        let choices = &engine.wait(&handle).unwrap().choices;
        assert!(
            choices.len() == n && choices.iter().all(|choice| choice.text == "a".repeat(tokens)),
            "{name}"
        );
    });
}

fn assert_refused(name: &str, request: Request) {
    let mut engine = engine();
    let error = within(&format!("{name}, ten times"), 2, 20, || engine.submit(request).unwrap_err());
    assert!(matches!(&error, Error::Invalid { field, .. } if field.starts_with(name)), "{name}: {error}");
}

pub fn reach_and_pass_the_limits() {
    let short = || SamplingParams::new().with_seed(1).with_max_tokens(3);
    let request = |params| Request::new([0; 1024], params);
    for (name, set) in PARAMETERS {
        run(name, request(set(short(), 1)).with_n(MAX_CHOICES), 3, 64);
        assert_refused(name, request(set(short(), 10)));
    }
    let stopping = |params| request(params).with_stop(stops(MAX_WORDS, MAX_STOP_BYTES));
    run("stop", stopping(short()).with_n(MAX_CHOICES), 3, 40);
    run("stop, nearly matched", stopping(short().with_max_tokens(5000)), 5000, 40);
    let one_long_stop = request(short().with_max_tokens(5000)).with_stop(stops(1, MAX_STOP_BYTES));
    run("one stop, nearly matched", one_long_stop.with_n(BATCH), 5000, 64);
    assert_refused("stop", request(short()).with_stop(stops(10 * MAX_WORDS, MAX_STOP_BYTES)));
    assert_refused("stop", request(short()).with_stop(stops(1, 10 * MAX_STOP_BYTES)));
    assert_refused("n", request(short()).with_n(10 * MAX_CHOICES));

    let prompt = || Vec::from_iter((0..CONTEXT as u32 / 2).map(|at| at.wrapping_mul(at) % 8191));
    run("a long prompt", Request::new(prompt(), short()).with_n(MAX_CHOICES), 3, 40);
    let all = || PARAMETERS.iter().fold(short(), |params, (_, set)| set(params, 1));
    let together = Request::new(prompt(), all()).with_stop(stops(MAX_WORDS, MAX_STOP_BYTES));
    run("all together", together.with_n(MAX_CHOICES).with_prompt_logprobs(20), 3, 128);

    loops_cost_nothing_for_each_copy();
    a_released_request_keeps_only_its_tokens();
}

/// Every even size nearly has its 1,024 copies, at every token. Comparing them again would take minutes.
fn loops_cost_nothing_for_each_copy() {
    let mut sampler = Sampler::cpu(SamplerConfig::new(WIDTH)).unwrap();
    let rule = RepetitionDetection::new(512..=MAX_RUN_LENGTH, MAX_RUN_LENGTH);
    let slot = sampler.admit(&SamplingParams::new().with_repetition_detection(rule), &[]).unwrap();
    let output = Vec::from_iter((0..1 << 20).map(|at| if at % 500_000 == 0 { 2 } else { at % 2 }));
    within("repetition_detection over 2^20 tokens", 30, 16, || {
        assert_eq!(sampler.append(slot, &output).unwrap().end(), None);
        assert_eq!(sampler.truncate(slot, 999_999).unwrap().end(), None);
    });
}

fn a_released_request_keeps_only_its_tokens() {
    let mut sampler = Sampler::cpu(SamplerConfig::new(WIDTH)).unwrap();
    let release =
        |_| sampler.admit(&SamplingParams::new(), &[1]).and_then(|slot| sampler.release(slot)).unwrap();
    within("2,000 released requests", 10, 2, || Vec::from_iter((0..2000).map(release)));
}

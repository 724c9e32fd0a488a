//! Short ways to drive a sampler.

use std::fmt::Debug;

use logitguard::{
    Backend, DrawMethod, End, Error, GrammarMasks, Logits, LogprobsMode, Outcome, Result, Sampler,
    SamplerConfig, SamplingParams, Slot, Step, TokenId,
};
use proptest::test_runner::{Config, RngSeed};

use crate::common::BACKENDS;

pub const NEVER: f32 = f32::NEG_INFINITY;
pub const DRAWS: [DrawMethod; 2] = [DrawMethod::Cumulative, DrawMethod::Gumbel];

/// An emulated row takes milliseconds, so a run that includes CUDA has a tenth of the cases.
pub fn cases(cases: u32) -> Config {
    Config {
        cases: if BACKENDS.contains(&Backend::Cuda) { cases.div_ceil(10) } else { cases },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 500,
        ..Config::default()
    }
}

/// A sampler on each backend. The harness shows the printed name when a test fails.
pub fn samplers(config: SamplerConfig) -> impl Iterator<Item = Sampler> {
    BACKENDS.iter().map(move |&backend| {
        println!("on {backend:?}");
        Sampler::new(backend, config.clone()).unwrap()
    })
}

/// A config under which a request may list its whole distribution.
pub fn listing(vocab_size: usize) -> SamplerConfig {
    SamplerConfig::new(vocab_size).with_max_logprobs(vocab_size)
}

/// Asks for the logprob of every token that the filters keep.
pub fn list_kept(params: SamplingParams, vocab_size: usize) -> SamplingParams {
    params.with_logprobs(vocab_size).with_logprobs_mode(LogprobsMode::Processed)
}

/// The ids in the top logprobs of an outcome's first token.
pub fn listed(outcome: &Outcome) -> Vec<TokenId> {
    outcome.logprobs()[0].top().iter().map(|&(id, _)| id).collect()
}

/// Runs a step on rows that are as wide as the vocabulary.
pub fn run<'a>(sampler: &mut Sampler, rows: &[f32], step: impl Into<Step<'a>>) -> Vec<Outcome> {
    let logits = Logits::new(rows, sampler.config().vocab_size()).unwrap();
    let ticket = sampler.submit(logits, step).unwrap();
    sampler.wait(ticket).unwrap().collect()
}

/// Samples one row for one request, under a grammar mask if there is one.
pub fn run_one(sampler: &mut Sampler, slot: Slot, row: &[f32], mask: Option<&[u32]>) -> Outcome {
    let slots = [slot];
    let step = Step::new(&slots);
    let step = mask.map_or(step, |mask| step.with_masks(GrammarMasks::new(mask, mask.len())));
    run(sampler, row, step).remove(0)
}

/// The first step of a new request.
pub fn first(sampler: &mut Sampler, params: &SamplingParams, row: &[f32]) -> Outcome {
    let slot = sampler.admit(params, &[]).unwrap();
    let outcome = run_one(sampler, slot, row, None);
    sampler.release(slot).unwrap();
    outcome
}

/// The tokens of `count` steps on the same row.
pub fn generate(sampler: &mut Sampler, slot: Slot, row: &[f32], count: usize) -> Vec<TokenId> {
    (0..count).map(|_| run_one(sampler, slot, row, None).tokens().unwrap()[0]).collect()
}

/// Rows that each leave one token to draw.
pub fn one_hot(tokens: &[TokenId], vocab_size: usize) -> Vec<f32> {
    let row = |token| (0..vocab_size as TokenId).map(move |id| if id == token { 0.0 } else { NEVER });
    tokens.iter().copied().flat_map(row).collect()
}

/// The backends that are held to the oracle.
pub fn fast_backends() -> impl Iterator<Item = Backend> {
    BACKENDS.iter().copied().filter(|&backend| backend != Backend::Reference)
}

/// The field that an [`Error::Invalid`] names.
#[track_caller]
pub fn invalid_field<T: Debug>(result: Result<T>) -> &'static str {
    match result {
        Err(Error::Invalid { field, .. }) => field,
        other => panic!("expected an invalid field, got {other:?}"),
    }
}

/// The logprobs of one token, as bits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogprobBits {
    logprob: u32,
    rank: usize,
    top: Vec<(TokenId, u32)>,
}

/// All that an outcome says, in a form that compares bit for bit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub tokens: Vec<TokenId>,
    pub end: Option<End>,
    pub rows_judged: usize,
    pub nan_count: usize,
    pub corrupted: bool,
    pub logprobs: Vec<LogprobBits>,
    /// Debug output spells each float exactly.
    pub details: String,
}

impl From<&Outcome> for Seen {
    fn from(outcome: &Outcome) -> Self {
        let logprobs = outcome.logprobs().iter().map(|logprobs| LogprobBits {
            logprob: logprobs.logprob().to_bits(),
            rank: logprobs.rank(),
            top: logprobs.top().iter().map(|&(id, logprob)| (id, logprob.to_bits())).collect(),
        });
        Self {
            tokens: outcome.tokens_despite_fault().to_vec(),
            end: outcome.end(),
            rows_judged: outcome.rows_judged(),
            nan_count: outcome.nan_count(),
            corrupted: outcome.is_corrupted(),
            logprobs: logprobs.collect(),
            details: if outcome.details().is_empty() {
                String::new()
            } else {
                format!("{:?}", outcome.details())
            },
        }
    }
}

//! The sampling steps and the admissions that are timed. scripts/bundle/baselines.py has the peers'
//! steps under the same names.

use logitguard::{
    DegenerateTokens, DrawMethod, LogprobsMode, NanPolicy, RepetitionDetection, SamplerConfig,
    SamplingParams, StopWord, TokenId,
};

use crate::common::Rng;

/// A kind of request, and the sampler that serves it.
pub struct Case {
    pub name: &'static str,
    pub config: SamplerConfig,
    pub params: SamplingParams,
    pub prompt: Vec<TokenId>,
    /// Drafts for each request in each step. All come true.
    pub drafts: usize,
    /// The grammar mask of every row, if there is one.
    pub mask: Option<Vec<u32>>,
}

impl Case {
    fn new(name: &'static str, vocab_size: usize, params: SamplingParams) -> Self {
        let config = SamplerConfig::new(vocab_size);
        Self { name, config, params, prompt: prompt(512, vocab_size), drafts: 0, mask: None }
    }

    /// Rows for each request.
    pub fn span(&self) -> usize {
        1 + self.drafts
    }
}

/// The steps that are timed at every shape.
pub fn main_steps(vocab_size: usize) -> Vec<Case> {
    let case = |name, params| Case::new(name, vocab_size, params);
    vec![
        case("greedy", SamplingParams::greedy()),
        case("k50_p0.9", k50()),
        case("temperature_0.8", SamplingParams::new().with_temperature(0.8)),
        case("top_p_0.95", SamplingParams::new().with_top_p(0.95)),
    ]
}

/// The steps that are timed only at the shapes marked `all`.
pub fn other_steps(vocab_size: usize) -> Vec<Case> {
    let case = |name, params| Case::new(name, vocab_size, params);
    vec![
        case("hot", SamplingParams::new().with_top_p(0.95).with_temperature(1.5)),
        case("penalised", SamplingParams::new().with_temperature(0.8).with_repetition_penalty(1.1)),
        case("logprobs", k50().with_logprobs(5).with_logprobs_mode(LogprobsMode::Raw)),
        Case { drafts: 4, ..case("drafts", k50()) },
        Case { mask: Some(mask(vocab_size, |id| id % 17 != 0)), ..case("mask_wide", k50()) },
        Case { mask: Some(mask(vocab_size, |id| id % 1009 == 500)), ..case("mask_narrow", k50()) },
        case("k50_p0.9_penalties", k50_with_penalties()),
        case("gumbel", SamplingParams::new().with_temperature(0.8).with_draw(DrawMethod::Gumbel)),
        case("gumbel_top_p", SamplingParams::new().with_top_p(0.95).with_draw(DrawMethod::Gumbel)),
        case("top_n_sigma", SamplingParams::new().with_top_n_sigma(1.0)),
        case("typical", SamplingParams::new().with_typical_p(0.9)),
        case("xtc", SamplingParams::new().with_xtc_probability(1.0)),
        case("k50_p0.9_filters", k50().with_top_n_sigma(3.0).with_typical_p(0.9).with_xtc_probability(0.5)),
        case("k50_p0.9_dry", k50().with_dry_multiplier(0.8).with_dry_penalty_last_n(-1)),
        heavy_stops(vocab_size),
        Case {
            // The recorded rows come round again, so a request may meet a stale one.
            config: SamplerConfig::new(vocab_size).with_row_checks(true).with_nan_policy(NanPolicy::Observe),
            ..case("greedy_row_checks", SamplingParams::greedy())
        },
    ]
}

/// The requests whose admission is timed. With penalties, the prompt's tokens are also counted.
pub fn admissions(vocab_size: usize) -> [Case; 2] {
    let long = Case::new("prompt_4096_penalties", vocab_size, k50_with_penalties());
    [Case::new("prompt_512", vocab_size, k50()), Case { prompt: prompt(4096, vocab_size), ..long }]
}

fn k50() -> SamplingParams {
    SamplingParams::new().with_top_k(50).with_top_p(0.9)
}

fn k50_with_penalties() -> SamplingParams {
    k50().with_repetition_penalty(1.1).with_frequency_penalty(0.2)
}

fn prompt(len: usize, vocab_size: usize) -> Vec<TokenId> {
    (0..len).map(|position| (position * 7 % vocab_size) as TokenId).collect()
}

fn mask(vocab_size: usize, allows: fn(usize) -> bool) -> Vec<u32> {
    let word = |first| (0..32).map(|bit| u32::from(allows(first + bit)) << bit).sum();
    (0..vocab_size).step_by(32).map(word).collect()
}

/// EOS, a degenerate token, 1,024 stop ids, 256 stop words of 8 tokens, and a search for loops of up to 64.
fn heavy_stops(vocab_size: usize) -> Case {
    let (rng, last) = (&mut Rng(1), vocab_size as TokenId - 1);
    let word = |_| StopWord::spanning([(); 8].map(|()| rng.below(vocab_size) as TokenId));
    let params = SamplingParams::greedy()
        .with_stop_token_ids(last - 1023..=last)
        .with_stop_words((0..256).map(word))
        .with_repetition_detection(RepetitionDetection::new(1..=64, 32));
    let config = SamplerConfig::new(vocab_size)
        .with_eos_token_ids([last])
        .with_degenerate_tokens(DegenerateTokens::new([last - 1]).unwrap());
    Case { config, ..Case::new("greedy_heavy_stops", vocab_size, params) }
}

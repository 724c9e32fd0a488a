//! Steps on generated rows, each compared with the `reference` backend.

use logitguard::{
    DrawMethod, Dtype, FilterName, LogprobsMode, NanPolicy, SamplerConfig, SamplingParams, ThinkingMarkers,
    ThinkingParams, TokenId,
};

use super::rows::{DTYPES, Kind, Matrix};
use super::scenario::{Inputs, Scenario};
use super::{Checked, Subject};
use crate::splitmix::Rng;

/// How many sets of parameters [`params`] has.
const VARIANTS: usize = 27;

/// Between them the variants take every parameter but the stop rules, and every path of a backend.
fn params(variant: usize, width: usize, rng: &mut Rng) -> SamplingParams {
    let base = SamplingParams::new().with_seed(rng.word());
    let low = |id: usize| (id % width) as TokenId;
    let processed =
        |params: SamplingParams| params.with_logprobs(5).with_logprobs_mode(LogprobsMode::Processed);
    let penalised = |params: SamplingParams| {
        params.with_repetition_penalty(1.3).with_frequency_penalty(0.7).with_presence_penalty(-0.4)
    };
    let gumbel = |params: SamplingParams| params.with_draw(DrawMethod::Gumbel).with_temperature(1.5);
    match variant % VARIANTS {
        0 => processed(base.with_top_k(50).with_top_p(0.9)),
        1 => base.with_temperature(0.0),
        2 => base.with_temperature(0.8),
        3 => processed(base.with_top_p(0.95).with_temperature(1.5)),
        4 => processed(penalised(base.with_top_k(40))),
        5 => base.with_logprobs(20),
        6 => processed(base.with_min_p(0.05)),
        7 => processed(base.with_top_k(9000).with_temperature(4.0)),
        8 => penalised(base.with_temperature(0.0)).with_logprobs(2),
        9 => processed(base.with_logit_bias([(low(3), 9.0), (low(5), -100.0), (low(width - 1), 17.0)])),
        10 => processed(base.with_allowed_token_ids((0..width).step_by(width / 20 + 1).map(low))),
        11 => processed(base.with_bad_words((0..16).map(|id| vec![low(id); 1 + id % 2]))),
        12 => processed(base.with_top_p(0.0)),
        13 => processed(base.with_temperature(1e6).with_top_p(0.5)),
        14 => processed(base.with_temperature(1e-5).with_repetition_penalty(0.5)),
        15 => processed(base.with_min_tokens(2).with_stop_token_ids((0..8).map(low))),
        16 => processed(penalised(base.with_top_k(2048).with_top_p(0.99).with_min_p(1e-5))),
        17 => processed(base.with_top_n_sigma(2.5)),
        18 => processed(base.with_typical_p(0.9)),
        19 => base.with_xtc_probability(0.9).with_xtc_threshold(0.01),
        20 => processed(base.with_top_k(50).with_top_p(0.9).with_top_n_sigma(3.0).with_typical_p(0.8))
            .with_samplers([FilterName::TopP, FilterName::TopK, FilterName::TypicalP, FilterName::TopNSigma]),
        21 => processed(penalised(base.with_repeat_last_n(3).with_no_repeat_ngram_size(3)))
            .with_dry_multiplier(2.0)
            .with_dry_allowed_length(0)
            .with_dry_sequence_breakers([vec![low(7)], vec![low(1), low(2)]]),
        22 => gumbel(base),
        23 => penalised(gumbel(base)).with_top_p(0.9),
        24 => processed(gumbel(base).with_top_k(50)),
        25 => processed(gumbel(base).with_typical_p(0.9)),
        // One token cannot be both markers.
        _ if width == 1 => base,
        _ => processed(base.with_thinking_token_budget(2))
            .with_thinking_params(ThinkingParams::new().with_top_k(5)),
    }
}

/// The size of a scenario.
#[derive(Clone, Copy)]
pub struct Shape {
    pub width: usize,
    pub dtype: Dtype,
    pub batch: usize,
    pub steps: usize,
}

impl Shape {
    /// Request `i` has the parameters of variant `first_variant + i`, and rows of the `i`th kind.
    pub fn scenario(self, kinds: &[Kind], first_variant: usize) -> Scenario {
        let rng = &mut Rng((self.width * VARIANTS + first_variant) as u64);
        let markers = (self.width > 1).then(|| ThinkingMarkers::new([0], [1, 1]));
        let request = |index| {
            let params = params(first_variant + index, self.width, rng);
            let mut token = |end: usize| rng.below(end.min(self.width)) as TokenId;
            let mut prompt =
                Vec::from_iter((0..1 + index % 7 * 20).map(|at| token([16, usize::MAX][at % 2])));
            prompt.extend(params.thinking_params().map(|_| 0));
            (params, prompt)
        };
        let requests = (0..self.batch).map(request).collect();
        let step = |_| {
            let rows: Vec<_> =
                (0..self.batch).map(|row| kinds[row % kinds.len()].row(self.width, rng)).collect();
            Inputs::new(Matrix::new(&rows, self.dtype, [0, 3, 64][(self.width + first_variant) % 3]))
        };
        Scenario {
            config: SamplerConfig::new(self.width).with_thinking_markers(markers),
            requests,
            steps: (0..self.steps).map(step).collect(),
        }
    }
}

/// The rows are wider than a kernel's buffer of 8,192 candidates, so that it can overflow.
pub fn kinds_of_row(subject: &Subject) -> Checked {
    let (width, batch) = subject.size((9001, Kind::CLEAN.len()), (50_257, Kind::CLEAN.len() * VARIANTS));
    let check = |(index, dtype)| {
        Shape { width, dtype, batch, steps: 1 }.scenario(&Kind::CLEAN, 6 * index).check(subject)
    };
    DTYPES.into_iter().enumerate().map(check).sum()
}

pub fn vocabulary_sizes(subject: &Subject) -> Checked {
    let full = [1, 2, 31, 63, 64, 65, 1023, 8191, 8192, 8193, 32_000, 128_256, 151_936, 262_143, 262_144];
    let mut rows = 0;
    for (index, &width) in subject.size(&[1, 2, 65, 32_001][..], &full).iter().enumerate() {
        // A GPU splits a lone row among more thread blocks than a row of a batch, so both are tried.
        for (turn, &batch) in subject.size(&[1][..], &[1, 1, 1, VARIANTS]).iter().enumerate() {
            let shape = Shape { width, dtype: DTYPES[(index + turn) % 3], batch, steps: 1 };
            rows += shape.scenario(&Kind::CLEAN, if turn == 0 { 0 } else { index + turn }).check(subject)?;
        }
    }
    Ok(rows)
}

/// Several steps, so that penalties and bad words meet what was generated.
pub fn parameters(subject: &Subject) -> Checked {
    let (width, steps) = subject.size((1501, 3), (32_003, 12));
    let check = |&dtype| {
        Shape { width, dtype, batch: VARIANTS, steps }.scenario(&[Kind::Realistic], 0).check(subject)
    };
    DTYPES[..subject.size(1, 3)].iter().map(check).sum()
}

pub fn corrupt_rows(subject: &Subject) -> Checked {
    let kinds = [&Kind::FAULTY[..], &[Kind::Realistic]].concat();
    let (width, batch) = subject.size((1001, kinds.len()), (32_001, kinds.len() * VARIANTS));
    let mut rows = 0;
    for (index, dtype) in DTYPES.into_iter().enumerate() {
        for policy in [NanPolicy::Fail, NanPolicy::Observe] {
            let mut scenario = Shape { width, dtype, batch, steps: 1 }.scenario(&kinds, 4 * index);
            scenario.config = scenario.config.with_nan_policy(policy);
            rows += scenario.check(subject)?;
        }
    }
    Ok(rows + row_checks(subject)?)
}

/// Every other request meets its first row again. A quarter meet a run of zeros, about as long as a dead row's.
fn row_checks(subject: &Subject) -> Checked {
    let (width, batch) = subject.size((1001, 8), (50_257, 2 * VARIANTS));
    let (rng, mut checked) = (&mut Rng(3), 0);
    for (dtype, policy) in DTYPES.into_iter().zip([NanPolicy::Fail, NanPolicy::Observe, NanPolicy::Fail]) {
        let mut scenario = Shape { width, dtype, batch, steps: 0 }.scenario(&[], 0);
        scenario.config =
            scenario.config.with_row_checks(true).with_nan_policy(policy).with_zero_token_ids(0..9);
        let mut rows = Vec::from_iter((0..batch).map(|_| Kind::Realistic.row(width, rng)));
        scenario.steps.push(Inputs::new(Matrix::new(&rows, dtype, 1)));
        for (index, row) in rows.iter_mut().enumerate().step_by(2) {
            *row = if index % 8 == 0 { Kind::Constant } else { Kind::Realistic }.row(width, rng);
            if index % 4 == 2 {
                row[rng.below(2) * rng.below(width / 2)..][..width / 16 + index / 4 % 2 + rng.below(2)]
                    .fill(0.0);
            }
        }
        scenario.steps.push(Inputs::new(Matrix::new(&rows, dtype, 1)));
        checked += scenario.check(subject)?;
    }
    Ok(checked)
}

pub fn masks(subject: &Subject) -> Checked {
    let (width, batch, steps) = subject.size((1501, 5, 2), (50_257, 5 * VARIANTS, 2));
    let mut scenario = Shape { width, dtype: Dtype::Bf16, batch, steps }.scenario(&[Kind::Realistic], 0);
    let rng = &mut Rng(1);
    for (step, inputs) in scenario.steps.iter_mut().enumerate() {
        // The second step's masks are too short, which forbids the rest.
        let stride = width.div_ceil(32) - step;
        let word = |at: usize| match at / stride % 5 {
            0 => rng.word() as u32,
            1 => u32::from(rng.below(8) == 0) << rng.below(32),
            2 => u32::MAX,
            3 => u32::from(at % stride == stride - 1),
            _ => 0,
        };
        inputs.masks = (0..batch * stride).map(word).collect();
    }
    scenario.check(subject)
}

pub fn drafts(subject: &Subject) -> Checked {
    let (width, batch, steps) = subject.size((1501, 5, 2), (32_001, VARIANTS, 6));
    speculative(Shape { width, dtype: Dtype::F16, batch, steps })?.check(subject)
}

/// A scenario of speculative decoding. In each step a request has two drafts, and so three rows, and one
/// row belongs to no request. The drafts are the tokens that `reference` samples without drafts, with the
/// first, the second or neither made wrong. Grammar masks forbid a few tokens.
pub fn speculative(shape: Shape) -> Checked<Scenario> {
    let mut scenario = Shape { steps: 0, ..shape }.scenario(&[], 0);
    let rng = &mut Rng(2);
    let batch = |_| (0..shape.batch).map(|_| Kind::Realistic.row(shape.width, rng)).collect();
    let by_position: Vec<Vec<_>> = (0..3 * shape.steps).map(batch).collect();
    let masked = |rows: &[Vec<f32>]| Inputs {
        masks: vec![!0x0100_0200; rows.len() * shape.width.div_ceil(32)],
        ..Inputs::new(Matrix::new(rows, shape.dtype, 1))
    };
    scenario.steps = by_position.iter().map(|rows| masked(rows)).collect();
    let plain = scenario.expected()?.states;

    scenario.steps.clear();
    let mut positions = vec![0; shape.batch];
    for step in 0..shape.steps {
        let (mut rows, mut owners, mut drafts) = (vec![vec![f32::NAN; shape.width]], vec![None], Vec::new());
        for (request, position) in positions.iter_mut().enumerate() {
            let right = (step + request) % 3;
            rows.extend(by_position[*position..][..3].iter().map(|rows| rows[request].clone()));
            owners.extend([Some(request); 3]);
            drafts.extend((0..2).map(|ahead| {
                let token = plain[request].output().get(*position + ahead);
                token.map_or(TokenId::MAX, |&token| token ^ TokenId::from(ahead == right))
            }));
            *position += right + 1;
        }
        scenario.steps.push(Inputs { owners, drafts, ..masked(&rows) });
    }
    Ok(scenario)
}

pub fn large_batch(subject: &Subject) -> Checked {
    let (width, steps) = subject.size((67, 1), (1031, 2));
    let kinds = [&Kind::CLEAN[..], &Kind::FAULTY].concat();
    Shape { width, dtype: Dtype::Bf16, batch: subject.large_batch, steps }.scenario(&kinds, 0).check(subject)
}

/// Some requests end while their next step is already queued.
pub fn two_in_flight(subject: &Subject) -> Checked {
    let (width, batch, steps) = subject.size((301, 5, 4), (9001, 2 * VARIANTS, 16));
    let mut scenario = Shape { width, dtype: Dtype::F32, batch, steps }.scenario(&[Kind::Realistic], 0);
    for (index, (params, _)) in scenario.requests.iter_mut().enumerate() {
        *params = params.clone().with_max_tokens(2 + index);
    }
    scenario.compare(&scenario.expected()?, &scenario.play_on(subject.backend, 2)?)
}

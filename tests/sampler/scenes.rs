//! Random requests, rows and edits, for property tests. They are built so that rules collide.

use logitguard::{Edit, FilterName, LogprobsMode, RepetitionDetection, SamplingParams, StopWord, TokenId};

use crate::common::{REAL_ROWS, Rng, real_row_of_width};
use crate::support::{DRAWS, NEVER};

pub struct Scene {
    pub rng: Rng,
    pub width: usize,
    /// The few tokens that the rows favour and the rules name.
    hot: Vec<TokenId>,
}

impl Scene {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let width = rng.pick(&[3, 64, 65, 700, 9001]);
        Self { hot: (0..6).map(|_| rng.below(width) as TokenId).collect(), rng, width }
    }

    pub fn token(&mut self) -> TokenId {
        if self.rng.one_in(3) { self.rng.below(self.width) as TokenId } else { self.rng.pick(&self.hot) }
    }

    pub fn tokens(&mut self, most: usize) -> Vec<TokenId> {
        (0..self.rng.below(most + 1)).map(|_| self.token()).collect()
    }

    /// Now and then a row is flat, corrupt or empty.
    pub fn rows(&mut self, count: usize) -> Vec<f32> {
        let row = |_| {
            let mut row = match self.rng.below(40) {
                0 => return vec![NEVER; self.width],
                1..5 => vec![0.0; self.width],
                _ => real_row_of_width(self.rng.below(REAL_ROWS), self.width),
            };
            let best = row.iter().copied().fold(NEVER, f32::max);
            self.tokens(6).into_iter().for_each(|id| row[id as usize] = best + self.rng.below(3) as f32);
            if self.rng.one_in(8) {
                row[self.token() as usize] =
                    self.rng.pick(&[f32::NAN, f32::INFINITY, NEVER, f32::MIN, f32::MAX]);
            }
            row
        };
        (0..count).flat_map(row).collect()
    }

    pub fn edits(&mut self, rows: usize) -> Vec<Edit> {
        let count = self.rng.pick(&[0, 1, 5, 40, 600]);
        let edit = |_| {
            let delta = match self.rng.one_in(8) {
                true => self.rng.pick(&[NEVER, f32::MIN, f32::MAX, -1e9, 1e9, 0.0]),
                false => 12.0 * self.rng.unit() - 6.0,
            };
            Edit::new(self.rng.below(rows), self.token(), delta)
        };
        (0..count).map(edit).collect()
    }

    pub fn mask(&mut self) -> Vec<u32> {
        (0..self.width.div_ceil(32)).map(|_| (self.rng.word() | self.rng.word()) as u32).collect()
    }

    pub fn params(&mut self) -> SamplingParams {
        let mut params = SamplingParams::new()
            .with_seed(self.rng.word())
            .with_temperature(self.rng.pick(&[0.0, 0.7, 1.0, 1.0, 3.0]))
            .with_top_k(self.rng.pick(&[0, 0, 2, 50, 600]))
            .with_top_p(self.rng.pick(&[1.0, 1.0, 0.5, 0.99]))
            .with_min_p(self.rng.pick(&[0.0, 0.0, 0.05]))
            .with_logprobs(self.rng.pick(&[None, Some(0), Some(3)]))
            .with_logprobs_mode(self.rng.pick(&[LogprobsMode::Raw, LogprobsMode::Processed]))
            .with_draw(self.rng.pick(&DRAWS))
            .with_return_entropy(self.rng.one_in(2))
            .with_return_kept(self.rng.one_in(2));
        for _ in 0..self.rng.below(5) {
            params = match self.rng.below(13) {
                0 => params.with_repetition_penalty(self.rng.pick(&[0.8, 1.3])),
                1 => params.with_frequency_penalty(self.rng.pick(&[-0.5, 0.5])).with_presence_penalty(0.25),
                2 => params.with_logit_bias([3.0, -1e9, NEVER, f32::MIN].map(|bias| (self.token(), bias))),
                3 => params.with_bad_words([vec![self.token()], vec![self.token(), self.token()]]),
                4 => params.with_stop_words([StopWord::spanning([self.token(), self.token()])]),
                5 => params.with_min_tokens(self.rng.below(4)).with_stop_token_ids([self.token()]),
                6 => params.with_repetition_detection(RepetitionDetection::new(1..=2, 2)),
                7 | 8 => with_chain(params, &mut self.rng),
                9 | 10 => with_repeats(params, &self.hot, &mut self.rng),
                _ => params.with_logprob_token_ids(self.tokens(20)),
            };
        }
        params
    }
}

/// Turns some of the filters on that need a chain, often in another order.
pub fn with_chain(mut params: SamplingParams, rng: &mut Rng) -> SamplingParams {
    use FilterName::*;
    for _ in 0..rng.pick(&[0, 1, 1, 1, 2, 5]) {
        params = match rng.below(3) {
            0 => params.with_top_n_sigma(rng.pick(&[1e-45, 0.01, 0.5, 1.0, 2.0, 3.5, 8.0, f32::MAX])),
            1 => params.with_typical_p(rng.pick(&[0.0, 1e-7, 0.2, 0.5, 0.9, 0.999, 1f32.next_down()])),
            _ => params
                .with_xtc_probability(rng.pick(&[1.0, 1.0, 0.5]))
                .with_xtc_threshold(rng.pick(&[0.0, 1e-45, 1e-5, 1e-3, 0.01, 0.1, 0.5])),
        };
    }
    let mut order = [Temperature, TopNSigma, MinP, TopK, TopP, TypicalP, Xtc];
    rng.shuffle(&mut order);
    if rng.one_in(2) { params.with_samplers(order.into_iter().take(rng.pick(&[7, 7, 7, 4]))) } else { params }
}

/// Sets DRY, n-grams and the penalties' window. Breakers are made of `tokens`.
pub fn with_repeats(params: SamplingParams, tokens: &[TokenId], rng: &mut Rng) -> SamplingParams {
    let breakers = Vec::from_iter(
        (0..rng.pick(&[0, 0, 1, 2, 6]))
            .map(|_| Vec::from_iter((0..rng.pick(&[1, 2, 2, 3, 4])).map(|_| rng.pick(tokens)))),
    );
    params
        .with_repeat_last_n(rng.pick(&[-1, 0, 1, 3, 10, 2000]))
        .with_no_repeat_ngram_size(rng.pick(&[0, 0, 0, 0, 1, 2, 3, 5, 1500]))
        .with_dry_multiplier(rng.pick(&[0.0, 0.125, 0.75, 0.75, 4.0]))
        .with_dry_base(rng.pick(&[1.0, 2.0, 2.0, 1024.0]))
        .with_dry_allowed_length(rng.pick(&[0, 1, 2, 2, 4]))
        .with_dry_penalty_last_n(rng.pick(&[-1, -1, 0, 1, 5, 12, 64, 2000]))
        .with_dry_sequence_breakers(breakers)
}

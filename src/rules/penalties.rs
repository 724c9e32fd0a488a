//! `logit_bias` and the repetition, frequency and presence penalties.
//!
//! They change only the *touched* tokens: those with a bias, or in the history. A request keeps a sorted
//! table of these, and updates it with each new token, so a step never reads the history. A bit set over the
//! vocabulary says which tokens are touched, and the set bits before a token give its place in the table.

use fearless_simd::Level;

use super::masks::{GROUP, has_bit, set_bit};
use super::params::SamplingParams;
use crate::base::simd::dispatch;
use crate::base::{Result, TokenId, check_ids};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Touched {
    pub id: TokenId,
    /// Copies in the output.
    pub count: u32,
    pub bias: f32,
    pub in_prompt: bool,
}

/// A *tally* is a token's count in the output, with this bit set if the token is in the prompt.
pub(crate) const IN_PROMPT: u32 = 1 << 31;

/// The touched tokens in id order, as one array for each field, so that vectors can load them.
pub(crate) struct Penalties {
    pub ids: Vec<TokenId>,
    /// This and `biases` end in [`GROUP`] zeros, so that a load can start at any token.
    pub tallies: Vec<u32>,
    pub biases: Vec<f32>,
    /// The ids as a bit set.
    pub touched: Vec<u64>,
    /// For each group of ids, how many touched tokens lie before it.
    pub starts: Vec<u32>,
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
    /// Whether the output matters: with only a bias, it does not.
    pub counts: bool,
    /// Whether a logit can come out higher than it went in.
    pub may_raise: bool,
}

impl Penalties {
    /// `None` if the request has neither a finite bias nor a penalty. `reserved` more tokens will fit.
    ///
    /// It takes two passes over the history: one marks the tokens, which gives each its place, and one fills
    /// those places in. Ids that it reads are checked.
    pub fn new(
        params: &SamplingParams,
        (prompt, output): (&[TokenId], &[TokenId]),
        vocab_size: usize,
        reserved: usize,
    ) -> Result<Option<Self>> {
        let (repetition, frequency, presence) =
            (params.repetition_penalty(), params.frequency_penalty(), params.presence_penalty());
        let counts = repetition != 1.0 || frequency != 0.0 || presence != 0.0;
        let biases = || params.logit_bias().filter(|&(_, bias)| bias != f32::NEG_INFINITY);
        if !counts && biases().next().is_none() {
            return Ok(None);
        }
        let (prompt, output) =
            (if repetition != 1.0 { prompt } else { &[] }, if counts { output } else { &[] });
        // This is only for the instructions that count bits and compare many ids at once.
        dispatch!(Level::new(), _simd => {
            let mut touched = vec![0; vocab_size.div_ceil(GROUP)];
            for ids in [prompt, output] {
                if ids.iter().fold(0, |greatest, &id| id.max(greatest)) as usize >= vocab_size {
                    check_ids("the history", ids, vocab_size)?;
                }
                for &id in ids {
                    set_bit(&mut touched, id);
                }
            }
            biases().for_each(|(id, _)| set_bit(&mut touched, id));
            let (mut starts, mut len) = (vec![0; touched.len()], 0);
            for (start, bits) in starts.iter_mut().zip(&touched) {
                (*start, len) = (len, len + bits.count_ones());
            }
            let len = len as usize;
            let room = if counts { reserved.min(vocab_size - len) } else { 0 };
            let (mut ids, mut tallies) = (zeros(len, room), zeros(len + GROUP, room));
            for &id in prompt {
                let index = place(&touched, &starts, id);
                (ids[index], tallies[index]) = (id, IN_PROMPT);
            }
            for &id in output {
                let index = place(&touched, &starts, id);
                (ids[index], tallies[index]) = (id, tallies[index] + 1);
            }
            let mut penalties = Self {
                ids,
                tallies,
                biases: zeros(len + GROUP, room),
                touched,
                starts,
                repetition,
                frequency,
                presence,
                counts,
                may_raise: biases().any(|(_, bias)| bias > 0.0),
            };
            for (id, bias) in biases() {
                let index = penalties.index_of(id);
                (penalties.ids[index], penalties.biases[index]) = (id, bias);
            }
            penalties.may_raise |= penalties.rewards_repeats();
            Ok(Some(penalties))
        })
    }

    /// Whether a penalty, and not only a bias, can raise a logit.
    pub fn rewards_repeats(&self) -> bool {
        self.repetition < 1.0 || self.frequency < 0.0 || self.presence < 0.0
    }

    /// Notes one more copy of `id` in the output.
    pub fn count(&mut self, id: TokenId) {
        if !self.counts {
            return;
        }
        let (index, group) = (self.index_of(id), id as usize / GROUP);
        if !has_bit(&self.touched, id) {
            self.ids.insert(index, id);
            self.tallies.insert(index, 0);
            self.biases.insert(index, 0.0);
            set_bit(&mut self.touched, id);
            self.starts[group + 1..].iter_mut().for_each(|start| *start += 1);
        }
        self.tallies[index] += 1;
    }

    /// Takes back a [`count`](Self::count). An entry without copies changes no logit.
    pub fn uncount(&mut self, id: TokenId) {
        if self.counts {
            let index = self.index_of(id);
            self.tallies[index] -= 1;
        }
    }

    #[inline(always)]
    fn index_of(&self, id: TokenId) -> usize {
        place(&self.touched, &self.starts, id)
    }

    #[inline(always)]
    fn token(&self, index: usize) -> Touched {
        let (id, tally, bias) = (self.ids[index], self.tallies[index], self.biases[index]);
        Touched { id, count: tally & !IN_PROMPT, bias, in_prompt: tally & IN_PROMPT != 0 }
    }

    pub fn tokens(&self) -> impl Iterator<Item = Touched> {
        (0..self.ids.len()).map(|index| self.token(index))
    }

    #[inline(always)]
    pub fn find(&self, id: TokenId) -> Option<Touched> {
        has_bit(&self.touched, id).then(|| self.token(self.index_of(id)))
    }

    /// The logit of `token` after its bias and penalties: one saturating operation each.
    #[inline(always)]
    pub fn apply(&self, token: Touched, logit: f32) -> f32 {
        if logit == f32::NEG_INFINITY {
            return logit;
        }
        // A frequency or a presence term, or a positive bias, is far below half a unit in the last place of
        // `f32::MAX`, so those cannot overflow.
        let mut logit = (logit + token.bias).max(f32::MIN);
        if token.in_prompt || token.count > 0 {
            let scaled = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
            logit = scaled.clamp(f32::MIN, f32::MAX);
        }
        if token.count > 0 {
            logit = (-self.frequency).mul_add(token.count as f32, logit) - self.presence;
        }
        logit
    }
}

/// How many touched tokens lie before `id`.
#[inline(always)]
fn place(touched: &[u64], starts: &[u32], id: TokenId) -> usize {
    let (group, lane) = (id as usize / GROUP, id as usize % GROUP);
    (starts[group] + (touched[group] & ((1 << lane) - 1)).count_ones()) as usize
}

/// `len` zeros, with `room` for more.
fn zeros<T: Copy + Default>(len: usize, room: usize) -> Vec<T> {
    let mut zeros = Vec::with_capacity(len + room);
    zeros.resize(len, T::default());
    zeros
}

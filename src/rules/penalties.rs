//! `logit_bias` and the repetition, frequency and presence penalties.
//!
//! They change only the *touched* tokens: those with a bias, or in the history. A request keeps a sorted
//! table of these, and updates it with each new token, so a step never reads the history. A bit set over the
//! vocabulary says which tokens are touched, and the set bits before a token give its place in the table.
//!
//! Under `repeat_last_n`, each new token also takes out the one that leaves the window.

use fearless_simd::Level;

use super::masks::{GROUP, has_bit, set_bit};
use super::params::SamplingParams;
use super::state::RequestState;
use crate::base::limits::MAX_SEQ_LEN;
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
    pub window: Option<Window>,
}

/// `repeat_last_n`.
pub(crate) struct Window {
    pub size: usize,
    /// For each token of the prompt that was in the window, from the last one back: whether no copy follows it there.
    last_copies: Vec<bool>,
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
        let window = params.repeat_last_n().try_into().unwrap_or(usize::MAX);
        let counts = window > 0 && (repetition != 1.0 || frequency != 0.0 || presence != 0.0);
        let biases = || params.logit_bias().filter(|&(_, bias)| bias != f32::NEG_INFINITY);
        if !counts && biases().next().is_none() {
            return Ok(None);
        }
        let output = last(output, if counts { window } else { 0 });
        let prompt = last(prompt, if repetition != 1.0 { window - output.len() } else { 0 });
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
                window: None,
            };
            for (id, bias) in biases() {
                let index = penalties.index_of(id);
                (penalties.ids[index], penalties.biases[index]) = (id, bias);
            }
            penalties.may_raise |= penalties.rewards_repeats();
            Ok(Some(penalties))
        })
    }

    /// As [`new`](Self::new), for a request that goes on: its window will follow its history.
    pub fn sliding(state: &RequestState, vocab_size: usize, reserved: usize) -> Result<Option<Self>> {
        let mut penalties = Self::new(&state.params, (state.prompt(), state.output()), vocab_size, reserved)?;
        if let (Some(penalties), Ok(size)) = (&mut penalties, usize::try_from(state.params.repeat_last_n()))
            && penalties.counts
            && size < MAX_SEQ_LEN
        {
            let counted =
                if penalties.repetition != 1.0 { size.saturating_sub(state.output().len()) } else { 0 };
            let mut seen = vec![false; penalties.ids.len()];
            let is_new = |&id: &TokenId| !std::mem::replace(&mut seen[penalties.index_of(id)], true);
            let last_copies = state.prompt().iter().rev().take(counted).map(is_new).collect();
            penalties.window = Some(Window { size, last_copies });
        }
        Ok(penalties)
    }

    /// Takes in the last token of the history.
    pub fn push(&mut self, state: &RequestState) {
        let tokens = &state.tokens;
        self.count(tokens[tokens.len() - 1]);
        let Some(window) = &self.window else { return };
        let Some(leaving) = tokens.len().checked_sub(window.size + 1) else { return };
        if leaving >= state.prompt_len {
            self.uncount(tokens[leaving]);
        } else if window.last_copies.get(state.prompt_len - 1 - leaving) == Some(&true) {
            let index = self.index_of(tokens[leaving]);
            self.tallies[index] &= !IN_PROMPT;
        }
    }

    /// Under a window, the position of the last copy of each token of the prompt that has been in it.
    #[cfg(feature = "cuda")]
    pub fn last_copies(&self, state: &RequestState) -> impl Iterator<Item = usize> {
        let flags = self.window.iter().flat_map(|window| &window.last_copies);
        (0..state.prompt_len).rev().zip(flags).filter_map(|(position, &is_last)| is_last.then_some(position))
    }

    /// Whether a penalty, and not only a bias, can raise a logit.
    pub fn rewards_repeats(&self) -> bool {
        self.repetition < 1.0 || self.frequency < 0.0 || self.presence < 0.0
    }

    /// Notes one more copy of `id` in the output.
    fn count(&mut self, id: TokenId) {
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
    pub fn index_of(&self, id: TokenId) -> usize {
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

fn last(tokens: &[TokenId], count: usize) -> &[TokenId] {
    &tokens[tokens.len().saturating_sub(count)..]
}

/// `len` zeros, with `room` for more.
fn zeros<T: Copy + Default>(len: usize, room: usize) -> Vec<T> {
    let mut zeros = Vec::with_capacity(len + room);
    zeros.resize(len, T::default());
    zeros
}

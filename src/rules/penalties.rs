//! `logit_bias` and the repetition, frequency and presence penalties.
//!
//! They change only the *touched* tokens: those with a bias, or in the history. A request keeps a sorted
//! table of these, and updates it with each new token, so a step never reads the history. A bit set over the
//! vocabulary says which tokens are touched, and the set bits before a token give its place in the table.

use std::mem::replace;

use super::masks::{GROUP, bit_set, has_bit};
use super::state::RequestState;
use crate::base::TokenId;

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
    /// `None` if the request has neither a bias nor a penalty. `reserved` more tokens will fit.
    pub fn new(state: &RequestState, vocab_size: usize, reserved: usize) -> Option<Self> {
        let params = &state.params;
        let (repetition, frequency, presence) =
            (params.repetition_penalty(), params.frequency_penalty(), params.presence_penalty());
        let counts = repetition != 1.0 || frequency != 0.0 || presence != 0.0;
        if !counts && params.logit_bias().len() == 0 {
            return None;
        }
        let blank = Touched::default();
        let mut tokens: Vec<_> =
            params.logit_bias().map(|(id, bias)| Touched { id, bias, ..blank }).collect();
        if repetition != 1.0 {
            tokens.extend(state.prompt().iter().map(|&id| Touched { id, in_prompt: true, ..blank }));
        }
        if counts {
            tokens.extend(state.output().iter().map(|&id| Touched { id, count: 1, ..blank }));
        }
        tokens.sort_unstable_by_key(|token| token.id);
        tokens.dedup_by(|next, kept| {
            let same = next.id == kept.id;
            if same {
                kept.count += next.count;
                kept.bias += next.bias;
                kept.in_prompt |= next.in_prompt;
            }
            same
        });
        let room = if counts { reserved.min(vocab_size - tokens.len()) } else { 0 };
        let ids = column(&tokens, |token| token.id, 0, room);
        let touched = bit_set(&ids, vocab_size);
        let starts =
            touched.iter().scan(0, |sum, bits| Some(replace(sum, *sum + bits.count_ones()))).collect();
        let tally = |token: &Touched| token.count | (IN_PROMPT * u32::from(token.in_prompt));
        let mut penalties = Self {
            ids,
            tallies: column(&tokens, tally, GROUP, room),
            biases: column(&tokens, |token| token.bias, GROUP, room),
            touched,
            starts,
            repetition,
            frequency,
            presence,
            counts,
            may_raise: tokens.iter().any(|token| token.bias > 0.0),
        };
        penalties.may_raise |= penalties.rewards_repeats();
        Some(penalties)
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
            self.touched[group] |= 1 << (id as usize % GROUP);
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

    /// How many touched tokens lie before `id`.
    #[inline(always)]
    fn index_of(&self, id: TokenId) -> usize {
        let (group, lane) = (id as usize / GROUP, id as usize % GROUP);
        (self.starts[group] + (self.touched[group] & ((1 << lane) - 1)).count_ones()) as usize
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
        // A bias, a frequency or a presence term is far below half a unit in the last place of
        // `f32::MAX`, so only the repetition penalty can overflow.
        let mut logit = logit + token.bias;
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

/// One field of each token, then `padding` zeros, with `room` for more.
fn column<T: Copy + Default>(
    tokens: &[Touched],
    field: fn(&Touched) -> T,
    padding: usize,
    room: usize,
) -> Vec<T> {
    let mut column = Vec::with_capacity(tokens.len() + padding + room);
    column.extend(tokens.iter().map(field));
    column.resize(tokens.len() + padding, T::default());
    column
}

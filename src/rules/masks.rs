//! Which tokens a row may yield: the grammar, `allowed_token_ids`, a bias of -inf, `bad_words` and `min_tokens`.

use super::config::SamplerConfig;
use super::params::SamplingParams;
use super::state::RequestState;
use crate::base::TokenId;

/// Tokens in one word of a bit set. Backends also work on rows in groups of this size.
pub(crate) const GROUP: usize = 64;

/// `allowed_token_ids` less the tokens that a bias bans, unless that is every token.
pub(super) fn allowed_set(params: &SamplingParams, vocab_size: usize) -> Option<Vec<u64>> {
    let mut banned = params.logit_bias().filter(|&(_, bias)| bias == f32::NEG_INFINITY).peekable();
    let (mut words, fill) = match &params.allowed_token_ids {
        Some(list) => (list.bits.to_vec(), 0),
        None => (banned.peek().map(|_| Vec::new())?, u64::MAX),
    };
    words.resize(vocab_size.div_ceil(GROUP), fill);
    banned.for_each(|(id, _)| words[id as usize / GROUP] &= !(1 << (id as usize % GROUP)));
    Some(words)
}

#[inline(always)]
pub(crate) fn set_bit(words: &mut [u64], id: TokenId) {
    words[id as usize / GROUP] |= 1 << (id as usize % GROUP);
}

/// A bit set in the 32-bit words of a grammar.
pub(crate) fn narrow_words(set: &[u64]) -> Vec<u32> {
    set.iter().flat_map(|&bits| [bits as u32, (bits >> 32) as u32]).collect()
}

#[inline(always)]
pub(crate) fn has_bit(words: &[u64], id: TokenId) -> bool {
    words[id as usize / GROUP] >> (id as usize % GROUP) & 1 == 1
}

/// Appends a grammar's 32-bit words as a bit set that is exactly as wide as the vocabulary. Extra
/// bits are dropped, and missing ones forbid.
pub(crate) fn push_grammar_mask(sets: &mut Vec<u64>, words: &[u32], vocab_size: usize) {
    let end = sets.len() + vocab_size.div_ceil(GROUP);
    let (pairs, odd) = words[..words.len().min(vocab_size.div_ceil(32))].as_chunks();
    sets.extend(pairs.iter().map(|&[low, high]| u64::from(high) << 32 | u64::from(low)));
    sets.extend(odd.iter().map(|&low| u64::from(low)));
    sets.resize(end, 0);
    sets[end - 1] &= u64::MAX >> (vocab_size.wrapping_neg() % GROUP);
}

/// The masks of one row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Masks<'a> {
    pub grammar: Option<&'a [u64]>,
    pub allowed: Option<&'a [u64]>,
    pub banned: &'a [TokenId],
}

impl<'a> Masks<'a> {
    /// The masks for a request's next token. `banned` is scratch space.
    pub fn new(
        state: &RequestState,
        allowed: Option<&'a [u64]>,
        grammar: Option<&'a [u64]>,
        config: &SamplerConfig,
        banned: &'a mut Vec<TokenId>,
    ) -> Self {
        let (params, output) = (&state.params, state.output());
        banned.clear();
        if output.len() < params.min_tokens() {
            banned.extend(config.eos_token_ids().iter().chain(params.stop_token_ids()));
            if grammar.is_some_and(|grammar| allows_only(grammar, banned)) {
                banned.clear();
            }
        }
        for (&last, lead) in params.bad_words().iter().filter_map(|word| word.split_last()) {
            if output.ends_with(lead) {
                banned.push(last);
            }
        }
        Self { grammar, allowed, banned }
    }
}

/// Whether `grammar` allows nothing but `ids`: it then has no more bits set in all than among them.
fn allows_only(grammar: &[u64], ids: &mut Vec<TokenId>) -> bool {
    ids.sort_unstable();
    ids.dedup();
    let among_ids = ids.iter().filter(|&&id| has_bit(grammar, id)).count();
    let mut seen = 0;
    grammar.iter().filter(|&&word| word != 0).all(|word| {
        seen += word.count_ones() as usize;
        seen <= among_ids
    })
}

//! The logprobs of one sampled token.

use crate::base::TokenId;

/// A sampled token's logprob and rank, and the best tokens at its position.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    pub(crate) logprob: f32,
    pub(crate) rank: usize,
    pub(crate) top: Vec<(TokenId, f32)>,
}

impl Logprobs {
    getters! {
        /// The logprob of the sampled or scored token. It is always finite.
        logprob: f32;
        /// The rank of the sampled token; the best has rank 1.
        rank: usize;
        /// Up to `logprobs` of the best tokens, in rank order. Tokens of probability zero (-inf, or
        /// dropped by a filter in processed mode) are left out.
        ref top: &[(TokenId, f32)];
    }
}

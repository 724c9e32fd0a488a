//! What a request can ask to know of a position, besides logprobs.

use crate::base::TokenId;

/// The answers to `return_entropy`, `logprob_token_ids` and `return_kept`, for one sampled token.
///
/// ```
/// # use logitguard::{Logits, Query, SamplingParams};
/// let params = SamplingParams::new().with_top_k(2).with_return_kept(true).with_logprob_token_ids([0]);
/// let outcome = logitguard::sample(Logits::new(&[0.0, 2.0, 1.0], 3)?, Query::new(&params, &[], 0))?;
/// assert_eq!(outcome.details()[0].kept(), Some(&[1, 2][..]));
/// assert_eq!(outcome.details()[0].token_logprobs().len(), 1);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    pub(crate) entropy: Option<f32>,
    pub(crate) token_logprobs: Vec<(TokenId, f32)>,
    /// Empty unless it was asked for.
    pub(crate) kept: Vec<TokenId>,
}

impl Details {
    getters! {
        /// The entropy of the raw row at a temperature of 1, in nats, if it was asked for.
        entropy: Option<f32>;
        /// The logprobs of `logprob_token_ids`, in their order and in the request's `logprobs_mode`. Tokens of
        /// probability zero (-inf, or dropped by a mask or a filter in processed mode) are left out.
        ref token_logprobs: &[(TokenId, f32)];
    }

    /// The ids that the token was drawn from, in ascending order, if they were asked for.
    pub fn kept(&self) -> Option<&[TokenId]> {
        (!self.kept.is_empty()).then_some(&self.kept)
    }
}

/// A sequence's details as one object, as `generate --json` and the server write them. It has a list under each of
/// `entropy`, `token_logprobs` and `kept` that was asked for, with an entry for each token.
#[cfg(feature = "serde")]
#[derive(Clone, Debug, serde::Serialize)]
pub struct DetailLists<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<Vec<Option<f32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_logprobs: Option<Vec<&'a [(TokenId, f32)]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kept: Option<Vec<Option<&'a [TokenId]>>>,
}

#[cfg(feature = "serde")]
impl<'a> DetailLists<'a> {
    /// The `details` of a request with these `params`.
    pub fn new(details: &'a [Details], params: &crate::rules::params::SamplingParams) -> Self {
        let (each, has_ids) = (|| details.iter(), !params.logprob_token_ids().is_empty());
        Self {
            entropy: params.return_entropy().then(|| each().map(Details::entropy).collect()),
            token_logprobs: has_ids.then(|| each().map(Details::token_logprobs).collect()),
            kept: params.return_kept().then(|| each().map(Details::kept).collect()),
        }
    }
}

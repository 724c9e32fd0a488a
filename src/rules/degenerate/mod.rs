//! Tokens whose repetition is never valid output.

#[cfg(feature = "serde")]
mod registry;

#[cfg(feature = "serde")]
pub use registry::{ConfigFields, DegenerateRegistry};

use crate::base::limits::{MAX_RUN_LENGTH, MAX_STOP_IDS};
use crate::base::{Result, TokenId, check_count, check_range};

/// Declares that `run_length` generated copies in a row of any one of `token_ids` fail the request.
///
/// Matching is by id, so text that spells a token's name never matches, and copies in the prompt
/// do not count.
///
/// ```
/// # use logitguard::{DegenerateTokens, End, Fault, Sampler, SamplerConfig, SamplingParams};
/// let padding = DegenerateTokens::new([0])?.with_run_length(3)?;
/// let mut sampler = Sampler::cpu(SamplerConfig::new(8).with_degenerate_tokens(padding))?;
/// let slot = sampler.admit(&SamplingParams::new(), &[0, 0, 0])?;
/// assert_eq!(sampler.append(slot, &[0, 0])?.end(), None);
/// let run = Fault::DegenerateRun { token_id: 0, run_length: 3 };
/// assert_eq!(sampler.append(slot, &[0])?.end(), Some(End::Fault(run)));
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DegenerateTokens {
    token_ids: Vec<TokenId>,
    run_length: usize,
}

impl DegenerateTokens {
    /// The run length of a declaration that names none.
    pub const DEFAULT_RUN_LENGTH: usize = 20;

    /// Declares `token_ids`, without duplicates and in their first order.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) past [`MAX_STOP_IDS`] distinct ids.
    pub fn new(token_ids: impl IntoIterator<Item = TokenId>) -> Result<Self> {
        let mut declared = Self::default();
        for id in token_ids {
            if !declared.token_ids.contains(&id) {
                declared.token_ids.push(id);
                check_count("degenerate token_ids", declared.token_ids.len(), MAX_STOP_IDS)?;
            }
        }
        Ok(declared)
    }

    /// Sets how many copies in a row fail a request.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) for zero, or past [`MAX_RUN_LENGTH`].
    pub fn with_run_length(mut self, run_length: usize) -> Result<Self> {
        check_range("degenerate run_length", run_length, 1..=MAX_RUN_LENGTH)?;
        self.run_length = run_length;
        Ok(self)
    }

    getters! {
        /// The declared ids.
        ref token_ids: &[TokenId];
        /// How many copies in a row fail a request.
        run_length: usize;
    }
}

/// Declares nothing.
impl Default for DegenerateTokens {
    fn default() -> Self {
        Self { token_ids: Vec::new(), run_length: Self::DEFAULT_RUN_LENGTH }
    }
}

//! A faulted row, copied aside with all that is needed to sample it again.

use crate::rules::config::SamplerConfig;
use crate::rules::end::{End, Fault};
use crate::rules::request::Request;
use crate::rules::state::RequestState;

/// The row on which a request faulted. A sampler keeps one only if its config says
/// [`keep_faulted_rows`](SamplerConfig::keep_faulted_rows). It holds the user's prompt and output.
#[derive(Clone, Debug)]
pub struct Incident {
    fault: Fault,
    logits: Vec<f32>,
    grammar_mask: Option<Vec<u32>>,
    state: RequestState,
    config: SamplerConfig,
}

impl Incident {
    /// `None` unless the last row that was judged for `request` ended it with a fault of the row's own.
    pub(crate) fn new(
        request: &Request,
        config: &SamplerConfig,
        logits: Vec<f32>,
        grammar_mask: Option<Vec<u32>>,
    ) -> Option<Box<Self>> {
        let mut state = request.state.clone();
        let Some(End::Fault(fault)) = state.end.take().filter(|&end| end != End::Fault(Fault::Device)) else {
            return None;
        };
        if matches!(fault, Fault::DegenerateRun { .. }) {
            state.tokens.pop();
        }
        Some(Box::new(Self { fault, logits, grammar_mask, state, config: config.clone() }))
    }

    getters! {
        /// The fault.
        fault: Fault;
        /// The row within the vocabulary, widened exactly.
        ref logits: &[f32];
        /// The request, with the history that it had just before the row.
        ref state: &RequestState;
        /// The settings of the sampler.
        ref config: &SamplerConfig;
    }

    /// The row's grammar mask, if it had one.
    pub fn grammar_mask(&self) -> Option<&[u32]> {
        self.grammar_mask.as_deref()
    }
}

//! A faulted row, copied aside with all that is needed to sample it again.

use crate::rules::config::SamplerConfig;
use crate::rules::edits::{Edit, TokenEdit};
use crate::rules::end::{End, Fault};
use crate::rules::request::Request;
use crate::rules::state::RequestState;

/// The row on which a request faulted. A sampler keeps one only if its config says
/// [`keep_faulted_rows`](SamplerConfig::keep_faulted_rows). It holds the user's prompt and output.
#[derive(Clone, Debug)]
pub struct Incident {
    fault: Fault,
    row: FaultedRow,
    state: RequestState,
    config: SamplerConfig,
}

/// A row, and what its step gave it.
#[derive(Clone, Debug, Default)]
pub(crate) struct FaultedRow {
    pub raw: Vec<f32>,
    pub processed: Option<Vec<f32>>,
    pub grammar_mask: Option<Vec<u32>>,
    pub edits: Vec<TokenEdit>,
    pub redraws: u32,
}

impl Incident {
    /// `None` unless the last row that was judged for `request` ended it with a fault of the row's own.
    pub(crate) fn new(request: &Request, config: &SamplerConfig, row: FaultedRow) -> Option<Box<Self>> {
        use Fault::{DeadLogits, DegenerateRun, FlatLogits, InfLogits, NanLogits, NoCandidates, StaleLogits};
        let mut state = request.state.clone();
        let Some(End::Fault(
            fault @ (NanLogits { .. }
            | InfLogits
            | FlatLogits
            | DeadLogits
            | StaleLogits
            | NoCandidates
            | DegenerateRun { .. }),
        )) = state.end.take()
        else {
            return None;
        };
        if matches!(fault, DegenerateRun { .. }) {
            state.tokens.pop();
            // Without the whole output, the state would not draw the same token again.
            if request.skipped > 0 {
                return None;
            }
        }
        Some(Box::new(Self { fault, row, state, config: config.clone() }))
    }

    /// For an audit that failed. It has no row, since only a witness was kept of the one that was wrong.
    pub(crate) fn of_audit(fault: Fault, state: RequestState, config: &SamplerConfig) -> Self {
        Self { fault, row: FaultedRow::default(), state, config: config.clone() }
    }

    getters! {
        /// The fault.
        fault: Fault;
        /// The request, with the history that it had just before the row.
        ref state: &RequestState;
        /// The settings of the sampler.
        ref config: &SamplerConfig;
    }

    /// The row that was to be drawn from, within the vocabulary and widened exactly. It is empty for
    /// [`Fault::AuditMismatch`].
    pub fn logits(&self) -> &[f32] {
        self.row.processed.as_ref().unwrap_or(&self.row.raw)
    }

    /// The model's row, if [`logits`](Self::logits) was processed from it.
    pub fn raw_logits(&self) -> Option<&[f32]> {
        self.row.processed.as_ref().map(|_| &self.row.raw[..])
    }

    /// The row's grammar mask, if it had one.
    pub fn grammar_mask(&self) -> Option<&[u32]> {
        self.row.grammar_mask.as_deref()
    }

    /// The row's edits, as those of a row 0, in the order of their tokens.
    pub fn edits(&self) -> impl ExactSizeIterator<Item = Edit> {
        self.row.edits.iter().map(|edit| Edit::new(0, edit.token, edit.delta))
    }

    /// How many tokens had been turned down at this position.
    pub fn redraws(&self) -> u32 {
        self.row.redraws
    }
}

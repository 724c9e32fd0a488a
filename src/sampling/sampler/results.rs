//! The results of a step, which its ticket, outcomes and scores all point to.
//!
//! They are reference-counted. A backend reuses their memory once nothing else points to it, so steps do
//! not allocate, and nothing that the caller keeps, drops or forgets can be overwritten.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::slots::Slot;
use super::step::CurrentStep;
use crate::backend::step::SpanResult;
use crate::base::Error;

/// Results that are kept for reuse: of two unread steps, and of two whose outcomes are held.
const KEPT: usize = 4;

/// Empty until the step's results are on the host.
pub(super) type SharedResults = OnceLock<StepResults>;

#[derive(Default)]
pub(super) struct StepResults {
    pub slots: Vec<Slot>,
    pub scored: usize,
    pub has_witnesses: bool,
    /// One for each slot, then one for each scored row, and perhaps spare ones.
    pub spans: Vec<SpanResult>,
    /// Why the step has no outcomes. The one wait for it takes this.
    pub error: Mutex<Option<Error>>,
}

#[derive(Default)]
pub(super) struct ResultsPool(Vec<Arc<SharedResults>>);

impl ResultsPool {
    /// An empty cell that no one else holds, and the results to fill and put in it for `step`.
    pub fn blank(&mut self, step: &CurrentStep) -> (Arc<SharedResults>, StepResults) {
        let (slots, scored) = (&step.slots, step.checked.scored.len());
        let reused = self.0.iter_mut().find_map(|shared| {
            let results = Arc::get_mut(shared)?.take();
            Some((Arc::clone(shared), results.unwrap_or_default()))
        });
        let (shared, mut results) = reused.unwrap_or_else(|| {
            if self.0.len() == KEPT {
                self.0.remove(0);
            }
            let shared = Arc::<SharedResults>::default();
            self.0.push(Arc::clone(&shared));
            (shared, StepResults::default())
        });
        slots.clone_into(&mut results.slots);
        results.spans.resize_with(results.spans.len().max(slots.len() + scored), SpanResult::default);
        (results.scored, results.has_witnesses) = (scored, step.checked.wants_witnesses);
        *results.error.get_mut() = None;
        (shared, results)
    }
}

//! What the sampler asks of a backend. `host.rs` and `cuda/backend.rs` are the two answers.
//!
//! The sampler checks every call, and owns the requests. It takes one step at a time through `prepare`,
//! `launch` and `collect`. A backend may be done by then, as the host is, and needs none of the methods
//! that have a default. Or it may only have queued the work, on its own copies of the requests. Such a
//! step is *unread* until `read_oldest` has brought its results to the host and applied them there.

use std::any::Any;
use std::sync::Arc;

use super::results::SharedResults;
use super::slots::{Slot, Slots};
use super::step::CurrentStep;
use crate::backend::counters::Counted;
use crate::base::{Error, Result};
use crate::logits::Logits;
use crate::rules::request::Request;

pub(super) const NOT_LAUNCHED: Error = Error::Usage("collect needs a launched step");

pub(super) trait StepBackend: Any + Send + Sync {
    /// Takes a copy of a new request.
    fn admit(&mut self, _slot: Slot, _request: &Request) -> Result<()> {
        Ok(())
    }

    /// Drops its copy of a request that leaves or is edited. If a later step names the slot, `prepare`
    /// takes a new copy.
    fn evict(&mut self, _slot: Slot) -> Result<()> {
        Ok(())
    }

    /// Refuses while a graph is being captured, when `launch` is the only call of a step that works.
    fn check_uncaptured(&self) -> Result<()> {
        Ok(())
    }

    /// Takes in all of a checked step but its logits.
    fn prepare(&mut self, step: &CurrentStep, slots: &mut Slots) -> Result<()>;

    /// Forgets a step that was prepared and will not be launched.
    fn withdraw(&mut self) {}

    /// Samples the rows, or queues that work. It returns `false` if a graph only captured it.
    fn launch(
        &mut self,
        step: &CurrentStep,
        slots: &mut Slots,
        raw: Logits<'_>,
        processed: Option<Logits<'_>>,
    ) -> Result<bool>;

    /// Widens the first values of a row of checked `logits` into `out`.
    fn fetch_row(&self, logits: Logits<'_>, row: usize, out: &mut [f32]) -> Result<()> {
        logits.read_row(row, out)
    }

    /// Returns the place where the step's results are, or will be. It does not wait. A step that is only
    /// prepared is for the caller's graph to run.
    fn collect(&mut self, step: &CurrentStep, slots: &mut Slots) -> Result<Arc<SharedResults>>;

    /// Waits for the oldest unread step, fills in its results, and brings its requests up to date. It
    /// returns `false` if there is no such step.
    fn read_oldest(&mut self, _slots: &mut Slots) -> Result<bool> {
        Ok(false)
    }

    /// Reads steps until no unread one names `slot`.
    fn catch_up(&mut self, slots: &mut Slots, slot: Slot) -> Result<()> {
        while slots.place(slot)?.unread.rows > 0 && self.read_oldest(slots)? {}
        Ok(())
    }

    /// What keeps the top-k counters.
    fn counted(&mut self) -> &mut dyn Counted;
}

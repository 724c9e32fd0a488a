//! What the host knows of a request's steps on a device before it has read their results.

use super::{Sampler, Slot};

/// A request's part in the steps that have been collected and not read.
#[derive(Clone, Copy, Default)]
pub(super) struct Unread {
    pub steps: usize,
    /// Whether each of them gives it one token, unless it ends.
    predictable: bool,
    /// The number of the newest, and the request's row in it.
    newest: (u64, usize),
}

/// A request's newest token, which only the device has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnreadToken {
    /// Its place in the history, unless the request has ended before it.
    pub position: usize,
    /// Its place in `device_tokens`.
    pub row: usize,
}

impl Sampler {
    /// The newest token of a request that runs as far as the host knows, if the last step leaves it in
    /// `device_tokens` and its position is certain. It never waits.
    pub(crate) fn unread_token(&mut self, slot: Slot) -> Option<UnreadToken> {
        let Unread { steps, predictable, newest: (step, row) } = *self.slots.unread(slot)?;
        let state = &self.slots.get(slot).ok()?.state;
        (steps > 0 && predictable && step == self.prepared_steps && state.end.is_none())
            .then(|| UnreadToken { position: state.tokens.len() + steps - 1, row })
    }

    /// Notes that the planned step is on its way. Unless the sampler has `launched` it, it is left to a
    /// graph, and may never run.
    #[cfg(feature = "cuda")]
    pub(super) fn note_unread(&mut self, launched: bool) {
        for (span, &slot) in self.plan.spans.iter().zip(&self.planned) {
            let Some(unread) = self.slots.unread(slot) else { continue };
            *unread = Unread {
                steps: unread.steps + 1,
                predictable: (unread.steps == 0 || unread.predictable) && launched && span.rows.len() == 1,
                newest: (self.prepared_steps, span.rows.start),
            };
        }
    }
}

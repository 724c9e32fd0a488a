//! Keeps cudarc's event tracking out of captures.
//!
//! cudarc gives each slice events for its last read and write. A borrow makes a stream wait for them, and
//! its end records one. A capture is broken by a wait for an event from outside it, and an event that it
//! records is of no use once it is over.

use std::sync::Arc;

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::context::{Entered, KeptContext, StreamId};
use super::leftovers;
use crate::base::Error;

/// Tells cudarc, when it is dropped, that the work which uses a slice has been queued.
pub(super) struct Borrow<'a> {
    stream: StreamId,
    guard: Option<SyncOnDrop<'a>>,
}

impl<'a> Borrow<'a> {
    /// `device_ptr` is cudarc's own borrow for `stream`.
    pub fn new(stream: &CudaStream, device_ptr: impl FnOnce() -> (u64, SyncOnDrop<'a>)) -> (u64, Self) {
        let _kept = KeptContext::new();
        let (address, guard) = device_ptr();
        let is_tracked = !matches!(guard, SyncOnDrop::Record(None));
        (address, Self { stream: StreamId::of(stream), guard: is_tracked.then_some(guard) })
    }
}

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        let Some(guard) = self.guard.take() else { return };
        let _entered = Entered::new(self.stream);
        if is_held(self.stream) { std::mem::forget(guard) } else { drop(guard) }
    }
}

/// A borrow during a capture. A new stream, the side stream, does cudarc's waiting in its place.
pub(super) struct Detour<'a> {
    stream: &'a CudaStream,
    side: Arc<CudaStream>,
    _entered: Entered,
}

impl<'a> Detour<'a> {
    /// `None` if cudarc's own borrow does no harm, or if the device has failed.
    pub fn around_capture(stream: &'a CudaStream) -> Option<Self> {
        let context = stream.context();
        if !(context.is_event_tracking() && context.is_in_multi_stream_mode()) {
            return None;
        }
        let entered = Entered::new(StreamId::of(stream)).ok()?;
        if !is_held(StreamId::of(stream)) {
            return None;
        }
        let side = context.new_stream().map_err(|error| context.record_err::<()>(Err(error))).ok()?;
        Some(Self { stream, side, _entered: entered })
    }

    /// `device_ptr` borrows the slice for the side stream. Errors are left in the context, as cudarc's are.
    pub fn borrow(self, device_ptr: impl FnOnce(&CudaStream) -> u64) -> (u64, Borrow<'a>) {
        let (address, id) = (device_ptr(&self.side), StreamId::of(self.stream));
        if is_held(StreamId::of(&self.side)) {
            // The events were the capture's own, so waiting for them has made the side stream a branch of it.
            self.stream.context().record_err(self.stream.join(&self.side));
            leftovers::keep(id, None, Some(Arc::clone(&self.side)));
        } else {
            self.stream.context().record_err(self.side.synchronize());
        }
        // A borrow that outlasts the capture has no event to record, so it waits for its work instead.
        (address, Borrow { stream: id, guard: Some(SyncOnDrop::sync_stream(self.stream)) })
    }
}

/// Ends one of cudarc's borrows without recording its event.
pub(super) fn address_only((address, guard): (u64, SyncOnDrop<'_>)) -> u64 {
    std::mem::forget(guard);
    address
}

/// Whether a capture stands in the way of ordinary work on `stream`.
fn is_held(stream: StreamId) -> bool {
    matches!(stream.is_capturing(), Ok(true) | Err(Error::Usage(_)))
}

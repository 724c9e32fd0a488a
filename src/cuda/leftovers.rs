//! What was dropped while its stream was being captured. Freeing it then would break the capture, so it
//! waits here for the library's next call on that stream.
//!
//! The list is global because the [`Stream`](super::Stream) may have been dropped in the same capture.

use std::sync::Arc;
use std::thread::ThreadId;

use cudarc::driver::{CudaStream, result};
use parking_lot::Mutex;

use super::context::StreamId;

/// An allocation that its owner has given up, by its address.
pub(super) struct Memory(Allocation);

pub(super) enum Allocation {
    /// On the device, from the stream's pool.
    Pooled(u64),
    /// On a device without pools.
    Unpooled(u64),
    Pinned(usize),
}

impl Memory {
    /// # Safety
    /// The allocation is the caller's, and only work that is already queued on its stream still uses it.
    pub unsafe fn new(allocation: Allocation) -> Self {
        Self(allocation)
    }

    /// Frees it after the work queued on `stream`, whose context is entered and which is not being
    /// captured. If that work cannot be waited for, the memory is leaked.
    pub fn free(self, stream: StreamId) {
        // SAFETY: the stream is alive and the memory is ours. It is freed in the order of the stream, or
        // when no work on it is left.
        let _ = unsafe {
            let idle = || result::stream::synchronize(stream.handle());
            match self.0 {
                Allocation::Pooled(address) => result::free_async(address, stream.handle()),
                Allocation::Unpooled(address) => idle().and_then(|()| result::free_sync(address)),
                Allocation::Pinned(address) => idle().and_then(|()| result::free_host(address as _)),
            }
        };
    }
}

struct Leftover {
    stream: StreamId,
    thread: ThreadId,
    memory: Option<Memory>,
    /// Keeps the context alive. Without it, the caller's promise does.
    owner: Option<Arc<CudaStream>>,
}

static LEFTOVERS: Mutex<Vec<Leftover>> = Mutex::new(Vec::new());

/// Keeps `memory` and `owner` until the capture of `stream` is over.
pub(super) fn keep(stream: StreamId, memory: Option<Memory>, owner: Option<Arc<CudaStream>>) {
    LEFTOVERS.lock().push(Leftover { stream, thread: std::thread::current().id(), memory, owner });
}

/// Frees what was kept for `stream`, whose context is entered and which is not being captured.
pub(super) fn free(stream: StreamId) {
    let is_due = |leftover: &mut Leftover| {
        leftover.stream == stream
            && (!stream.is_per_thread() || leftover.thread == std::thread::current().id())
    };
    let due: Vec<_> = LEFTOVERS.lock().extract_if(.., is_due).collect();
    for leftover in due {
        if let Some(memory) = leftover.memory {
            memory.free(stream);
        }
    }
}

/// Leaks what was kept for raw handles, once the caller is free to destroy them.
pub(super) fn abandon(stream: StreamId) {
    LEFTOVERS.lock().retain(|leftover| leftover.stream != stream || leftover.owner.is_some());
}

//! Keeps the library's work in order on the per-thread stream, whose one handle names a different stream
//! on each thread.
//!
//! Each thread has an event, its mark, which every call records as it ends. When a [`Stream`](super::Stream)
//! turns up on another thread, that thread's stream waits for the mark of the last one. All `Stream`s share
//! a thread's mark, so a model that moves also follows the sampler that read its logits.
//!
//! Callers have entered the context, also to drop these types.

use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use cudarc::driver::{result, sys as cu};
use parking_lot::Mutex;

use super::context::StreamId;
use super::driver::During;
use crate::base::Result;

#[derive(Debug)]
pub(super) struct Handover {
    stream: StreamId,
    /// The mark of the thread that used the stream last.
    last: Mutex<Arc<Mark>>,
}

impl Handover {
    pub fn new(stream: StreamId) -> Result<Self> {
        Ok(Self { stream, last: Mutex::new(Mark::of_this_thread(stream)?) })
    }

    /// Puts this thread's next work after that of all earlier calls.
    pub fn begin(&self) -> Result<()> {
        self.follow(&mut self.last.lock())
    }

    /// Lets the next thread follow this one's work. A capture has queued none.
    pub fn end(&self) {
        if self.stream.is_capturing().is_ok_and(|capturing| capturing) {
            return;
        }
        // A clone may have been used on another thread meanwhile, and the mark must cover that too.
        let mut last = self.last.lock();
        if self.follow(&mut last).and_then(|()| last.record(self.stream)).is_err() {
            // SAFETY: the stream is alive. Work that is over needs no mark.
            let _ = unsafe { result::stream::synchronize(self.stream.handle()) };
        }
    }

    fn follow(&self, last: &mut Arc<Mark>) -> Result<()> {
        const FOLLOWING: &str = "following another thread's stream";
        if last.thread == std::thread::current().id() {
            return Ok(());
        }
        let own = Mark::of_this_thread(self.stream)?;
        if self.stream.is_capturing()? {
            // SAFETY: the event is alive. A capture cannot wait for it, but the host can.
            unsafe { result::event::synchronize(last.event()) }.during(FOLLOWING)?;
        } else {
            let flags = cu::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // SAFETY: the event and the stream are alive.
            unsafe { result::stream::wait_event(self.stream.handle(), last.event(), flags) }
                .during(FOLLOWING)?;
            // A third thread may follow this mark before the call has ended.
            own.record(self.stream)?;
        }
        *last = own;
        Ok(())
    }
}

#[derive(Debug)]
struct Mark {
    thread: ThreadId,
    event: usize,
}

impl Mark {
    fn of_this_thread(stream: StreamId) -> Result<Arc<Self>> {
        static MARKS: Mutex<Vec<(StreamId, ThreadId, Weak<Mark>)>> = Mutex::new(Vec::new());
        let (mut marks, thread) = (MARKS.lock(), std::thread::current().id());
        marks.retain(|(.., mark)| mark.strong_count() > 0);
        let known = marks.iter().find(|entry| (entry.0, entry.1) == (stream, thread));
        if let Some(mark) = known.and_then(|(.., mark)| mark.upgrade()) {
            return Ok(mark);
        }
        let event =
            result::event::create(cu::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("creating an event")?;
        let mark = Arc::new(Self { thread, event: event as usize });
        marks.push((stream, thread, Arc::downgrade(&mark)));
        Ok(mark)
    }

    fn record(&self, stream: StreamId) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(self.event(), stream.handle()) }.during("recording an event")
    }

    fn event(&self) -> cu::CUevent {
        self.event as cu::CUevent
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is ours; the driver defers its destruction if it is pending.
        let _ = unsafe { result::event::destroy(self.event()) };
    }
}

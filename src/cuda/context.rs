//! The driver's handles, and its state for the calling thread: the current context and the capture mode.
//! Each guard puts back what it found.

use std::marker::PhantomData;

use cudarc::driver::sys::{self as cu, CUstreamCaptureMode as Mode};
use cudarc::driver::{CudaStream, result};

use super::driver::During;
use crate::base::{Error, Result};

/// `CU_STREAM_PER_THREAD`: one handle that names a different stream on each thread.
const PER_THREAD: usize = 2;

/// The handles of a context and a stream, as numbers. Whoever calls the driver with them keeps both alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId {
    pub(super) context: usize,
    pub(super) stream: usize,
}

impl StreamId {
    pub(super) fn of(stream: &CudaStream) -> Self {
        Self { context: stream.context().cu_ctx() as usize, stream: stream.cu_stream() as usize }
    }

    pub(super) fn handle(self) -> cu::CUstream {
        self.stream as cu::CUstream
    }

    pub(super) fn is_per_thread(self) -> bool {
        self.stream == PER_THREAD
    }

    /// The stream is alive, and its context is entered.
    pub(super) fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let status = unsafe { result::stream::is_capturing(self.handle()) };
        if status.as_ref().is_err_and(|error| error.0 == cu::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
            return Err(Error::Usage(
                "the legacy default stream cannot be used while another is being captured",
            ));
        }
        let status = status.during("querying the stream")?;
        Ok(status != cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

/// Keeps a guard on the thread whose state it has changed.
type NotSend = PhantomData<*const ()>;

/// A context is current, and the thread is in relaxed capture mode.
pub(super) struct Entered {
    _relaxed: Relaxed,
    _pushed: Pushed,
}

impl Entered {
    pub fn new(stream: StreamId) -> Result<Self> {
        let pushed = Pushed::new(stream.context as cu::CUcontext)?;
        Ok(Self { _relaxed: Relaxed::new()?, _pushed: pushed })
    }
}

struct Pushed(bool, NotSend);

impl Pushed {
    fn new(context: cu::CUcontext) -> Result<Self> {
        let pushed = result::ctx::get_current().during("reading the current context")? != Some(context);
        if pushed {
            // SAFETY: the context of a stream is alive, by ownership or by the caller's promise.
            unsafe { cu::cuCtxPushCurrent_v2(context) }.result().during("binding the context")?;
        }
        Ok(Self(pushed, PhantomData))
    }
}

impl Drop for Pushed {
    fn drop(&mut self) {
        if self.0 {
            // SAFETY: this pops what `new` pushed on this thread, and the pointer is to a temporary.
            let _ = unsafe { cu::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        }
    }
}

/// Lets the thread wait and allocate while other streams are being captured. In the default mode those
/// calls would fail, and break the captures too.
pub(super) struct Relaxed(Mode, NotSend);

impl Relaxed {
    pub fn new() -> Result<Self> {
        let mut mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let exchanged = unsafe { cu::cuThreadExchangeStreamCaptureMode(&mut mode) };
        exchanged.result().during("setting the capture mode")?;
        Ok(Self(mode, PhantomData))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to our own field.
        let _ = unsafe { cu::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// Goes around calls of cudarc, which makes its own context current and leaves it so. A thread that had
/// no context must have none afterwards, or its runtime calls would go to cudarc's device.
pub(super) struct KeptContext(Option<cu::CUcontext>);

impl KeptContext {
    pub fn new() -> Self {
        Self(current())
    }
}

impl Drop for KeptContext {
    fn drop(&mut self) {
        if let Some(context) = self.0.filter(|_| self.0 != current()) {
            // SAFETY: the context is null, or was current a moment ago.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}

/// Null if the thread has no context, and `None` if the driver has failed.
fn current() -> Option<cu::CUcontext> {
    result::ctx::get_current().ok().map(Option::unwrap_or_default)
}

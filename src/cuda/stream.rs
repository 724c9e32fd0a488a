//! A CUDA context and one of its streams.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::context::{Entered, KeptContext, Relaxed, StreamId};
use super::driver::{self, During};
use super::handover::Handover;
use super::leftovers::{self, Memory};
use crate::base::{Error, Result};

/// The stream on which a sampler or a top-k queues its work. Clones name the same stream.
///
/// What is dropped while the stream is being captured is freed by the library's next call on it. With
/// [`from_raw`](Self::from_raw), keep a clone until the capture is over, or that memory is leaked.
///
/// On the per-thread stream, the library's work stays in order when it moves to another thread. Your own
/// does not, the launch of a graph included: [`synchronize`](Self::synchronize) before the move.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    id: StreamId,
    /// Keeps the stream and its context alive, unless the caller has promised to.
    owner: Option<Arc<CudaStream>>,
    device: cu::CUdevice,
    multiprocessors: u32,
    has_pools: bool,
    /// Only the per-thread stream has one.
    handover: Option<Handover>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let _kept = KeptContext::new();
        let entered = Entered::new(self.id);
        if entered.is_ok() && matches!(self.id.is_capturing(), Ok(false)) {
            leftovers::free(self.id);
        }
        self.handover = None;
        drop(entered);
        match self.owner.take() {
            Some(owner) => drop(owner),
            None => leftovers::abandon(self.id),
        }
    }
}

impl Stream {
    /// Creates a stream in the primary context of device `ordinal`. The thread's current device stays
    /// as it was.
    ///
    /// # Errors
    /// [`Error::Device`] without a driver, or without that device.
    pub fn new(ordinal: usize) -> Result<Self> {
        driver::init()?;
        let devices = result::device::get_count().during("counting devices")?;
        if ordinal >= devices as usize {
            return Err(Error::device(
                "opening a device",
                format_args!("there is no device {ordinal} among {devices}"),
            ));
        }
        // A driver may refuse to change the mode of a thread without a context, and that is no failure.
        let _relaxed = Relaxed::new();
        let _kept = KeptContext::new();
        let stream = CudaContext::new(ordinal).and_then(|context| {
            // SAFETY: cudarc allocates nothing through this handle. With tracking, `new_stream` would wait
            // for the whole context, which breaks any capture in it.
            unsafe { context.disable_event_tracking() };
            context.new_stream()
        });
        Self::owning(stream.during("creating a stream")?)
    }

    pub(super) fn owning(stream: Arc<CudaStream>) -> Result<Self> {
        Self::describe(StreamId::of(&stream), Some(stream))
    }

    /// Borrows your own `CUcontext` and `CUstream` (or `cudaStream_t`). Neither is ever destroyed. A
    /// null context means the one that is current on this thread, as under the runtime API.
    ///
    /// # Safety
    /// The stream must belong to the context, and both must stay alive until this value, its clones,
    /// and everything built from them have been dropped.
    ///
    /// # Errors
    /// [`Error::Device`] without a driver, or without a context.
    pub unsafe fn from_raw(context: *mut c_void, stream: *mut c_void) -> Result<Self> {
        driver::init()?;
        let context = match context as usize {
            0 => result::ctx::get_current()
                .during("reading the current context")?
                .ok_or_else(|| Error::device("borrowing a stream", "no context is current on this thread"))?
                as usize,
            given => given,
        };
        Self::describe(StreamId { context, stream: stream as usize }, None)
    }

    fn describe(id: StreamId, owner: Option<Arc<CudaStream>>) -> Result<Self> {
        let _entered = Entered::new(id)?;
        let mut device = 0;
        // SAFETY: a context is current, and the pointer is to a local.
        unsafe { cu::cuCtxGetDevice(&mut device) }.result().during("finding the device")?;
        // SAFETY: the driver has just named this device.
        let attribute =
            |which| unsafe { result::device::get_attribute(device, which) }.during("querying the device");
        Ok(Self(Arc::new(Inner {
            id,
            owner,
            device,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            has_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            handover: id.is_per_thread().then(|| Handover::new(id)).transpose()?,
        })))
    }

    /// The `CUstream`, for queueing your own work in order with the library's.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.id.stream as *mut c_void
    }

    /// The name of the device, such as `NVIDIA H100`.
    ///
    /// # Errors
    /// [`Error::Device`].
    pub fn device_name(&self) -> Result<String> {
        result::device::get_name(self.0.device).during("querying the device")
    }

    /// Waits for all the work queued so far.
    ///
    /// # Errors
    /// [`Error::Usage`] while the stream is being captured; [`Error::Device`].
    pub fn synchronize(&self) -> Result<()> {
        let _bound = self.bind_uncaptured()?;
        // SAFETY: the stream is alive for as long as `self`.
        unsafe { result::stream::synchronize(self.handle()) }.during("waiting for the stream")
    }

    /// Until the guard is dropped, the context is current and the captures of other streams are no
    /// obstacle. Work must be queued only while a guard lives.
    pub(crate) fn bind(&self) -> Result<Bound> {
        let entered = Entered::new(self.0.id)?;
        self.0.handover.as_ref().map_or(Ok(()), Handover::begin)?;
        Ok(Bound { _entered: entered, stream: self.clone() })
    }

    /// As [`bind`](Self::bind), for calls that would break a capture or be frozen into its graph.
    pub(crate) fn bind_uncaptured(&self) -> Result<Bound> {
        let bound = self.bind()?;
        if self.is_capturing(&bound)? {
            return Err(Error::Usage("this call is not possible while the stream is being captured"));
        }
        leftovers::free(self.0.id);
        Ok(bound)
    }

    pub(crate) fn is_capturing(&self, _bound: &Bound) -> Result<bool> {
        self.0.id.is_capturing()
    }

    /// Frees `memory` after the work queued so far, and after any capture.
    pub(super) fn free(&self, memory: Memory) {
        // If the device has failed there is nothing left to free.
        let Ok(bound) = self.bind() else { return };
        match self.is_capturing(&bound) {
            Ok(false) => memory.free(self.0.id),
            Ok(true) | Err(_) => leftovers::keep(self.0.id, Some(memory), self.0.owner.clone()),
        }
    }

    /// Queues a copy of `size` bytes within the device.
    ///
    /// # Safety
    /// Both ranges stay allocated until the copy has run, and `to` may be written.
    pub(super) unsafe fn copy(&self, to: u64, from: u64, size: usize) -> Result<()> {
        // SAFETY: the stream is alive, and the caller vouches for the ranges.
        unsafe { result::memcpy_dtod_async(to, from, size, self.handle()) }.during("copying on the device")
    }

    pub(super) fn handle(&self) -> cu::CUstream {
        self.0.id.handle()
    }

    pub(super) fn id(&self) -> StreamId {
        self.0.id
    }

    pub(super) fn has_pools(&self) -> bool {
        self.0.has_pools
    }

    pub(crate) fn multiprocessors(&self) -> u32 {
        self.0.multiprocessors
    }
}

/// Shows that a stream's context is current, and puts the caller's back when it is dropped.
pub(crate) struct Bound {
    _entered: Entered,
    stream: Stream,
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some(handover) = &self.stream.0.handover {
            handover.end();
        }
    }
}

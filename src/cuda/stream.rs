//! A CUDA context and one of its streams.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::context::{Entered, KeptContext, Relaxed};
use super::driver::{self, During};
use super::handover::Handover;
use super::leftovers::{self, Memory};
use super::sys;
use crate::base::{Error, Result};
use crate::logits::{Data, Dtype, Logits};

/// `CU_STREAM_PER_THREAD`: one handle that names a different stream on each thread.
const PER_THREAD: usize = 2;

/// The handles of a context and a stream, as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId {
    context: usize,
    stream: usize,
}

impl StreamId {
    pub(super) fn of(stream: &CudaStream) -> Self {
        Self { context: stream.context().cu_ctx() as usize, stream: stream.cu_stream() as usize }
    }

    pub(super) fn context(self) -> cu::CUcontext {
        self.context as cu::CUcontext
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
        let entered = Entered::new(self.id.context());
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
        let _entered = Entered::new(id.context())?;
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
        let entered = Entered::new(self.0.id.context())?;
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

    /// `logits` as the kernels take them, if they are in device memory. Their width is within the
    /// library's limit.
    pub(crate) fn matrix(&self, logits: Logits<'_>) -> Result<Option<sys::logitguard_matrix>> {
        let Data::Device(data) = logits.data() else { return Ok(None) };
        matrix(data.address(self)?, logits.dtype(), logits.rows(), logits.width(), logits.stride()).map(Some)
    }
}

pub(super) fn matrix(
    address: u64,
    dtype: Dtype,
    rows: usize,
    width: usize,
    stride: usize,
) -> Result<sys::logitguard_matrix> {
    Ok(sys::logitguard_matrix {
        data: address as *const c_void,
        stride: stride as u64,
        rows: rows.try_into().map_err(|_| Error::shape("the rows of logits", rows, "fewer than 2^32"))?,
        width: width as u32,
        dtype: match dtype {
            Dtype::F32 => sys::LOGITGUARD_F32,
            Dtype::F16 => sys::LOGITGUARD_F16,
            Dtype::Bf16 => sys::LOGITGUARD_BF16,
        },
    })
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

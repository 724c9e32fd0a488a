//! A [`DeviceCommunicator`] over the engine's own NCCL communicator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::{Duration, Instant};

use libloading::Library;

use super::{DeviceCommunicator, DeviceSlice, DeviceSliceMut, Stream};
use crate::base::{BoxError, Error, Result};

type Handle = *mut c_void;
type Query = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;

/// `ncclUint8`, `ncclSuccess` and `ncclInProgress`.
const BYTES: c_int = 1;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
/// How long a call to a non-blocking communicator may take to reach the stream.
const PATIENCE: Duration = Duration::from_secs(60);

/// Borrows an `ncclComm_t`. Each exchange is one `ncclAllGather` on the sampler's stream, so it can be captured.
///
/// - Give each GPU a process of its own. Between threads of one process, NCCL can deadlock when a rank allocates or
///   frees memory while another is in an exchange. `admit`, `prepare`, the first launch of a plan and `drop` may do so.
/// - Call the sampler outside `ncclGroupStart` and `ncclGroupEnd`, where an exchange would be queued after the kernels
///   that need it. The per-thread default stream is refused, since NCCL may launch from a thread of its own.
/// - NCCL has no timeout, and unequal sizes are undefined. So ranks whose plans or types of logits differ may hang, and
///   when a rank is lost the others wait until you call `ncclCommAbort`, by NCCL's rules for that. Then discard the
///   steps that were unread, and drop the sampler.
#[derive(Debug)]
pub struct Nccl {
    communicator: usize,
    rank: usize,
    ranks: usize,
    /// After which the communicator's state is unknown.
    has_failed: bool,
    all_gather: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, Handle, Handle) -> c_int,
    async_error: Query,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Nccl {
    /// It calls the `libnccl.so.2` that the process has loaded already. For an NCCL that is linked statically, or has
    /// another name, implement [`DeviceCommunicator`] yourself.
    ///
    /// # Safety
    /// `communicator` must come from that library, be fully initialised, and belong to the device of the sampler's
    /// stream. It must be alive whenever the sampler launches a step, and whenever a graph with such a step runs.
    ///
    /// # Errors
    /// [`Error::Ranks`] if the library is not loaded, or refuses the communicator.
    pub unsafe fn from_raw(communicator: *mut c_void) -> Result<Self> {
        // RTLD_NOLOAD: a second copy of NCCL would not know the communicator.
        const IF_LOADED: c_int = libloading::os::unix::RTLD_LAZY | 4;
        let open = || -> Result<Self, BoxError> {
            // SAFETY: the library has been initialised already, and the types are those of nccl.h. The caller vouches
            // for the communicator.
            unsafe {
                let library = Library::from(
                    libloading::os::unix::Library::open(Some("libnccl.so.2"), IF_LOADED)
                        .map_err(|_| "the process has not loaded libnccl.so.2")?,
                );
                let [rank, count]: [Query; 2] =
                    [*library.get("ncclCommUserRank")?, *library.get("ncclCommCount")?];
                let mut nccl = Self {
                    communicator: communicator as usize,
                    rank: 0,
                    ranks: 0,
                    has_failed: false,
                    all_gather: *library.get("ncclAllGather")?,
                    async_error: *library.get("ncclCommGetAsyncError")?,
                    error_string: *library.get("ncclGetErrorString")?,
                    _library: library,
                };
                (nccl.rank, nccl.ranks) = (nccl.ask(rank)?.try_into()?, nccl.ask(count)?.try_into()?);
                Ok(nccl)
            }
        };
        open().map_err(|cause| Error::Ranks(format!("cannot use the NCCL communicator: {cause}")))
    }

    fn ask(&self, query: Query) -> Result<c_int, BoxError> {
        let mut answer = 0;
        // SAFETY: the communicator is alive, and the pointer is to a local.
        self.check(unsafe { query(self.communicator as Handle, &mut answer) }).map(|()| answer)
    }

    fn check(&self, result: c_int) -> Result<(), BoxError> {
        if result == SUCCESS {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        Err(format!("NCCL: {}", unsafe { CStr::from_ptr((self.error_string)(result)) }.to_string_lossy())
            .into())
    }
}

impl DeviceCommunicator for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError> {
        if own.len().checked_mul(self.ranks) != Some(all.len()) {
            return Err(
                format!("{} bytes do not fit {} messages of {}", all.len(), self.ranks, own.len()).into()
            );
        }
        if stream.id().is_per_thread() {
            return Err("NCCL cannot be used on the per-thread default stream".into());
        }
        if self.has_failed {
            return Err("an earlier call of NCCL has failed".into());
        }
        let (from, to, _bound) = (own.data().address(stream)?, all.address(stream)?, stream.bind()?);
        // SAFETY: the sizes fit, both slices outlive the work on this stream, and the communicator is alive.
        let mut state = unsafe {
            (self.all_gather)(
                from as _,
                to as _,
                own.len(),
                BYTES,
                self.communicator as Handle,
                stream.as_raw(),
            )
        };
        // A non-blocking communicator queues its work later, and our next kernel must come after it.
        let start = Instant::now();
        self.has_failed = true;
        while state == IN_PROGRESS && start.elapsed() < PATIENCE {
            std::thread::yield_now();
            state = self.ask(self.async_error)?;
        }
        self.has_failed = state != SUCCESS;
        self.check(state)
    }
}

//! Finds the driver, and turns its results and the kernels' into errors.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use cudarc::driver::{DriverError, result};

use super::sys;
use crate::base::{Error, Result};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Loads and initialises the driver. cudarc panics if it is missing, even to format an error, so
/// nothing may call into cudarc before this has succeeded.
pub(super) fn init() -> Result<()> {
    static LOADED: OnceLock<Result<libloading::Library, String>> = OnceLock::new();
    // SAFETY: this is the library that cudarc would load, and loading it runs only the driver's own
    // initialisers. It is never unloaded.
    let load = || unsafe { libloading::Library::new(LIBRARY) }.map_err(|error| error.to_string());
    if let Err(cause) = LOADED.get_or_init(load) {
        return Err(Error::device(
            "loading the NVIDIA driver",
            format_args!("{LIBRARY} is not usable: {cause}"),
        ));
    }
    result::init().during("initialising the driver")
}

/// The newest CUDA that the driver supports, and the one that this build is for, as `MAJOR.MINOR`.
#[cfg(feature = "baseline")]
pub(crate) fn versions() -> Result<[String; 2]> {
    use cudarc::driver::sys::{CUDA_VERSION, cuDriverGetVersion};

    init()?;
    let mut supported = 0;
    // SAFETY: the driver is loaded, and the pointer is to a local.
    unsafe { cuDriverGetVersion(&mut supported) }.result().during("querying the driver")?;
    Ok([supported as u32, CUDA_VERSION].map(|version| format!("{}.{}", version / 1000, version % 1000 / 10)))
}

pub(crate) trait During<T> {
    /// Names the operation that a driver error belongs to.
    fn during(self, operation: &'static str) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, operation: &'static str) -> Result<T> {
        self.map_err(|error| {
            let text = error.error_string().map_or("no description".into(), CStr::to_string_lossy);
            Error::device(operation, format_args!("{text} ({:?})", error.0))
        })
    }
}

/// The result of a function of the kernels' C interface.
impl During<()> for c_int {
    fn during(self, operation: &'static str) -> Result<()> {
        if self == 0 {
            return Ok(());
        }
        // SAFETY: the runtime returns a static C string for every code, known or not.
        let text = unsafe { CStr::from_ptr(sys::logitguard_error_string(self)) };
        Err(Error::device(operation, format_args!("{} (code {self})", text.to_string_lossy())))
    }
}

//! The facts about a machine that may change a model's bits.

use std::collections::BTreeMap;

use crate::backend::Backend;
use crate::base::Result;

/// Named facts that must be equal for two runs to be comparable. None may vary between runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment(pub(super) BTreeMap<String, String>);

impl Environment {
    /// An environment without facts.
    pub fn new() -> Self {
        Self::default()
    }

    /// This machine's `backend`, `device`, `driver`, `cuda` and `cpu_features`. [`Backend::Cuda`] means
    /// device 0; the other backends use no GPU, so they name none.
    ///
    /// # Errors
    /// [`Error::Device`](crate::Error::Device) for CUDA without the feature, a driver or a device.
    pub fn detect(backend: Backend) -> Result<Self> {
        match backend {
            Backend::Reference => Ok(Self::host("reference")),
            Backend::Cpu => Ok(Self::host("cpu")),
            #[cfg(feature = "cuda")]
            Backend::Cuda => Self::cuda(&crate::cuda::Stream::new(0)?),
            #[cfg(not(feature = "cuda"))]
            Backend::Cuda => {
                Err(crate::base::Error::device("starting", "logitguard was built without its `cuda` feature"))
            }
        }
    }

    /// As [`detect`](Self::detect), for the device of `stream`.
    ///
    /// # Errors
    /// [`Error::Device`](crate::Error::Device).
    #[cfg(feature = "cuda")]
    pub fn cuda(stream: &crate::cuda::Stream) -> Result<Self> {
        let [supported, built] = crate::cuda::driver::versions()?;
        // The driver's API tells only which CUDA it supports, and many releases share that.
        let driver = match std::fs::read_to_string("/sys/module/nvidia/version") {
            Ok(release) => format!("{} (CUDA {supported})", release.trim()),
            Err(_) => format!("CUDA {supported}"),
        };
        Ok(Self::host("cuda")
            .with("device", stream.device_name()?)
            .with("driver", driver)
            .with("cuda", built))
    }

    /// Adds or replaces a fact, such as the version of a library that your pipeline uses.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    /// One fact.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// These keys and their spelling are part of the format: with others, no stored file would match.
    fn host(backend: &str) -> Self {
        Self::new()
            .with("backend", backend)
            .with("device", "cpu")
            .with("driver", "none")
            .with("cuda", "none")
            .with("cpu_features", cpu_features())
    }
}

/// The architecture, then those of its extensions that choose a path for arithmetic.
fn cpu_features() -> String {
    #[allow(unused_macros, reason = "other architectures have nothing to detect")]
    macro_rules! detected {
        ($test:ident: $($name:tt)*) => { [$(std::arch::$test!($name).then_some($name)),*] };
    }
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    let found = detected!(is_x86_feature_detected: "sse4.2" "avx" "avx2" "fma" "f16c" "avx512f");
    #[cfg(target_arch = "aarch64")]
    let found = detected!(is_aarch64_feature_detected: "neon" "fp16" "sve");
    #[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
    let found: [Option<&str>; 0] = [];
    std::iter::once(std::env::consts::ARCH).chain(found.into_iter().flatten()).collect::<Vec<_>>().join(" ")
}

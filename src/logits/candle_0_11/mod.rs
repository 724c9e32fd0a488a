//! Ways in from candle 0.11: [`Logits`] from a tensor, without a copy.
//!
//! ```
//! use candle_core::{Device, IndexOp, Tensor};
//! use logitguard::candle_0_11::TensorLogits;
//! use logitguard::{Sampler, SamplerConfig, SamplingParams};
//!
//! let mut sampler = Sampler::cpu(SamplerConfig::new(3))?;
//! let slot = sampler.admit(&SamplingParams::new().with_temperature(0.0), &[0, 1])?;
//!
//! // (batch, position, vocabulary), of which only the last position is sampled.
//! let output = Tensor::new(&[[[9f32, 0., 0.], [0., 1., 5.]]], &Device::Cpu)?;
//! let last = output.i((.., 1))?;
//! let ticket = sampler.submit(TensorLogits::new(&last)?.logits(), &[slot])?;
//! assert_eq!(sampler.wait(ticket)?.next().unwrap().tokens(), Ok(&[2][..]));
//! # Ok::<(), logitguard::BoxError>(())
//! ```
//!
//! # CUDA
//!
//! With the `candle-0-11-cuda` feature, a CUDA tensor works the same way. Build the sampler on its
//! device's stream, with `Sampler::cuda(config, &Stream::try_from(&device)?)`; a sampler on any other
//! stream refuses the tensor. candle frees memory in the order of that stream, so the tensor may be
//! dropped as soon as `submit` has returned.
//!
//! `Device::new_cuda` uses the per-thread stream, which is a different stream on each thread. A step is
//! then ordered like one of candle's own operations: compute the tensor, submit it and drop it on one
//! thread, or call `Device::synchronize` before you hand it to another. `Device::new_cuda_with_stream`
//! has no such rule.

#[cfg(feature = "candle-0-11-cuda")]
mod cuda;
mod rows;

use std::ops::{Deref, Range};

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};

use crate::base::{Error, Result};
use crate::logits::{Data, Dtype, Logits};
use rows::Rows;

/// A tensor, borrowed as rows of logits.
///
/// It holds the read lock of the tensor's storage. Drop it before an in-place operation on that
/// storage, which would wait for it.
pub struct TensorLogits<'a> {
    memory: Memory<'a>,
    /// The checked shape, over no data.
    shape: Logits<'static>,
}

/// A storage under its read lock. The guard is std's in candle 0.11.0 and parking_lot's in 0.11.1, so its type
/// cannot be named.
type StorageRef<'a> = Box<dyn Deref<Target = Storage> + Sync + 'a>;

enum Memory<'a> {
    Host(StorageRef<'a>, Range<usize>),
    #[cfg(feature = "candle-0-11-cuda")]
    Device(cuda::Locked<'a>),
}

impl Memory<'_> {
    fn data(&self) -> Data<'_> {
        match self {
            Self::Host(storage, elements) => {
                Data::Host(host_bytes(storage, elements.clone()).expect("checked under this lock"))
            }
            #[cfg(feature = "candle-0-11-cuda")]
            Self::Device(locked) => Data::Device(locked.data),
        }
    }
}

fn host_bytes(storage: &Storage, elements: Range<usize>) -> Option<&[u8]> {
    match storage {
        Storage::Cpu(CpuStorage::F32(values)) => values.get(elements).map(bytemuck::cast_slice),
        Storage::Cpu(CpuStorage::F16(values)) => values.get(elements).map(bytemuck::cast_slice),
        Storage::Cpu(CpuStorage::BF16(values)) => values.get(elements).map(bytemuck::cast_slice),
        _ => None,
    }
}

impl<'a> TensorLogits<'a> {
    /// Borrows an f32, f16 or bf16 tensor. Its last dimension is a row, and any others count rows.
    /// It may be a view, such as a narrowed vocabulary or the last position of each sequence.
    ///
    /// # Errors
    /// [`Error::Invalid`] for another type; for a scalar or empty rows; and for a layout that needs
    /// `contiguous()`, in which a row has gaps, or rows overlap or are unevenly spaced.
    /// [`Error::Usage`] for Metal, or for CUDA without the `candle-0-11-cuda` feature.
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        check_device(tensor.device())?;
        let dtype = match tensor.dtype() {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::Bf16,
            other => return Err(Error::invalid("tensor type", other.as_str(), "f32, f16 or bf16")),
        };
        let (storage, layout) = tensor.storage_and_layout();
        let storage: StorageRef<'a> = Box::new(storage);
        let Rows { count, stride, elements } = Rows::of(layout)?;
        let shape = Logits::strided(Data::Host(&[]), elements.len(), dtype, count, stride)?;

        #[cfg(feature = "candle-0-11-cuda")]
        if tensor.device().is_cuda() {
            return Ok(Self { memory: Memory::Device(cuda::Locked::new(storage, elements)?), shape });
        }
        host_bytes(&storage, elements.clone()).ok_or(OUTSIDE_STORAGE)?;
        Ok(Self { memory: Memory::Host(storage, elements), shape })
    }

    /// The rows, for a sampler or a top-k.
    pub fn logits(&self) -> Logits<'_> {
        self.shape.over(self.memory.data())
    }

    /// The rows of a CUDA tensor whose storage nothing else can write.
    #[cfg(all(feature = "candle-0-11-cuda", feature = "models"))]
    pub(crate) fn into_unlocked(self) -> Result<Logits<'a>> {
        match &self.memory {
            Memory::Device(locked) => Ok(self.shape.over(Data::Device(locked.data))),
            Memory::Host(..) => Err(Error::Usage("a tensor in host memory can be read only under its lock")),
        }
    }
}

impl std::fmt::Debug for TensorLogits<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shape.fmt(f)
    }
}

const OUTSIDE_STORAGE: Error = Error::Usage("the tensor's layout does not fit its storage");

/// Refuses a device whose memory this build cannot read.
pub(crate) fn check_device(device: &Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        Device::Cuda(_) if cfg!(feature = "candle-0-11-cuda") => Ok(()),
        Device::Cuda(_) => Err(Error::Usage("candle's CUDA device needs the `candle-0-11-cuda` feature")),
        Device::Metal(_) => Err(Error::Usage("candle's Metal device is not supported: use its CPU device")),
    }
}

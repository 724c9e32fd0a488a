// Layer 3
//! Streams and device memory, as the CUDA backend takes them.
//!
//! The library works in the context and on the stream that it is given, or on one from
//! [`Stream::new`]. Without a driver or a device, that is an error and no panic.
//!
//! ```no_run
//! use logitguard::cuda::{DeviceSlice, Stream};
//! use logitguard::half::bf16;
//! use logitguard::{Logits, Sampler, SamplerConfig, SamplingParams};
//!
//! # let (context, raw_stream, address) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
//! // SAFETY: the engine's context and stream outlive the sampler.
//! let stream = unsafe { Stream::from_raw(context, raw_stream) }?;
//! let mut sampler = Sampler::cuda(SamplerConfig::new(32_000), &stream)?;
//! let slot = sampler.admit(&SamplingParams::new(), &[1])?;
//!
//! // SAFETY: the model's output stays as it is until the step has been waited for.
//! let row = unsafe { DeviceSlice::<bf16>::from_raw(address, 32_000) };
//! let ticket = sampler.submit(Logits::from_device(&row, 1, 32_000)?, &[slot])?;
//! assert_eq!(sampler.wait(ticket)?.len(), 1);
//! # Ok::<(), logitguard::Error>(())
//! ```
#![allow(unsafe_code)]

pub(crate) mod arena;
mod communicator;
mod context;
#[cfg(feature = "cudarc-0-19")]
mod cudarc_0_19;
pub(crate) mod driver;
mod handover;
mod leftovers;
pub(crate) mod memory;
#[cfg(feature = "nccl")]
mod nccl;
mod ring;
mod slice;
mod stream;
pub(crate) mod sys;
mod token_loan;
#[cfg(feature = "cudarc-0-19")]
mod tracking;

pub use communicator::DeviceCommunicator;
#[cfg(feature = "nccl")]
pub use nccl::Nccl;
pub(crate) use slice::DeviceData;
pub use slice::{DeviceSlice, DeviceSliceMut};
pub(crate) use stream::Bound;
pub use stream::Stream;
pub(crate) use token_loan::Loan;

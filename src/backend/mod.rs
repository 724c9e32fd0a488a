// Layer 5
//! The code that turns rows into tokens. Every backend gives the same bits.

pub mod counters;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod details;
mod forced;
pub(crate) mod host;
mod host_topk;
pub(crate) mod incident;
pub(crate) mod logprobs;
pub(crate) mod picks;
mod reference;
pub(crate) mod row;
pub(crate) mod row_checks;
pub mod shards;
pub(crate) mod step;
pub(crate) mod witness;

use crate::base::{Error, Result};

/// Where a sampler does its work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Short, naive and slow: the oracle that the others are held to.
    Reference,
    /// SIMD chosen at run time, and rows across threads.
    #[default]
    Cpu,
    /// The kernels, on a stream that is created on device 0. It needs the `cuda` feature. The `cuda`
    /// constructors take a stream of your own instead.
    Cuda,
}

impl Backend {
    /// One thread's worker, with its memory for rows of `width`.
    fn row_worker(self, width: usize) -> Result<Box<dyn row::RowWorker>> {
        match self {
            Self::Reference => Ok(Box::new(reference::Reference)),
            Self::Cpu => Ok(Box::new(cpu::Cpu::new(width))),
            Self::Cuda => Err(Error::device("starting", "logitguard was built without its `cuda` feature")),
        }
    }
}

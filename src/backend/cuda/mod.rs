//! The host side of the kernels in `csrc/`.
#![allow(unsafe_code)]

mod buffers;
mod layout;
mod matrix;
mod resident;
mod results;
mod sampler;
mod topk;
mod word_lists;
mod workspace;

pub(crate) use sampler::{CudaSampler, MAX_STEPS};
pub(crate) use topk::CudaTopK;

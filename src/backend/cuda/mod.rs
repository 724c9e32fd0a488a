//! The host side of the kernels in `csrc/`.
#![allow(unsafe_code)]

mod buffers;
mod edits;
mod incidents;
mod layout;
mod matrix;
mod resident;
mod results;
mod rows;
mod rules;
mod sampler;
mod shards;
mod topk;
mod word_lists;
mod workspace;

pub(crate) use matrix::fetch_row;
pub(crate) use sampler::{CudaSampler, MAX_STEPS};
pub(crate) use shards::{DeviceShards, ThroughHost};
pub(crate) use topk::CudaTopK;

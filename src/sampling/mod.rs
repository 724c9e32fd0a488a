// Layer 6
//! The ways in for an engine that has its own model loop: the sampler, and top-k alone.

#[cfg(feature = "serde")]
pub(crate) mod recorder;
pub(crate) mod sampler;
pub mod topk;

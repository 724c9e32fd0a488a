// Layer 1
//! What every other layer needs: errors, limits, portable arithmetic, SIMD dispatch and a thread pool.

#[macro_use]
mod settings;

pub(crate) mod arith;
mod error;
pub mod limits;
pub(crate) mod pool;
pub(crate) mod simd;
mod unique;

pub use error::{BoxError, Error, Result};
pub(crate) use error::{check_count, check_ids, check_range, contained};
pub(crate) use unique::unique;

/// An index into the vocabulary. Every id is checked against the vocabulary where it comes in.
pub type TokenId = u32;

// Layer 1
//! What every other layer needs: errors, limits, portable arithmetic, SIMD dispatch and a thread pool.

#[macro_use]
mod settings;

pub(crate) mod arith;
mod error;
mod float_mode;
pub mod limits;
pub(crate) mod pool;
pub(crate) mod ranks;
pub(crate) mod simd;

use std::sync::atomic::{AtomicU64, Ordering};

pub use error::{BoxError, Error, Result};
pub(crate) use error::{caught, check_count, check_ids, check_range, contained};
pub(crate) use float_mode::in_default_mode;

/// An index into the vocabulary. Every id is checked against the vocabulary where it comes in.
pub type TokenId = u32;

/// A positive number, greater than any given out before in this process: an identity that cannot be confused.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

//! Identities that cannot be confused, even between two samplers or engines.

use std::sync::atomic::{AtomicU64, Ordering};

/// A positive number that is greater than any that this process has given out before.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

//! Token ids in device memory, lent for the length of one call to a value that has no lifetime.
//!
//! A model gets the last step's tokens through its `Batch`, which it may clone and keep. So the loan is
//! checked at run time: it is a shared cell, which the lender empties when the call is over.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{DeviceSlice, DeviceSliceMut, Stream};
use crate::base::{Error, Result, TokenId};

/// The right to copy from the ids. Clones share it, and all lose it when the call is over.
#[derive(Clone, Debug)]
pub(crate) struct Loan(Arc<Mutex<Option<Lent>>>);

#[derive(Debug)]
struct Lent {
    stream: Stream,
    address: u64,
    len: usize,
    copied: bool,
}

/// Ends a loan, also on a panic.
struct Lender(Loan);

impl Drop for Lender {
    fn drop(&mut self) {
        self.0.0.lock().take();
    }
}

impl Loan {
    /// Lends `ids`, which are in the order of `stream`, to `borrower`.
    pub fn during<T>(
        stream: &Stream,
        ids: &DeviceSlice<'_, TokenId>,
        borrower: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let lent = Lent {
            stream: stream.clone(),
            address: ids.data().address(stream)?,
            len: ids.len(),
            copied: false,
        };
        let lender = Lender(Self(Arc::new(Mutex::new(Some(lent)))));
        borrower(&lender.0)
    }

    /// For each `(from, to)`, queues a copy of lent id `from` to `target[to]`. Neighbours share a copy.
    pub fn copy(&self, pairs: &[(usize, usize)], target: &mut DeviceSliceMut<'_, TokenId>) -> Result<()> {
        let mut lent = self.0.lock();
        let lent =
            lent.as_mut().ok_or(Error::Usage("a batch's device tokens last only for its forward pass"))?;
        if pairs.iter().any(|&(from, to)| from >= lent.len || to >= target.len()) {
            return Err(Error::Usage("a token id lies outside its buffer"));
        }
        let (target, _bound) = (target.address(&lent.stream)?, lent.stream.bind_uncaptured()?);
        for run in pairs.chunk_by(|&(from, to), &next| next == (from + 1, to + 1)) {
            let [from, to, size] = [run[0].0, run[0].1, run.len()].map(|ids| ids * size_of::<TokenId>());
            // SAFETY: both ranges are inside their slices. Those are borrowed, the source for as long as
            // the lock finds it lent, and a slice outlives the work queued while it is borrowed.
            unsafe { lent.stream.copy(target + to as u64, lent.address + from as u64, size) }?;
        }
        lent.copied = true;
        Ok(())
    }

    /// Whether a [`copy`](Self::copy) has succeeded.
    pub fn was_copied(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|lent| lent.copied)
    }
}

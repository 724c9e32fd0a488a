//! What a model implements to run under the [`Runner`](crate::runner::Runner): a ragged batch in,
//! logits out.
//!
//! ```
#![doc = include_str!("doc_example.rs")]
//! let mut batch = Batch::new();
//! batch.push(&[0, 1, 2], 0, &[0], 1)?;
//! assert_eq!(Counting::default().forward(&batch)?.copy_row(0)?[3], 9.0);
//! # Ok::<(), BoxError>(())
//! ```

mod batch;
#[cfg(feature = "cuda")]
mod device_tokens;
mod spec;

pub use batch::{Batch, Sequence};
pub use spec::{KvLayout, ModelSpec};

use crate::base::{BoxError, Result};
use crate::logits::Logits;

/// A causal language model with a paged KV cache.
pub trait Model {
    /// What the sampler and the scheduler need to know.
    fn spec(&self) -> ModelSpec;

    /// Makes room for the KV cache. It is called before the first [`forward`](Self::forward).
    ///
    /// # Errors
    /// Whatever keeps the model from holding a cache of this size.
    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        let _ = layout;
        Ok(())
    }

    /// Whether the model can take token ids from device memory. Default: no.
    ///
    /// On CUDA, the runner then queues a step behind one whose results are unread, without waiting for
    /// them. [`Batch::token_ids`] holds a placeholder for each token that is yet to be sampled, and
    /// every [`forward`](Self::forward) must call `Batch::fill_device_tokens` on its copy in device
    /// memory. Such a batch may hold a request that turns out to have ended; its rows are ignored.
    ///
    /// A wrapper passes this on only if it reads no token ids itself.
    fn takes_device_tokens(&self) -> bool {
        false
    }

    /// Runs the batch, stores its keys and values, and returns [`Batch::logit_rows`] rows: for each
    /// sequence in turn, those of its last [`Sequence::logit_rows`] positions.
    ///
    /// Blocks are recycled without being cleared. A sequence's logits must depend only on the cache
    /// entries of its own positions, whatever bytes (NaN included) the rest of a block holds.
    ///
    /// # Errors
    /// An error fails every request of this batch, and no other.
    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError>;
}

/// Makes a pointer to a model a model.
macro_rules! forward_model {
    ($pointer:ty) => {
        impl<M: Model + ?Sized> Model for $pointer {
            fn spec(&self) -> ModelSpec {
                (**self).spec()
            }

            fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
                (**self).allocate_kv(layout)
            }

            fn takes_device_tokens(&self) -> bool {
                (**self).takes_device_tokens()
            }

            fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
                (**self).forward(batch)
            }
        }
    };
}

forward_model!(Box<M>);
forward_model!(&mut M);

//! Exact top-k and NaN counting as calls of their own: for sparse-attention indexers, and for
//! engines that keep their sampler.
//!
//! ```
//! use logitguard::Logits;
//! use logitguard::topk::{Order, TopK, TopKParams};
//!
//! let scores = Logits::new(&[1.0, f32::NAN, 0.5, 4.0], 4)?;
//! let mut topk = TopK::cpu();
//! let in_cache_order = TopKParams::new(2).with_order(Order::AscendingIndex);
//! assert_eq!(topk.select(scores, None, &in_cache_order)?.indices(), [0, 3]);
//! assert_eq!(topk.count_nans(scores, None)?, [1]);
//! # Ok::<(), logitguard::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod device;

#[cfg(feature = "cuda")]
pub use device::DeviceSelection;

use crate::backend::Backend;
use crate::backend::counters::Counters;
use crate::backend::host::Host;
pub use crate::backend::picks::{Order, Selection, Ties, TopKParams};
use crate::backend::picks::{TopKBackend, TopKCall, check_inputs};
#[cfg(doc)]
use crate::base::Error;
use crate::base::Result;
use crate::logits::Logits;

/// Picks the `k` greatest values of each row. Every backend gives the same answer, and none is
/// approximate. NaN is counted and never picked; the infinities are ordinary values.
///
/// Rows may have their own `lengths`: a negative one is empty, one past the width is the width, and
/// what lies beyond a length is never read.
///
/// ```
/// use logitguard::Logits;
/// use logitguard::topk::{TopK, TopKParams};
///
/// let scores = [0.5, f32::NAN, 2.0, 1.0, /* second row: */ 3.0, 9.0, 9.0, 9.0];
/// let mut topk = TopK::cpu();
/// let picks = topk.select(Logits::new(&scores, 4)?, Some(&[4, 1]), &TopKParams::new(2))?;
/// assert_eq!(picks.indices(), [2, 3, 0, -1]);
/// assert_eq!(picks.nan_counts(), [1, 0]);
/// # Ok::<(), logitguard::Error>(())
/// ```
pub struct TopK {
    backend: Box<dyn TopKBackend>,
    selection: Selection,
}

impl TopK {
    /// On the SIMD backend, with no thread of its own.
    pub fn cpu() -> Self {
        Self::on(Host::single_threaded())
    }

    /// On `backend`. The host backends share the rows among `threads`, the caller's included.
    ///
    /// # Errors
    /// [`Error::Invalid`] or [`Error::Thread`] for the threads; [`Error::Device`] if CUDA is not to
    /// be had.
    pub fn new(backend: Backend, threads: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if backend == Backend::Cuda {
            return Self::cuda(&crate::cuda::Stream::new(0)?);
        }
        Host::new(backend, threads, 0).map(Self::on)
    }

    fn on(backend: impl TopKBackend) -> Self {
        Self { backend: Box::new(backend), selection: Selection::default() }
    }

    /// Selects from every row. On CUDA this waits for the result, and first uploads scores that are
    /// in host memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a `k` or a width past the limits; [`Error::Shape`] unless there is one
    /// length for each row; [`Error::Usage`] for device memory on a host backend; [`Error::Device`].
    pub fn select(
        &mut self,
        scores: Logits<'_>,
        lengths: Option<&[i32]>,
        params: &TopKParams,
    ) -> Result<&Selection> {
        self.run(TopKCall { scores, lengths, params: Some(params) })
    }

    /// Counts the NaN values of every row.
    ///
    /// # Errors
    /// As [`select`](Self::select).
    pub fn count_nans(&mut self, logits: Logits<'_>, lengths: Option<&[i32]>) -> Result<&[u32]> {
        self.run(TopKCall { scores: logits, lengths, params: None }).map(Selection::nan_counts)
    }

    fn run(&mut self, call: TopKCall<'_>) -> Result<&Selection> {
        check_inputs(call.scores, call.lengths.map(<[i32]>::len), call.params)?;
        self.selection.reset(call.scores.rows(), call.params)?;
        self.backend.select(call, &mut self.selection)?;
        Ok(&self.selection)
    }

    /// The counters, after all the work queued so far.
    ///
    /// # Errors
    /// [`Error::Usage`] while the stream is being captured; [`Error::Device`].
    pub fn counters(&mut self) -> Result<Counters> {
        self.backend.counted().counters()
    }

    /// Waits for all the work queued so far, returns its counters, and starts them again from zero.
    ///
    /// # Errors
    /// As [`counters`](Self::counters).
    pub fn reset_counters(&mut self) -> Result<Counters> {
        self.backend.counted().take_counters()
    }
}

impl std::fmt::Debug for TopK {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TopK").finish_non_exhaustive()
    }
}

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
use crate::backend::host_topk::HostTopK;
pub use crate::backend::picks::{Order, Selection, Ties, TopKParams};
use crate::base::check_range;
use crate::base::limits::{MAX_TOP_K, MAX_VOCAB_SIZE};
use crate::base::{Error, Result};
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
    site: Site,
    selection: Selection,
}

enum Site {
    Host(HostTopK),
    #[cfg(feature = "cuda")]
    Cuda(Box<crate::backend::cuda::CudaTopK>),
}

impl TopK {
    /// On the SIMD backend, with no thread of its own.
    pub fn cpu() -> Self {
        Self::on(Site::Host(HostTopK::single_threaded()))
    }

    /// On `backend`. The host backends share the rows among `threads`, the caller's included.
    ///
    /// # Errors
    /// [`Error::Invalid`] or [`Error::Thread`] for the threads; [`Error::Device`] if CUDA is not to
    /// be had.
    pub fn new(backend: Backend, threads: usize) -> Result<Self> {
        match backend {
            #[cfg(feature = "cuda")]
            Backend::Cuda => Self::cuda(&crate::cuda::Stream::new(0)?),
            _ => Ok(Self::on(Site::Host(HostTopK::new(backend, threads)?))),
        }
    }

    fn on(site: Site) -> Self {
        Self { site, selection: Selection::default() }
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
        self.run(scores, lengths, Some(params))
    }

    /// Counts the NaN values of every row.
    ///
    /// # Errors
    /// As [`select`](Self::select).
    pub fn count_nans(&mut self, logits: Logits<'_>, lengths: Option<&[i32]>) -> Result<&[u32]> {
        self.run(logits, lengths, None).map(Selection::nan_counts)
    }

    fn run(
        &mut self,
        scores: Logits<'_>,
        lengths: Option<&[i32]>,
        params: Option<&TopKParams>,
    ) -> Result<&Selection> {
        check(scores, lengths.map(<[i32]>::len), params)?;
        self.selection.reset(scores.rows(), params)?;
        match &mut self.site {
            Site::Host(host) => host.run(scores.on_host()?, lengths, params, &mut self.selection),
            #[cfg(feature = "cuda")]
            Site::Cuda(cuda) => cuda.run(scores, lengths, params, &mut self.selection)?,
        }
        Ok(&self.selection)
    }

    /// The counters, after all the work queued so far.
    ///
    /// # Errors
    /// [`Error::Usage`] while the stream is being captured; [`Error::Device`].
    pub fn counters(&mut self) -> Result<Counters> {
        match &mut self.site {
            Site::Host(host) => Ok(host.counters()),
            #[cfg(feature = "cuda")]
            Site::Cuda(cuda) => cuda.workspace.counters(),
        }
    }

    /// Waits for all the work queued so far, returns its counters, and starts them again from zero.
    ///
    /// # Errors
    /// As [`counters`](Self::counters).
    pub fn reset_counters(&mut self) -> Result<Counters> {
        let counters = self.counters()?;
        match &mut self.site {
            Site::Host(host) => host.reset_counters(),
            #[cfg(feature = "cuda")]
            Site::Cuda(cuda) => cuda.workspace.zero_counters()?,
        }
        Ok(counters)
    }
}

fn check(scores: Logits<'_>, lengths: Option<usize>, params: Option<&TopKParams>) -> Result<()> {
    check_range("k", params.map_or(1, TopKParams::k), 1..=MAX_TOP_K)?;
    check_range("the width of a row", scores.width(), 0..=MAX_VOCAB_SIZE)?;
    check_len("lengths", lengths, scores.rows())
}

fn check_len(what: &'static str, len: Option<usize>, expected: usize) -> Result<()> {
    len.filter(|&len| len != expected).map_or(Ok(()), |len| Err(Error::shape(what, len, expected)))
}

impl std::fmt::Debug for TopK {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TopK").finish_non_exhaustive()
    }
}

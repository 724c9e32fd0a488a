//! Sampling from a vocabulary that is split over ranks, without gathering its rows.
//!
//! Each rank has a [`Sampler::sharded`](crate::Sampler::sharded), makes the same calls as the others, and passes
//! only its own part of each row. Every rank gets the outcomes of an unsharded sampler, bit for bit.
//!
//! ```
//! use logitguard::shards::{Threads, even_shard};
//! use logitguard::{Backend, BoxError, Logits, Sampler, SamplerConfig, SamplingParams};
//!
//! let row = [0.5, 1.0, 0.0, 9.0, 2.0];
//! let rank = move |(rank, threads)| -> Result<u32, BoxError> {
//!     let ids = even_shard(row.len(), rank, 2);
//!     let mut sampler = Sampler::sharded(Backend::Cpu, SamplerConfig::new(row.len()), ids.clone(), threads)?;
//!     let slot = sampler.admit(&SamplingParams::greedy(), &[0])?;
//!     let ticket = sampler.submit(Logits::new(&row[ids.clone()], ids.len())?, &[slot])?;
//!     Ok(sampler.wait(ticket)?.next().unwrap().tokens()?[0])
//! };
//! let ranks = Vec::from_iter(Threads::group(2).into_iter().enumerate().map(|it| std::thread::spawn(move || rank(it))));
//! assert!(ranks.into_iter().all(|rank| rank.join().unwrap().unwrap() == 3));
//! ```

mod adjust;
pub(crate) mod digest;
mod head;
pub(crate) mod host;
pub(crate) mod layout;
pub(crate) mod plan;
mod stages;
mod threads;

use std::ops::Range;

pub use crate::base::ranks::Ranks;
pub use plan::ExchangePlan;
pub use threads::Threads;

use crate::base::BoxError;

/// What carries the ranks' messages in host memory. On CUDA, a `cuda::DeviceCommunicator` spares the trip to the host.
pub trait Communicator: Send + 'static {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn ranks(&self) -> usize;

    /// Fills `all` with every rank's `own`, in the order of the ranks. Each gives the same number of bytes.
    ///
    /// # Errors
    /// If that fails. It should also fail, rather than wait for ever, when a rank does not come.
    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError>;
}

/// The ids of `rank` when a vocabulary is split as evenly as it can be. It is empty unless `rank < ranks`.
pub fn even_shard(vocab_size: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| (rank.min(ranks) as u128 * vocab_size as u128 / ranks.max(1) as u128) as usize;
    start(rank)..start(rank.saturating_add(1))
}

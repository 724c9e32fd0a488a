//! Which rank has which ids, as the ranks agree at the start.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::digest::Digest;
use crate::backend::witness::Probes;
use crate::base::limits::MAX_RANKS;
use crate::base::{BoxError, Error, Result, check_range};
use crate::rules::config::SamplerConfig;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub rank: usize,
    /// Each rank's first id, and then the size of the vocabulary.
    pub starts: Vec<u32>,
    /// Rank 0's random number, from which all take the seeds that requests leave out.
    pub seeds: u64,
}

pub(crate) fn exchange_failed(cause: BoxError) -> Error {
    Error::Ranks(format!("an exchange failed: {cause}"))
}

impl Layout {
    /// Every rank learns every other's ids and settings, so all of them accept or refuse alike.
    ///
    /// `backend` is all that this rank has set up. That comes first, so that no rank goes on without one that has
    /// failed, and none is still allocating when another begins a step.
    pub fn agree<B>(
        config: &SamplerConfig,
        (ids, on_device): (Range<usize>, bool),
        (rank, ranks): (usize, usize),
        backend: Result<B>,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<(Self, B)> {
        check_range("ranks", ranks, 1..=MAX_RANKS)?;
        check_range("rank", rank, 0..=ranks - 1)?;
        let settings =
            Digest::of_debug(&(config.clone().with_threads(1), on_device, option_env!("CARGO_PKG_VERSION")));
        let own = [
            ids.start as u64,
            ids.end as u64,
            settings.0,
            RandomState::new().hash_one(0),
            backend.is_err().into(),
            0,
        ];
        let mut all = vec![[0u64; 6]; ranks];
        all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
        if all[rank] != own {
            return Err(Error::Ranks(format!(
                "the communicator did not put rank {rank}'s message in its place"
            )));
        }
        if let Some(other) = all.iter().position(|it| it[2] != all[0][2]) {
            return Err(Error::Ranks(format!(
                "ranks 0 and {other} differ in their config, backend or version"
            )));
        }
        let backend = backend?;
        if let Some(other) = all.iter().position(|it| it[4] != 0) {
            return Err(Error::Ranks(format!("rank {other} could not start: see its error")));
        }
        if config.keep_faulted_rows() {
            return Err(Error::Usage(
                "a sharded sampler cannot keep faulted rows, since no rank has a whole one",
            ));
        }
        let (mut starts, vocab_size) = (vec![0], config.vocab_size() as u64);
        for (other, &[start, end, ..]) in all.iter().enumerate() {
            let (from, least) =
                (u64::from(starts[other]), if other + 1 == ranks { vocab_size } else { start });
            if start != from || !(least..=vocab_size).contains(&end) {
                let expected = format!(
                    "ids from {from} on: in the order of the ranks, the shards must cover 0..{vocab_size} with no gap or overlap"
                );
                return Err(Error::invalid(
                    "shard",
                    format_args!("{start}..{end} on rank {other}"),
                    expected,
                ));
            }
            starts.push(end as u32);
        }
        Ok((Self { rank, starts, seeds: all[0][3] }, backend))
    }

    pub fn ranks(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn vocab_size(&self) -> usize {
        self.starts[self.ranks()] as usize
    }

    pub fn ids(&self, rank: usize) -> Range<usize> {
        self.starts[rank] as usize..self.starts[rank + 1] as usize
    }

    pub fn own(&self) -> Range<usize> {
        self.ids(self.rank)
    }

    pub fn owner(&self, id: u32) -> usize {
        (self.starts.partition_point(|&start| start <= id) - 1).min(self.ranks() - 1)
    }

    /// Which of a row's probes lie in the shard of `rank`.
    pub fn probes(&self, rank: usize) -> Range<usize> {
        let Range { start, end } = self.ids(rank);
        Probes::before(start, self.vocab_size())..Probes::before(end, self.vocab_size())
    }

    /// The greatest `size` that any rank has.
    pub fn most(&self, size: fn(&Self, usize) -> Range<usize>) -> usize {
        (0..self.ranks()).map(|rank| size(self, rank).len()).max().unwrap_or(0)
    }
}

//! Device memory for requests, handed out and taken back without a call to the driver.
//!
//! The arena holds a few large allocations, its chunks, and knows the gaps in them. A block takes the
//! start of the smallest gap that fits, and on its return merges with the gaps beside it. It can be handed
//! out again at once, since the stream runs the new owner's upload after the old owner's steps.
//!
//! Only when no gap fits does the arena grow, and it never shrinks. There is at most one gap for each
//! block and one for each chunk, so its size is bounded by the most blocks at once and the largest one.

use std::collections::{BTreeMap, BTreeSet};

use super::Stream;
use super::memory::DeviceBuffer;
use super::ring::UploadRing;
use crate::base::Result;

/// That of the driver's own allocations.
const ALIGNMENT: usize = 256;
const LEAST_GROWTH: usize = 1 << 20;
const LARGEST_FIRST_CHUNK: usize = 64 << 20;

/// A chunk's index, and an offset in it.
type Place = (usize, usize);

/// Callers have bound the stream, except to [`give_back`](Self::give_back).
pub(crate) struct Arena {
    stream: Stream,
    /// The size of the blocks that it was planned for, and of all of them together.
    unit: usize,
    planned: usize,
    chunks: Vec<DeviceBuffer>,
    /// The size of the gap at each place.
    gaps: BTreeMap<Place, usize>,
    gaps_by_size: BTreeSet<(usize, Place)>,
    ring: UploadRing,
}

/// Memory from an [`Arena`]. Its contents start out undefined.
pub(crate) struct Block {
    place: Place,
    size: usize,
    address: u64,
}

impl Block {
    /// What a block of `size` bytes takes.
    pub fn footprint(size: usize) -> usize {
        size.max(1).next_multiple_of(ALIGNMENT)
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Arena {
    /// An arena that takes exactly `count * unit` bytes for `count` blocks whose footprint is `unit`. If that
    /// is much, it starts with a part.
    pub fn new(stream: &Stream, count: usize, unit: usize) -> Result<Self> {
        let mut arena = Self {
            stream: stream.clone(),
            unit,
            planned: count * unit,
            chunks: Vec::new(),
            gaps: BTreeMap::new(),
            gaps_by_size: BTreeSet::new(),
            ring: UploadRing::new(stream)?,
        };
        arena.add_chunk(count.min(LARGEST_FIRST_CHUNK / unit).max(1) * unit)?;
        Ok(arena)
    }

    /// A block of `size` bytes, with a copy queued of each of `parts` to its byte offset.
    pub fn take_filled(&mut self, size: usize, parts: &[(usize, &[u32])]) -> Result<Block> {
        let block = self.take(size)?;
        if let Err(error) = parts.iter().try_for_each(|&(offset, values)| self.write(&block, offset, values))
        {
            self.give_back(block);
            return Err(error);
        }
        Ok(block)
    }

    fn take(&mut self, size: usize) -> Result<Block> {
        let size = Block::footprint(size);
        let place = match self.gaps_by_size.range((size, (0, 0))..).next() {
            Some(&(_, place)) => place,
            None => self.grow(size)?,
        };
        let (chunk, offset) = place;
        let rest = self.remove_gap(place) - size;
        if rest > 0 {
            self.add_gap((chunk, offset + size), rest);
        }
        Ok(Block { place, size, address: self.chunks[chunk].address() + offset as u64 })
    }

    pub fn give_back(&mut self, block: Block) {
        let (chunk, mut start) = block.place;
        let end = start + block.size + self.remove_gap((chunk, start + block.size));
        if let Some((&before, &size)) = self.gaps.range((chunk, 0)..block.place).next_back()
            && before.1 + size == start
        {
            start -= self.remove_gap(before);
        }
        self.add_gap((chunk, start), end - start);
    }

    fn write(&mut self, block: &Block, offset: usize, values: &[u32]) -> Result<()> {
        assert!(offset + size_of_val(values) <= block.size, "a copy stays inside its block");
        let (chunk, start) = block.place;
        self.ring.upload(&self.chunks[chunk], start + offset, bytemuck::cast_slice(values))
    }

    /// Grows by half, so that growing soon stops. A device that is nearly full may still have `size` bytes.
    fn grow(&mut self, size: usize) -> Result<Place> {
        let held: usize = self.chunks.iter().map(DeviceBuffer::size).sum();
        let mut ample = (held / 2).max(LEAST_GROWTH).next_multiple_of(self.unit);
        if held < self.planned {
            ample = ample.min(self.planned - held);
        }
        if ample > size
            && let Ok(place) = self.add_chunk(ample)
        {
            return Ok(place);
        }
        self.add_chunk(size)
    }

    fn add_chunk(&mut self, size: usize) -> Result<Place> {
        let place = (self.chunks.len(), 0);
        self.chunks.push(DeviceBuffer::new(&self.stream, size)?);
        self.add_gap(place, size);
        Ok(place)
    }

    fn add_gap(&mut self, place: Place, size: usize) {
        self.gaps.insert(place, size);
        self.gaps_by_size.insert((size, place));
    }

    /// Returns its size, or 0 if no gap starts at `place`.
    fn remove_gap(&mut self, place: Place) -> usize {
        let size = self.gaps.remove(&place).unwrap_or(0);
        self.gaps_by_size.remove(&(size, place));
        size
    }
}

//! Uploads that do not wait for the stream, as a copy from pageable memory may.
//!
//! The bytes pass through a ring of pinned memory, which is cut into segments. An event follows the last
//! copy from each segment. If the ring comes round to a segment whose copies have not run, it doubles.
//! At its largest it waits instead.

use super::Stream;
use super::memory::{DeviceBuffer, Event, Pinned};
use crate::base::Result;

const SEGMENTS: usize = 8;
const FIRST_SIZE: usize = 1 << 20;
const LARGEST_SIZE: usize = 64 << 20;

/// Callers have bound the stream.
pub(super) struct UploadRing {
    pinned: Pinned,
    segments: Vec<Segment>,
    current: usize,
    /// The bytes of the current segment that are taken.
    filled: usize,
}

struct Segment {
    copied: Event,
    /// Whether that event stands for copies from this segment.
    used: bool,
}

impl UploadRing {
    pub fn new(stream: &Stream) -> Result<Self> {
        let segment = |_| Ok(Segment { copied: Event::new(stream)?, used: false });
        Ok(Self {
            pinned: Pinned::new(stream, FIRST_SIZE)?,
            segments: (0..SEGMENTS).map(segment).collect::<Result<_>>()?,
            current: 0,
            filled: 0,
        })
    }

    /// Queues a copy of `bytes` to `offset` in `to`.
    pub fn upload(&mut self, to: &DeviceBuffer, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.filled == self.segment_size() {
                self.advance()?;
            }
            let (part, rest) = bytes.split_at(bytes.len().min(self.segment_size() - self.filled));
            let start = self.current * self.segment_size() + self.filled;
            self.pinned.bytes_mut()[start..][..part.len()].copy_from_slice(part);
            // SAFETY: `advance` comes back to this segment only when its copies have run.
            unsafe { to.upload(offset, &self.pinned, start..start + part.len()) }?;
            self.filled += part.len();
            (offset, bytes) = (offset + part.len(), rest);
        }
        Ok(())
    }

    fn segment_size(&self) -> usize {
        self.pinned.bytes().len() / SEGMENTS
    }

    /// Moves to a segment that no copy will read.
    fn advance(&mut self) -> Result<()> {
        self.segments[self.current].copied.record()?;
        self.segments[self.current].used = true;
        let (next, size) = ((self.current + 1) % SEGMENTS, self.pinned.bytes().len());
        if self.segments[next].used && !self.segments[next].copied.is_reached()? {
            if size < LARGEST_SIZE && self.pinned.reserve(2 * size).is_ok() {
                self.segments.iter_mut().for_each(|segment| segment.used = false);
            } else {
                self.segments[next].copied.wait()?;
            }
        }
        (self.current, self.filled) = (next, 0);
        Ok(())
    }
}

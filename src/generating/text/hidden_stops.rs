//! Stop strings that hold the name of a special token, which the text leaves out.

use std::collections::VecDeque;
use std::ops::Range;

use super::StopStrings;
use crate::base::limits::MAX_STOP_BYTES;

/// Searches a stream that has those names in it. Only a match with a whole name counts, so that `|` stops at none.
#[derive(Clone, Debug, Default)]
pub(super) struct HiddenStops {
    stops: StopStrings,
    seen: usize,
    /// Where the names lie that a match could still reach.
    names: VecDeque<Range<usize>>,
}

/// A match, by how far before the end of the text it begins and ends.
pub(super) struct Found {
    pub index: usize,
    pub from_end: [usize; 2],
}

impl HiddenStops {
    pub fn new(stops: StopStrings) -> Self {
        Self { stops, ..Self::default() }
    }

    /// Takes the bytes of a token, which are in the text unless it `is_hidden`.
    pub fn push(&mut self, bytes: &[u8], is_hidden: bool) -> Option<Found> {
        let start = self.seen;
        self.seen += bytes.len();
        while self.names.front().is_some_and(|name| name.end + MAX_STOP_BYTES < start) {
            self.names.pop_front();
        }
        if is_hidden && !bytes.is_empty() {
            self.names.push_back(start..self.seen);
        }
        let matches = bytes.iter().filter_map(|&byte| self.stops.push(&[byte]));
        let with_name = matches.filter(|found| {
            let first = self.names.partition_point(|name| name.start < found.bytes().start);
            self.names.get(first).is_some_and(|name| name.end <= found.bytes().end)
        });
        // Unlike `next`, this takes in all the bytes.
        let found = with_name.reduce(|first, _| first)?;
        let from_end = [found.bytes().start, found.bytes().end].map(|at| self.shown_after(at));
        Some(Found { index: found.index(), from_end })
    }

    /// How many of the text's last bytes may be the start of a match.
    pub fn pending(&self) -> usize {
        self.shown_after(self.seen.saturating_sub(self.stops.pending()))
    }

    fn shown_after(&self, at: usize) -> usize {
        let names = self.names.iter().rev().take_while(|name| name.end > at);
        self.seen - at - names.map(|name| name.end - name.start.max(at)).sum::<usize>()
    }
}

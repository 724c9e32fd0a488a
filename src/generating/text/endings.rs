//! Which of many strings a text ends in, by one binary search.
//!
//! Both are written backwards, so that an ending is a prefix, and the strings are sorted. Take the last one
//! that does not sort after the text. Every string that is a prefix of the text is a prefix of that one too.
//! So each string links to the longest other that is its prefix, and the matches lie along those links.

use std::iter::successors;
use std::sync::Arc;

#[derive(Debug)]
struct Ending {
    backwards: Box<[u8]>,
    /// Its place in the list that was given.
    index: usize,
    /// Its link, as a place in the sorted list.
    shorter: Option<usize>,
    /// The length of the last string along the links.
    shortest: usize,
}

/// Clones share the strings.
#[derive(Clone, Debug, Default)]
pub(super) struct Endings {
    sorted: Arc<[Ending]>,
    backwards: Vec<u8>,
}

impl Endings {
    pub fn new(strings: &[Box<[u8]>]) -> Self {
        let backwards = strings.iter().map(|string| Box::from_iter(string.iter().rev().copied()));
        let mut listed = Vec::from_iter(backwards.zip(0..));
        listed.sort_unstable();
        let mut sorted = Vec::<Ending>::with_capacity(listed.len());
        for (backwards, index) in listed {
            let shorter = successors(sorted.len().checked_sub(1), |&at| sorted[at].shorter)
                .find(|&at| backwards.starts_with(&sorted[at].backwards));
            let shortest = shorter.map_or(backwards.len(), |at| sorted[at].shortest);
            sorted.push(Ending { backwards, index, shorter, shortest });
        }
        Self { sorted: sorted.into(), backwards: Vec::new() }
    }

    /// The index and length of the first string that `text`, with `last` behind it, ends in.
    pub fn first(&mut self, text: &[u8], last: u8) -> Option<(usize, usize)> {
        let Self { sorted, backwards } = self;
        if sorted.is_empty() {
            return None;
        }
        backwards.clear();
        backwards.push(last);
        backwards.extend(text.iter().rev());
        let nearest = &sorted[sorted.partition_point(|it| *it.backwards <= **backwards).checked_sub(1)?];
        if !backwards.starts_with(&nearest.backwards[..nearest.shortest]) {
            return None;
        }
        let agreeing = nearest.backwards.iter().zip(&*backwards).take_while(|(a, b)| a == b).count();
        let linked = successors(Some(nearest), |it| it.shorter.map(|at| &sorted[at]));
        linked.map(|it| (it.index, it.backwards.len())).filter(|&(_, len)| len <= agreeing).min()
    }
}

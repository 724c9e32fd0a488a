//! How much of the end of a stream may be the beginning of a pattern, with no table to build.
//!
//! The state is the longest such tail. An item lengthens it by one, and then items are dropped from its front
//! until a pattern begins with it. Each try is a binary search among the sorted patterns. An item is dropped
//! only once, so there are two tries for each on average.

use std::sync::Arc;

/// Clones share the patterns.
#[derive(Clone, Debug, Default)]
pub(crate) struct Beginnings<T> {
    sorted: Arc<[Box<[T]>]>,
    tail: Vec<T>,
}

impl<T: Copy + Ord> Beginnings<T> {
    pub fn new(patterns: impl IntoIterator<Item = Box<[T]>>) -> Self {
        let mut sorted = Vec::from_iter(patterns);
        sorted.sort_unstable();
        Self { sorted: sorted.into(), tail: Vec::new() }
    }

    pub fn push(&mut self, item: T) {
        if self.sorted.is_empty() {
            return;
        }
        self.tail.push(item);
        let stale = (0..self.tail.len()).take_while(|&start| !self.begins_one(&self.tail[start..])).count();
        self.tail.drain(..stale);
    }

    /// The last items, as many as a longer pattern begins with.
    pub fn tail(&self) -> &[T] {
        &self.tail
    }

    /// The patterns that begin with `items` sort right after it.
    fn begins_one(&self, items: &[T]) -> bool {
        let after = self.sorted.partition_point(|pattern| **pattern <= *items);
        self.sorted.get(after).is_some_and(|pattern| pattern.starts_with(items))
    }
}

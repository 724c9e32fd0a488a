//! Finds one pattern in a stream, in amortised constant time for each item (Knuth-Morris-Pratt). The state is
//! the longest prefix of the pattern that the stream ends in. A mismatch falls back to the next shorter one.

use std::sync::Arc;

#[derive(Clone, Debug)]
pub(crate) struct Pattern<T> {
    /// Each item, and the length of the longest proper prefix that also ends at it.
    items: Arc<[(T, usize)]>,
    matched: usize,
}

impl<T: Copy + Eq> Pattern<T> {
    /// `pattern` is not empty.
    pub fn new(pattern: &[T]) -> Self {
        let mut items = vec![(pattern[0], 0)];
        for &item in &pattern[1..] {
            let border = advance(&items, items[items.len() - 1].1, item);
            items.push((item, border));
        }
        Self { items: items.into(), matched: 0 }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// Takes the next item, and says whether the stream now ends in the pattern.
    pub fn push(&mut self, item: T) -> bool {
        self.matched = advance(&self.items, self.matched, item);
        let found = self.matched == self.len();
        if found {
            self.matched = self.items[self.len() - 1].1;
        }
        found
    }

    /// How many of the last items may be the start of a match.
    pub fn pending(&self) -> usize {
        self.matched
    }
}

fn advance<T: Eq>(items: &[(T, usize)], mut matched: usize, item: T) -> usize {
    while matched > 0 && items[matched].0 != item {
        matched = items[matched - 1].1;
    }
    matched + usize::from(items[matched].0 == item)
}

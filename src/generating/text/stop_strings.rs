//! Stop strings, matched on a stream of bytes.

use std::ops::Range;

use super::beginnings::Beginnings;
use super::endings::Endings;
use crate::base::limits::{MAX_STOP_BYTES, MAX_WORDS};
use crate::base::{Error, Result, check_count};

/// Finds the first stop string in a stream of bytes: the one that ends earliest, and of those the
/// first in the list. How the stream is cut into pieces makes no difference.
///
/// ```
/// let mut stops = logitguard::text::StopStrings::new(["Tom:"])?;
/// assert!(stops.push(b"Hi. To").is_none());
/// assert_eq!(stops.pending(), 2);
/// assert_eq!(stops.push(b"m: hello").unwrap().bytes(), 4..8);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    beginnings: Beginnings<u8>,
    endings: Endings,
    seen: usize,
}

/// Where a stop string was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StopMatch {
    index: usize,
    bytes: Range<usize>,
}

impl StopMatch {
    /// The place of the string in the list.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Where it lies in the whole stream.
    pub fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }
}

impl StopStrings {
    /// Looks for `stops`.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an empty string, or past [`MAX_STOP_BYTES`] or [`MAX_WORDS`].
    pub fn new(stops: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut patterns = Vec::new();
        for stop in stops {
            let stop = stop.as_ref().as_bytes();
            if !(1..=MAX_STOP_BYTES).contains(&stop.len()) {
                let expected = format_args!("from 1 to {MAX_STOP_BYTES} bytes in each");
                let found = format!("a string of {} bytes", stop.len());
                return Err(Error::invalid("stop", found, expected));
            }
            patterns.push(stop.into());
            check_count("stop", patterns.len(), MAX_WORDS)?;
        }
        Ok(Self { endings: Endings::new(&patterns), beginnings: Beginnings::new(patterns), seen: 0 })
    }

    /// Takes the next bytes, all of them, and returns the first match that ends among them.
    pub fn push(&mut self, bytes: &[u8]) -> Option<StopMatch> {
        let mut first = None;
        for &byte in bytes {
            self.seen += 1;
            if first.is_none() {
                // All of a match but its last byte is the beginning of a string.
                let found = self.endings.first(self.beginnings.tail(), byte);
                first = found.map(|(index, len)| StopMatch { index, bytes: self.seen - len..self.seen });
            }
            self.beginnings.push(byte);
        }
        first
    }

    /// How many of the last bytes may be the start of a stop string, and so must be held back.
    pub fn pending(&self) -> usize {
        self.beginnings.tail().len()
    }
}

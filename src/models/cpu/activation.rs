//! Activations, whose buffers are recycled from one operation to the next. Fresh memory would have to be
//! faulted in and cleared by one thread while the others wait.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Result;

/// The row width that a buffer last had, and the buffer.
type Spare = (usize, Vec<f32>);

/// The buffers that no activation holds.
#[derive(Clone, Default)]
pub(super) struct Spares(Arc<Mutex<Vec<Spare>>>);

/// A row of `width` values for each token.
pub(in crate::models) struct Activation {
    /// It may be longer than `len`.
    buffer: Vec<f32>,
    len: usize,
    pub(super) width: usize,
    home: Spares,
}

impl Spares {
    /// An activation of unspecified values, every one of which the caller must write.
    pub fn take(&self, tokens: usize, width: usize) -> Result<Activation> {
        let mut spares = self.0.lock();
        // By width, or every buffer would grow to the size of the logits.
        let index = spares.iter().rposition(|spare| spare.0 == width);
        let (mut buffer, len) = (index.map_or(Vec::new(), |index| spares.remove(index).1), tokens * width);
        if buffer.len() < len {
            buffer = super::reserve(len)?;
            buffer.resize(len, 0.0);
        }
        if cfg!(debug_assertions) {
            buffer[..len].fill(f32::NAN);
        }
        Ok(Activation { buffer, len, width, home: self.clone() })
    }
}

impl Activation {
    pub fn values(&self) -> &[f32] {
        &self.buffer[..self.len]
    }

    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.len]
    }

    pub(super) fn tokens(&self) -> usize {
        self.len / self.width
    }
}

impl Drop for Activation {
    fn drop(&mut self) {
        /// A larger buffer, such as the logits of a whole prompt, is too rare to keep.
        const MOST_VALUES: usize = 1 << 23;
        if self.buffer.len() <= MOST_VALUES {
            self.home.0.lock().push((self.width, std::mem::take(&mut self.buffer)));
        }
    }
}

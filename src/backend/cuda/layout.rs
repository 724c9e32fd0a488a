//! The sizes of what the host and the kernels exchange.

use crate::cuda::sys;

/// The 32-bit words in a `T`.
pub(super) const fn words<T>() -> usize {
    size_of::<T>() / 4
}

/// The words of one row's result, with `top` pairs of id and logprob behind it.
pub(super) const fn row_result_words(top: usize) -> usize {
    words::<sys::logitguard_row_result>() + 2 * top
}

/// The words of one request's result.
pub(super) const fn span_result_words(rows: usize, top: usize) -> usize {
    words::<sys::logitguard_span_result>() + rows * row_result_words(top)
}

/// The contents of a block of device memory, as they are put together.
#[derive(Default)]
pub(super) struct Image(pub Vec<u32>);

impl Image {
    pub fn list<T: bytemuck::Pod>(&mut self, items: &[T]) -> sys::logitguard_list {
        let at = self.0.len() as u32;
        self.0.extend_from_slice(bytemuck::cast_slice(items));
        sys::logitguard_list { at, count: items.len() as u32 }
    }
}

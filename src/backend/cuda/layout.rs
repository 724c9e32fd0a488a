//! The sizes of what the host and the kernels exchange.

use crate::cuda::sys;
use crate::rules::wanted::Wanted;

/// The 32-bit words in a `T`.
pub(super) const fn words<T>() -> usize {
    size_of::<T>() / 4
}

pub(super) const WITNESS_WORDS: usize = words::<sys::logitguard_witness>();

/// The words behind a row's result: pairs of id and logprob, then the details.
pub(super) fn output_words(wanted: &Wanted<'_>) -> usize {
    let details = words::<sys::logitguard_details>() + wanted.token_ids.len() + wanted.kept.unwrap_or(0);
    2 * wanted.top.unwrap_or(0) + if wanted.has_details() { details } else { 0 }
}

/// The words of one request's result.
pub(super) const fn span_result_words(rows: usize, output_words: usize) -> usize {
    words::<sys::logitguard_span_result>() + rows * (words::<sys::logitguard_row_result>() + output_words)
}

/// The contents of a block of device memory, as they are put together.
#[derive(Default)]
pub(super) struct Image(pub Vec<u32>);

impl Image {
    pub fn list<T: bytemuck::Pod>(&mut self, items: &[T]) -> sys::logitguard_list {
        self.0.resize(self.0.len().next_multiple_of(align_of::<T>() / 4), 0);
        let at = self.0.len() as u32;
        self.0.extend_from_slice(bytemuck::cast_slice(items));
        sys::logitguard_list { at, count: items.len() as u32 }
    }
}

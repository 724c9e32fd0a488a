//! The faulted rows that the kernels copy aside, and how the host fetches one.

use super::layout::words;
use crate::backend::incident::FaultedRow;
use crate::base::Result;
use crate::cuda::memory::DeviceBuffer;
use crate::cuda::sys;
use crate::rules::config::SamplerConfig;
use crate::rules::edits::TokenEdit;

/// The row's extras, then the index of its mask.
const HEAD_WORDS: usize = words::<sys::logitguard_row_extras>() + 1;

/// The byte at which an incident begins: the one with this index, of the step that has these `buffers`.
pub(super) fn offset(config: &SamplerConfig, buffers: usize, index: usize) -> usize {
    let size = HEAD_WORDS + 2 * config.vocab_size() + config.vocab_size().div_ceil(32);
    4 * size * (buffers * sys::LOGITGUARD_INCIDENTS as usize + index)
}

/// Waits for the stream, and reads the incident at byte `at`. `edits` are those of its step. It is `None` if
/// the device names edits that cannot be.
pub(super) fn fetch(
    (incidents, at): (&DeviceBuffer, usize),
    edits: &DeviceBuffer,
    has_processed: bool,
    config: &SamplerConfig,
) -> Result<Option<FaultedRow>> {
    let mut copy = vec![0u32; offset(config, 0, 1) / 4];
    incidents.read(at, &mut copy)?;
    let (head, rest) = copy.split_at(HEAD_WORDS);
    let (extras, mask_index) = (&head[..HEAD_WORDS - 1], head[HEAD_WORDS - 1]);
    let extras: sys::logitguard_row_extras = bytemuck::pod_read_unaligned(bytemuck::cast_slice(extras));
    let (rows, mask) = rest.split_at(2 * config.vocab_size());
    let (raw, processed) = bytemuck::cast_slice(rows).split_at(config.vocab_size());

    let (first, count) = (extras.edits.at as usize, extras.edits.count as usize);
    if (first + count) * size_of::<TokenEdit>() > edits.size() {
        return Ok(None);
    }
    let mut own_edits = vec![TokenEdit { token: 0, delta: 0.0 }; count];
    edits.read(first * size_of::<TokenEdit>(), &mut own_edits)?;
    Ok(Some(FaultedRow {
        raw: raw.to_vec(),
        processed: (has_processed && extras.flags & sys::LOGITGUARD_ROW_PLAIN == 0)
            .then(|| processed.to_vec()),
        grammar_mask: (mask_index != sys::LOGITGUARD_NONE).then(|| mask.to_vec()),
        edits: own_edits,
        redraws: extras.redraws,
    }))
}

//! What the kernels are told of each row of a step.

use super::buffers::ResultPlace;
use super::resident::Resident;
use crate::backend::step::{CheckedStep, Span};
use crate::cuda::sys;

/// Whether the kernels may read the raw or the `processed` version of `row`.
pub(super) fn is_read(step: &CheckedStep, row: usize, processed: bool) -> bool {
    let span = step.spans.get(step.spans.partition_point(|span| span.rows.end <= row));
    let in_span = span.is_some_and(|span| span.rows.contains(&row));
    if processed {
        return in_span && !step.is_plain(row);
    }
    in_span || step.scored.binary_search_by_key(&row, |&(row, _)| row).is_ok()
}

pub(super) fn write_rows(
    rows: &mut [sys::logitguard_step_row],
    step: &CheckedStep,
    places: &[ResultPlace],
    residents: &[Option<Resident>],
    scorer: &Resident,
) {
    rows.fill(sys::logitguard_step_row::default());
    for (span, place) in step.spans.iter().zip(places) {
        let Some(resident) = &residents[span.slot] else { continue };
        for row in span.rows.clone() {
            rows[row] = sys::logitguard_step_row {
                request: resident.block.address(),
                span: span.rows.len() as u32,
                earlier_rows: (row - span.rows.start) as u32,
                first_draft: span.first_draft as u32,
                mask: step.mask_index(row).map_or(sys::LOGITGUARD_NONE, |index| index as u32),
                result: place.words.start as u32,
                scored: sys::LOGITGUARD_NONE,
            };
        }
    }
    for (&(row, scored), place) in step.scored.iter().zip(&places[step.spans.len()..]) {
        let (request, mask, result) =
            (scorer.block.address(), sys::LOGITGUARD_NONE, place.words.start as u32);
        rows[row] = sys::logitguard_step_row { request, span: 1, mask, result, scored, ..Default::default() };
    }
}

/// The edits of DRY and n-grams for which each row of `span` needs room.
pub(super) fn repeats_room(span: &Span, residents: &[Option<Resident>]) -> usize {
    residents[span.slot].as_ref().map_or(0, |resident| resident.repeats_room(span.rows.len()))
}

/// Rows without a request get none.
pub(super) fn write_extras(
    extras: &mut [sys::logitguard_row_extras],
    step: &CheckedStep,
    residents: &[Option<Resident>],
) {
    extras.fill(sys::logitguard_row_extras::default());
    let rows = step.spans.iter().flat_map(|span| span.rows.clone().map(move |row| (span, row)));
    let mut repeats_at = 0;
    for (span, row) in rows.take(extras.len()) {
        let edits = step.edits.range(row);
        extras[row] = sys::logitguard_row_extras {
            edits: sys::logitguard_list { at: edits.start as u32, count: edits.len() as u32 },
            repeats: sys::logitguard_list { at: repeats_at, count: 0 },
            redraws: step.redraws(row),
            flags: if step.is_plain(row) { sys::LOGITGUARD_ROW_PLAIN } else { 0 },
        };
        repeats_at += repeats_room(span, residents) as u32;
    }
}

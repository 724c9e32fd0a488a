//! A rank's part of a row after masks, penalties and edits. It is small, so unlike a whole row it is copied.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;

use crate::backend::witness::sound;
use crate::logits::{Dtype, Row};
use crate::rules::edits::TokenEdit;
use crate::rules::masks::{GROUP, Masks};
use crate::rules::penalties::Penalties;

/// Fills `out` with the values of `ids`, after enough of -inf for it to begin where a group does.
pub(super) fn adjust(
    (part, ids): (Row<'_>, Range<usize>),
    masks: Masks<'_>,
    penalties: Option<&Penalties>,
    edits: &[TokenEdit],
    out: &mut Vec<f32>,
) {
    let first = ids.start / GROUP * GROUP;
    out.clear();
    out.resize(ids.end - first, f32::NEG_INFINITY);
    widen(part, &mut out[ids.start - first..]);
    out.iter_mut().for_each(|value| *value = sound(*value));
    for set in [masks.grammar, masks.allowed].into_iter().flatten() {
        for (values, &bits) in
            out.chunks_mut(GROUP).zip(&set[first / GROUP..]).filter(|(_, bits)| **bits != u64::MAX)
        {
            for (lane, value) in values.iter_mut().enumerate() {
                *value = if bits >> lane & 1 == 1 { *value } else { f32::NEG_INFINITY };
            }
        }
    }
    let mut change = |id: u32, change: &dyn Fn(f32) -> f32| {
        if let Some(value) = (id as usize).checked_sub(first).and_then(|place| out.get_mut(place)) {
            *value = change(*value);
        }
    };
    masks.banned.iter().for_each(|&id| change(id, &|_| f32::NEG_INFINITY));
    if let Some(penalties) = penalties {
        penalties.tokens().for_each(|token| change(token.id, &|value| penalties.apply(token, value)));
    }
    edits.iter().for_each(|edit| change(edit.token, &|value| edit.apply(value)));
}

fn widen(part: Row<'_>, out: &mut [f32]) {
    match (part.dtype, bytemuck::try_cast_slice(part.bytes)) {
        (Dtype::F32, _) => bytemuck::cast_slice_mut(out).copy_from_slice(part.bytes),
        (Dtype::F16, Ok(halves)) => <[half::f16]>::convert_to_f32_slice(halves, out),
        (Dtype::F16, Err(_)) => out.iter_mut().zip(part.values()).for_each(|(out, value)| *out = value),
        (Dtype::Bf16, _) => {
            for (out, &bytes) in out.iter_mut().zip(part.bytes.as_chunks().0) {
                *out = f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16);
            }
        }
    }
}

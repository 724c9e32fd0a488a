//! A hash by which ranks find that they have drifted apart. It guards against mistakes, not against an attacker.

use std::fmt::{Debug, Write};

use crate::backend::step::CheckedStep;
use crate::rules::state::RequestState;

#[derive(Clone, Copy, Default)]
pub(crate) struct Digest(pub u64);

impl Digest {
    pub fn add(&mut self, words: impl IntoIterator<Item = u64>) {
        // The last word marks where the list ends.
        for word in words.into_iter().chain([u64::MAX]) {
            let product = (self.0 ^ word).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            self.0 = product ^ product >> 29;
        }
    }

    /// It covers every field, those of later releases too, and spells each float exactly.
    pub fn of_debug(value: &impl Debug) -> Self {
        let mut digest = Self::default();
        let _ = write!(digest, "{value:?}");
        digest
    }

    pub fn of_request(state: &RequestState) -> Self {
        let mut digest = Self::of_debug(&(&state.params, state.child_index, state.prompt_len, state.end));
        digest.add(state.tokens.iter().map(|&token| token.into()));
        digest
    }

    /// Adds all that the host knows of a step but its requests.
    pub fn add_step(&mut self, step: &CheckedStep) {
        self.add([step.rows, step.scored_top, step.wants_witnesses.into()].map(|it| it as u64));
        self.add(step.spans.iter().flat_map(|span| [span.rows.start as u64, span.rows.end as u64]));
        self.add(step.scored.iter().flat_map(|&(row, token)| [row as u64, token.into()]));
        self.add(step.drafts.iter().map(|&draft| draft.into()));
        for row in step.spans.iter().flat_map(|span| span.rows.clone()) {
            let edits = &step.edits.edits[step.edits.range(row)];
            self.add([step.redraws(row).into(), step.is_plain(row).into()]);
            self.add(edits.iter().map(|edit| u64::from(edit.token) << 32 | u64::from(edit.delta.to_bits())));
            self.add(step.mask(row).unwrap_or_default().iter().copied());
        }
    }
}

impl Write for Digest {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.add(text.bytes().map(u64::from));
        Ok(())
    }
}

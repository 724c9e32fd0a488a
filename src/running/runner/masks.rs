//! How the runner asks for grammar masks.

use crate::base::TokenId;
use crate::sampling::sampler::Slot;

/// The grammar masks that one request needs in one step: one to follow its output, and one more to
/// follow each draft.
#[derive(Debug)]
pub struct MaskRequest<'a> {
    pub(super) slot: Slot,
    pub(super) output: &'a [TokenId],
    pub(super) drafts: &'a [TokenId],
    pub(super) words: &'a mut [u32],
}

impl<'a> MaskRequest<'a> {
    /// The request's slot.
    pub fn slot(&self) -> Slot {
        self.slot
    }

    /// All that the request has generated, in steps that have not been waited for too.
    pub fn output(&self) -> &'a [TokenId] {
        self.output
    }

    /// The drafts of this step.
    pub fn drafts(&self) -> &'a [TokenId] {
        self.drafts
    }

    /// The masks to fill, in the layout of [`GrammarMasks`](crate::GrammarMasks). They start out
    /// forbidding everything. Those after a draft that the grammar forbids are never used.
    pub fn masks(&mut self) -> impl ExactSizeIterator<Item = &mut [u32]> {
        let stride = self.words.len() / (1 + self.drafts.len());
        self.words.chunks_exact_mut(stride)
    }
}

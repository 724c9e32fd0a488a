//! Turns a batch's block tables into index tensors, once for all layers.
//!
//! New tokens are cut into pieces, and pieces of equal length attend together in one batched product.
//! The number of kernels in a decoding step then does not grow with each sequence.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};

use super::KvShape;
use crate::running::model::{Batch, KvLayout};

/// The most tokens in a piece. With [`GROUP_POSITIONS`], it bounds the memory for scores.
const PIECE_TOKENS: usize = 64;
/// The most positions that a group of several pieces gathers, padding included.
const GROUP_POSITIONS: usize = 1 << 14;

pub(in crate::models) struct Paging {
    /// The slot of each new token, repeated to `(KV heads, tokens, head_dim)`.
    pub(super) new_slots: Tensor,
    pub(super) groups: Vec<Group>,
    /// For each token of the batch, its place among the tokens of all groups.
    pub(super) places: Tensor,
}

/// Pieces of equal length, whose contexts are padded to the longest.
pub(super) struct Group {
    pub pieces: usize,
    /// The tokens' rows in the batch, piece by piece.
    pub tokens: Tensor,
    /// The slots of each piece's context. Padding repeats its last one, and so is never another's.
    pub slots: Tensor,
    /// Which positions each token sees, shaped `(tokens, 1, context)`.
    pub visible: Tensor,
}

/// Consecutive new tokens of one sequence.
struct Piece<'a> {
    first_row: usize,
    positions: Range<usize>,
    blocks: &'a [u32],
    block_size: usize,
}

impl Piece<'_> {
    fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.positions.len()
    }

    fn slot(&self, position: usize) -> u32 {
        (self.blocks[position / self.block_size] as usize * self.block_size + position % self.block_size)
            as u32
    }
}

impl Paging {
    pub(super) fn new(batch: &Batch, shape: KvShape, layout: KvLayout, device: &Device) -> Result<Self> {
        let (mut pieces, tokens) = (cut(batch, layout), batch.token_ids().len());
        let slots = pieces.iter().flat_map(|piece| piece.positions.clone().map(|own| piece.slot(own)));
        let new_slots = Tensor::from_iter(slots, device)?.reshape((1, tokens, 1))?;
        let new_slots = new_slots.broadcast_as((shape.heads, tokens, shape.head_dim))?.contiguous()?;

        pieces.sort_by_key(|piece| (piece.positions.len(), piece.positions.end));
        let mut places = vec![0u32; tokens];
        for (place, row) in (0..).zip(pieces.iter().flat_map(Piece::rows)) {
            places[row] = place;
        }
        let groups = group(&pieces).map(|pieces| Group::new(pieces, device)).collect::<Result<_>>()?;
        Ok(Self { new_slots, groups, places: Tensor::from_vec(places, tokens, device)? })
    }
}

impl Group {
    fn new(pieces: &[Piece<'_>], device: &Device) -> Result<Self> {
        let context = pieces.iter().map(|piece| piece.positions.end).max().unwrap_or(0);
        let rows = pieces.iter().flat_map(Piece::rows).map(|row| row as u32);
        let slots = pieces
            .iter()
            .flat_map(|piece| (0..context).map(|position| piece.slot(position.min(piece.positions.end - 1))));
        let own = pieces.iter().flat_map(|piece| piece.positions.clone());
        let visible = own.flat_map(|own| (0..context).map(move |position| u8::from(position <= own)));
        Ok(Self {
            pieces: pieces.len(),
            tokens: Tensor::from_iter(rows, device)?,
            slots: Tensor::from_iter(slots, device)?,
            visible: Tensor::from_iter(visible, device)?.reshape(((), 1, context))?,
        })
    }
}

/// The pieces, in the order of the batch.
fn cut(batch: &Batch, layout: KvLayout) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    for sequence in batch.sequences() {
        let new = sequence.positions();
        pieces.extend(sequence.token_range().zip(new.clone()).step_by(PIECE_TOKENS).map(
            |(first_row, start)| Piece {
                first_row,
                positions: start..new.end.min(start + PIECE_TOKENS),
                blocks: sequence.blocks(),
                block_size: layout.block_size(),
            },
        ));
    }
    pieces
}

/// Splits pieces that are sorted by length, then by context.
fn group<'a>(mut pieces: &'a [Piece<'a>]) -> impl Iterator<Item = &'a [Piece<'a>]> {
    std::iter::from_fn(move || {
        let (first, others) = pieces.split_first()?;
        let joining = others.iter().zip(2..).take_while(|&(piece, count)| {
            piece.positions.len() == first.positions.len() && count * piece.positions.end <= GROUP_POSITIONS
        });
        pieces.split_off(..1 + joining.count())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_context_does_not_pad_a_whole_batch() {
        let ends = [10, 10, 20, GROUP_POSITIONS / 2, GROUP_POSITIONS / 2, 3 * GROUP_POSITIONS];
        let pieces =
            ends.map(|end| Piece { first_row: 0, positions: end - 1..end, blocks: &[], block_size: 1 });
        assert_eq!(group(&pieces).map(<[_]>::len).collect::<Vec<_>>(), [3, 2, 1]);
    }
}

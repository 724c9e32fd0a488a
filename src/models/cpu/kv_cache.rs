//! Keys and values in f32, stored as panels so that attention runs on the matrix kernel.
//!
//! Offset `o` of block `b` is slot `b * block_size + o`, and [`PANEL`] slots make a page, whatever
//! the block size. A page holds all layers, so a cache that is little used touches little memory.

use memmap2::MmapMut;

use super::tile::PANEL;
use crate::base::{Error, Result};
use crate::models::ops::KvShape;
use crate::running::model::KvLayout;

type Line = [f32; PANEL];

impl KvShape {
    /// The lines of one head in one page: its keys, then its values, padded to whole panels.
    fn lines(self) -> usize {
        self.head_dim + self.head_dim.next_multiple_of(PANEL)
    }

    pub(super) fn bytes_per_token(self) -> usize {
        self.layers * self.heads * self.lines() * size_of::<f32>()
    }

    fn first_line(self, page: usize, layer: usize, head: usize) -> usize {
        ((page * self.layers + layer) * self.heads + head) * self.lines()
    }
}

pub(in crate::models) struct KvCache {
    /// An anonymous mapping can fail without an abort, and takes no memory until it is written.
    memory: MmapMut,
    shape: KvShape,
}

impl KvCache {
    pub fn new(shape: KvShape, layout: KvLayout) -> Result<Self> {
        let (tokens, each) = (layout.tokens(), shape.bytes_per_token());
        let memory = match tokens.next_multiple_of(PANEL).checked_mul(each) {
            Some(bytes) => MmapMut::map_anon(bytes),
            None => Err(std::io::ErrorKind::OutOfMemory.into()),
        };
        let memory = memory.map_err(|cause| {
            let expected = format_args!("a size that fits in memory ({cause})");
            Error::invalid("KV cache size", format_args!("{tokens} tokens of {each} bytes"), expected)
        })?;
        Ok(Self { memory, shape })
    }

    pub(super) fn shape(&self) -> KvShape {
        self.shape
    }

    /// Stores one token's key and value, all heads of them.
    pub(super) fn write(&mut self, layer: usize, slot: usize, key: &[f32], value: &[f32]) {
        let (shape, lane) = (self.shape, slot % PANEL);
        let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut self.memory);
        let heads = key.chunks_exact(shape.head_dim).zip(value.chunks_exact(shape.head_dim));
        for (head, (key, value)) in heads.enumerate() {
            let lines = &mut lines[shape.first_line(slot / PANEL, layer, head)..][..shape.lines()];
            let (keys, values) = lines.split_at_mut(shape.head_dim);
            keys.iter_mut().zip(key).for_each(|(line, &key)| line[lane] = key);
            for (panel, value) in values.chunks_exact_mut(PANEL).zip(value.chunks(PANEL)) {
                panel[lane][..value.len()].copy_from_slice(value);
            }
        }
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> HeadCache<'_> {
        let lines: &[Line] = bytemuck::cast_slice(&self.memory);
        HeadCache {
            lines: &lines[self.shape.first_line(0, layer, head)..],
            page_stride: self.shape.first_line(1, 0, 0),
            head_dim: self.shape.head_dim,
        }
    }
}

/// The pages of one head of one layer.
#[derive(Clone, Copy)]
pub(super) struct HeadCache<'a> {
    lines: &'a [Line],
    page_stride: usize,
    pub head_dim: usize,
}

impl<'a> HeadCache<'a> {
    /// A panel with a line for each dimension and a lane for each slot.
    #[inline(always)]
    pub fn keys(self, page: usize) -> &'a [Line] {
        &self.lines[page * self.page_stride..][..self.head_dim]
    }

    /// A panel with a line for each slot and a lane for each dimension from `first_dim` on.
    #[inline(always)]
    pub fn values(self, page: usize, first_dim: usize) -> &'a [Line] {
        &self.lines[page * self.page_stride + self.head_dim + first_dim..][..PANEL]
    }
}

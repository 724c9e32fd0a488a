//! Turns a batch's block tables into places in the cache, once for all layers.

use std::ops::Range;

use super::tile::PANEL;
use crate::running::model::{Batch, KvLayout};

/// Consecutive positions of a sequence that lie side by side in one [page](super::kv_cache).
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub position: usize,
    pub page: usize,
    pub lane: usize,
    pub len: usize,
}

/// One new token.
pub(super) struct Token {
    pub position: usize,
    pub slot: usize,
    /// The runs up to the token's own, which may go on past it.
    runs: Range<usize>,
}

pub(in crate::models) struct Paging {
    runs: Vec<Run>,
    tokens: Vec<Token>,
}

impl Paging {
    pub fn new(batch: &Batch, layout: KvLayout) -> Self {
        let block_size = layout.block_size();
        let (mut runs, mut tokens) = (Vec::new(), Vec::with_capacity(batch.token_ids().len()));
        for sequence in batch.sequences() {
            let (first_run, new) = (runs.len(), sequence.positions());
            let mut position = 0;
            while position < new.end {
                let offset = position % block_size;
                let slot = sequence.blocks()[position / block_size] as usize * block_size + offset;
                let len = (PANEL - slot % PANEL).min(block_size - offset).min(new.end - position);
                runs.push(Run { position, page: slot / PANEL, lane: slot % PANEL, len });
                tokens.extend((position.max(new.start)..position + len).map(|own| Token {
                    position: own,
                    slot: slot + own - position,
                    runs: first_run..runs.len(),
                }));
                position += len;
            }
        }
        Self { runs, tokens }
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(super) fn runs(&self, token: &Token) -> &[Run] {
        &self.runs[token.runs.clone()]
    }
}

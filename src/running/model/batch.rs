//! The ragged input of one forward pass.

use std::ops::Range;

use crate::base::{Error, Result, TokenId};

/// The input of one forward pass: a run of new tokens for each of several sequences.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    token_ids: Vec<TokenId>,
    blocks: Vec<u32>,
    entries: Vec<Entry>,
    warm_up: bool,
    /// For each token that only the device has: its row in the last step, and its index in `token_ids`.
    pub(super) placeholders: Vec<(usize, usize)>,
    /// The last step's tokens, if there are placeholders.
    #[cfg(feature = "cuda")]
    pub(super) loan: Option<crate::cuda::Loan>,
}

#[derive(Clone, Debug)]
struct Entry {
    tokens: Range<usize>,
    blocks: Range<usize>,
    start: usize,
    logit_rows: usize,
    sampled_rows: usize,
}

/// One sequence of a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    batch: &'a Batch,
    entry: &'a Entry,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.token_ids.clear();
        self.blocks.clear();
        self.entries.clear();
        self.placeholders.clear();
        #[cfg(feature = "cuda")]
        self.loan.take();
    }

    /// Adds a sequence whose first `start` positions are in the cache and which goes on with
    /// `token_ids`. Logits are wanted for its last `logit_rows` positions.
    ///
    /// # Errors
    /// [`Error::Shape`] if there is no token, or fewer tokens than `logit_rows`; [`Error::Invalid`] for
    /// a `start` past [`MAX_SEQ_LEN`](crate::limits::MAX_SEQ_LEN).
    pub fn push(
        &mut self,
        token_ids: &[TokenId],
        start: usize,
        blocks: &[u32],
        logit_rows: usize,
    ) -> Result<()> {
        self.push_rows(token_ids, start, blocks, logit_rows, logit_rows)
    }

    /// As [`push`](Self::push), where a request samples from only the last `sampled_rows`. The others are scored.
    pub(crate) fn push_rows(
        &mut self,
        token_ids: &[TokenId],
        start: usize,
        blocks: &[u32],
        logit_rows: usize,
        sampled_rows: usize,
    ) -> Result<()> {
        if token_ids.len() < logit_rows.max(1) {
            let expected = format!("at least {}", logit_rows.max(1));
            return Err(Error::shape("the tokens of a sequence", token_ids.len(), expected));
        }
        crate::base::check_range("start position", start, 0..=crate::base::limits::MAX_SEQ_LEN)?;
        self.entries.push(Entry {
            tokens: self.token_ids.len()..self.token_ids.len() + token_ids.len(),
            blocks: self.blocks.len()..self.blocks.len() + blocks.len(),
            start,
            logit_rows,
            sampled_rows,
        });
        self.token_ids.extend_from_slice(token_ids);
        self.blocks.extend_from_slice(blocks);
        Ok(())
    }

    /// Notes that the next token to be pushed stands for the one that the last step gives `row`.
    pub(crate) fn note_placeholder(&mut self, row: usize) {
        self.placeholders.push((row, self.token_ids.len()));
    }

    pub(crate) fn set_warm_up(&mut self, warm_up: bool) {
        self.warm_up = warm_up;
    }

    /// Whether the batch is part of a warm-up, and so serves no request.
    pub fn is_warm_up(&self) -> bool {
        self.warm_up
    }

    /// The new tokens of all sequences, end to end. Only for a model that
    /// [takes device tokens](super::Model::takes_device_tokens) can some be placeholders, with the id 0.
    pub fn token_ids(&self) -> &[TokenId] {
        &self.token_ids
    }

    /// The sequences, in order.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Sequence<'_>> {
        self.entries.iter().map(|entry| Sequence { batch: self, entry })
    }

    /// The rows of logits wanted in all. It is zero when every sequence is in mid-prefill.
    pub fn logit_rows(&self) -> usize {
        self.entries.iter().map(|entry| entry.logit_rows).sum()
    }
}

impl<'a> Sequence<'a> {
    /// The new tokens: its part of [`Batch::token_ids`].
    pub fn token_ids(&self) -> &'a [TokenId] {
        &self.batch.token_ids[self.token_range()]
    }

    /// Where the new tokens lie in [`Batch::token_ids`].
    pub fn token_range(&self) -> Range<usize> {
        self.entry.tokens.clone()
    }

    /// The positions of the new tokens. Earlier positions are in the cache.
    pub fn positions(&self) -> Range<usize> {
        self.entry.start..self.entry.start + self.entry.tokens.len()
    }

    /// The block table: position `p` lives in block `blocks()[p / block_size]`. Sequences may
    /// share blocks that lie wholly before their new tokens.
    pub fn blocks(&self) -> &'a [u32] {
        &self.batch.blocks[self.entry.blocks.clone()]
    }

    /// How many of the last positions need logits.
    pub fn logit_rows(&self) -> usize {
        self.entry.logit_rows
    }

    /// How many of the last of those a request samples from.
    pub(crate) fn sampled_rows(&self) -> usize {
        self.entry.sampled_rows
    }
}

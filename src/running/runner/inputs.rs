//! Checks a schedule, and turns it into the model's batch and the sampler's step.
//!
//! Each chunk becomes one sequence of the batch. Its rows of logits are first those that score prompt
//! tokens, then, if it reaches the end of the history, its span: one row, and one more for each draft.

use super::audit::AuditChunk;
use super::masks::MaskRequest;
use super::output::RequestOutput;
use super::processor::{Job, LogitsProcessor, Processed};
use super::schedule::{Chunk, Schedule};
use crate::base::{Error, Result, TokenId, check_ids, check_range};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::state::RequestState;
use crate::running::model::{Batch, KvLayout};
use crate::sampling::sampler::{GrammarMasks, Sampler, Slot, Step, UnreadToken};

/// Stands in the batch for a token that only the device has. Every vocabulary has this id.
const PLACEHOLDER: TokenId = 0;

/// The inputs of the step that is being submitted. The buffers serve step after step.
#[derive(Debug, Default)]
pub(super) struct StepInputs {
    pub batch: Batch,
    /// The owner of each row of logits.
    rows: Vec<Option<Slot>>,
    drafts: Vec<TokenId>,
    scored: Vec<(usize, TokenId)>,
    scored_top: usize,
    /// For each chunk, its first sampled row if it has one.
    first_rows: Vec<Option<usize>>,
    masked_rows: Vec<usize>,
    mask_words: Vec<u32>,
    mask_stride: usize,
    pub processed: Processed,
    tokens: Vec<TokenId>,
    slot_indices: Vec<usize>,
}

impl StepInputs {
    /// With `device_tokens`, a chunk may leave its token on the device, in place of waiting for it.
    pub fn build(
        &mut self,
        schedule: &Schedule,
        sampler: &mut Sampler,
        kv: KvLayout,
        device_tokens: bool,
    ) -> Result<Vec<RequestOutput>> {
        self.slot_indices.clear();
        self.slot_indices.extend(schedule.chunks().map(|chunk| chunk.slot.index()));
        self.slot_indices.sort_unstable();
        if let Some(pair) = self.slot_indices.windows(2).find(|pair| pair[0] == pair[1]) {
            let value = format_args!("slot {} twice", pair[0]);
            return Err(Error::invalid("schedule", value, "one chunk for each request"));
        }
        self.batch.clear();
        self.rows.clear();
        self.drafts.clear();
        self.scored.clear();
        self.scored_top = 0;
        self.first_rows.clear();
        // Every wait comes first, since it may bring the other chunks' tokens to the host too.
        for chunk in schedule.chunks() {
            if !device_tokens || unread_token(&chunk, sampler, kv).is_none() {
                sampler.state(chunk.slot)?;
            }
        }
        let mut requests = Vec::with_capacity(self.slot_indices.len());
        for chunk in schedule.chunks() {
            let scored_before = self.scored.len();
            let (earlier_end, first_row) = match unread_token(&chunk, sampler, kv).filter(|_| device_tokens) {
                Some(token) => {
                    self.batch.note_placeholder(token.row);
                    (None, self.push_rows(&chunk, &[PLACEHOLDER], true, self.rows.len())?)
                }
                None => match sampler.state_and_config(chunk.slot)? {
                    (state, config) if state.end().is_none() => (None, self.push(&chunk, state, config, kv)?),
                    (state, _) => (state.end(), None),
                },
            };
            self.first_rows.push(first_row);
            requests.push(RequestOutput {
                slot: chunk.slot,
                earlier_end,
                drafts: chunk.drafts.len(),
                scored: self.scored.len() - scored_before,
                outcome: None,
                prompt_scores: Vec::new(),
                processor_error: None,
            });
        }
        Ok(requests)
    }

    /// Adds the chunk of a running request, and returns its first sampled row.
    fn push(
        &mut self,
        chunk: &Chunk<'_>,
        state: &RequestState,
        config: &SamplerConfig,
        kv: KvLayout,
    ) -> Result<Option<usize>> {
        let (history, end) = (state.tokens(), chunk.positions.end);
        let Some(tokens @ [_, ..]) = history.get(chunk.positions.clone()) else {
            let expected = format!("a non-empty range within the {} tokens of the history", history.len());
            return Err(Error::invalid("positions", format_args!("{:?}", chunk.positions), expected));
        };
        let samples = end == history.len();
        check_chunk(chunk, samples, config, kv)?;

        // A model gives the logits of a sequence's last positions, so those from the first scored one on.
        let rows_before = self.rows.len();
        if let Some((from, top)) = chunk.prompt_logprobs {
            let first = from.saturating_sub(1).max(chunk.positions.start);
            let next_tokens = state.prompt().iter().skip(first + 1).take(end.saturating_sub(first));
            if next_tokens.len() > 0 {
                self.scored.extend((rows_before..).zip(next_tokens.copied()));
                self.scored_top = self.scored_top.max(top);
                self.rows.resize(rows_before + end - first - usize::from(samples), None);
            }
        }
        self.push_rows(chunk, tokens, samples, rows_before)
    }

    /// Adds a checked chunk's `tokens` and its sampled rows, and returns the first of those. Its scored
    /// rows have been added, from `rows_before` on.
    fn push_rows(
        &mut self,
        chunk: &Chunk<'_>,
        tokens: &[TokenId],
        samples: bool,
        rows_before: usize,
    ) -> Result<Option<usize>> {
        let first_row = samples.then_some(self.rows.len());
        let sampled = usize::from(samples) + chunk.drafts.len();
        self.rows.extend(std::iter::repeat_n(Some(chunk.slot), sampled));
        self.drafts.extend_from_slice(chunk.drafts);
        self.tokens.clear();
        self.tokens.extend(tokens.iter().chain(chunk.drafts));
        self.batch.push_rows(
            &self.tokens,
            chunk.positions.start,
            chunk.blocks,
            self.rows.len() - rows_before,
            sampled,
        )?;
        Ok(first_row)
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Adds a sequence without a request, whose last rows are scored against the tokens `scored`.
    pub fn push_scored(
        &mut self,
        tokens: &[TokenId],
        start: usize,
        blocks: &[u32],
        scored: &[TokenId],
    ) -> Result<()> {
        self.scored.extend((self.rows.len()..).zip(scored.iter().copied()));
        self.rows.resize(self.rows.len() + scored.len(), None);
        self.batch.push_rows(tokens, start, blocks, scored.len(), 0)
    }

    pub fn push_audit(
        &mut self,
        chunk: &AuditChunk,
        blocks: &[u32],
        config: &SamplerConfig,
        kv: KvLayout,
    ) -> Result<()> {
        let (AuditChunk { audit, positions }, all) = (chunk, chunk.audit.positions());
        if positions.is_empty() || positions.end > all.end {
            let expected = format_args!("a non-empty range within the audit's {all:?}");
            return Err(Error::invalid("positions", format_args!("{positions:?}"), expected));
        }
        check_range("the length of an audited sequence", audit.tokens().len(), 0..=config.max_seq_len())?;
        check_ids(
            "an audited sequence",
            &audit.tokens()[positions.start..=positions.end],
            config.vocab_size(),
        )?;
        check_blocks(blocks, positions.end, kv)?;
        let tokens = audit.tokens();
        self.push_scored(&tokens[positions.clone()], positions.start, blocks, &tokens[chunk.compared()])
    }

    pub fn fill_masks(
        &mut self,
        schedule: &Schedule,
        sampler: &mut Sampler,
        mut fill: impl FnMut(MaskRequest<'_>),
    ) -> Result<()> {
        self.masked_rows.clear();
        self.mask_words.clear();
        self.mask_stride = sampler.config().vocab_size().div_ceil(32);
        for (chunk, &first_row) in schedule.chunks().zip(&self.first_rows) {
            let (true, Some(first_row)) = (chunk.masked, first_row) else { continue };
            // If the request's token was left on the device, this waits for it, and may find an end.
            let state = sampler.state(chunk.slot)?;
            if state.end().is_some() {
                continue;
            }
            let start = self.mask_words.len();
            self.masked_rows.extend(first_row..=first_row + chunk.drafts.len());
            self.mask_words.resize(self.masked_rows.len() * self.mask_stride, 0);
            fill(MaskRequest {
                slot: chunk.slot,
                output: state.output(),
                drafts: chunk.drafts,
                words: &mut self.mask_words[start..],
            });
        }
        Ok(())
    }

    /// Runs the chunks' processors, after the masks have been filled.
    pub fn process(
        &mut self,
        schedule: &Schedule,
        processors: &[Option<LogitsProcessor>],
        logits: Logits<'_>,
        sampler: &mut Sampler,
        requests: &mut [RequestOutput],
    ) -> Result<()> {
        self.processed.clear();
        for (index, (chunk, processor)) in schedule.chunks().zip(processors).enumerate() {
            let (Some(processor), Some(first_row)) = (processor, self.first_rows[index]) else { continue };
            let job = Job { processor, slot: chunk.slot, first_row, drafts: chunk.drafts };
            if let Some((number, error)) = self.processed.run(job, logits, sampler)? {
                self.forbid_all(first_row + number);
                requests[index].processor_error = Some((number, error));
            }
        }
        Ok(())
    }

    /// Gives a row an empty mask. That faults it, but only if every draft before it comes true.
    fn forbid_all(&mut self, row: usize) {
        let index = self.masked_rows.iter().position(|&masked| masked == row).unwrap_or_else(|| {
            self.masked_rows.push(row);
            self.masked_rows.len() - 1
        });
        self.mask_words.resize(self.masked_rows.len() * self.mask_stride, 0);
        self.mask_words[index * self.mask_stride..][..self.mask_stride].fill(0);
    }

    pub fn step(&self) -> Step<'_> {
        let step = Step::sparse(&self.rows)
            .with_drafts(&self.drafts)
            .with_masks(GrammarMasks::new(&self.mask_words, self.mask_stride).for_rows(&self.masked_rows))
            .with_scored(&self.scored, self.scored_top)
            .with_witnesses(true)
            .with_edits(&self.processed.edits);
        if self.processed.rows.is_empty() { step } else { step.with_processed_rows(&self.processed.rows) }
    }
}

/// The token in device memory that is all of `chunk` but its drafts, if there is one. A chunk that would
/// be refused has none, since only the host can tell whether its request has ended and is left out.
fn unread_token(chunk: &Chunk<'_>, sampler: &mut Sampler, kv: KvLayout) -> Option<UnreadToken> {
    let (token, config) = (sampler.unread_token(chunk.slot)?, sampler.config());
    let fits = chunk.positions == (token.position..token.position + 1)
        && token.position < config.max_seq_len()
        && check_chunk(chunk, true, config, kv).is_ok();
    fits.then_some(token)
}

/// Checks all of a chunk but its positions, which lie within the context.
pub(super) fn check_chunk(
    chunk: &Chunk<'_>,
    samples: bool,
    config: &SamplerConfig,
    kv: KvLayout,
) -> Result<()> {
    let end = chunk.positions.end;
    let most_drafts = if samples { config.max_seq_len() - end } else { 0 };
    check_range("the number of drafts", chunk.drafts.len(), 0..=most_drafts)?;
    check_ids("drafts", chunk.drafts, config.vocab_size())?;
    check_blocks(chunk.blocks, end + chunk.drafts.len(), kv)?;
    check_range("prompt_logprobs", chunk.prompt_logprobs.map_or(0, |(_, top)| top), 0..=config.max_logprobs())
}

fn check_blocks(blocks: &[u32], positions: usize, kv: KvLayout) -> Result<()> {
    let needed = positions.div_ceil(kv.block_size());
    if blocks.len() < needed {
        return Err(Error::shape(
            "a block table",
            blocks.len(),
            format_args!("{needed} blocks for {positions} positions"),
        ));
    }
    blocks.iter().try_for_each(|&block| check_range("KV block", block as usize, 0..=kv.blocks() - 1))
}

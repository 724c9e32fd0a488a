//! The inputs of a step besides its logits: whose rows they are, drafts, grammar masks, edits and redraws.

use super::masks::GrammarMasks;
use super::slots::{Slot, Slots};
use crate::backend::step::{CheckedStep, DeviceWords, Span};
use crate::base::limits::MAX_EDITS;
use crate::base::{Error, Result, TokenId, check_count, check_ids, check_range};
use crate::rules::config::SamplerConfig;
use crate::rules::edits::Edit;

/// Says which request each row of logits belongs to. A slice of slots converts into one.
///
/// To verify drafts, give a request several rows in a row: the first follows its history, and each
/// later one follows one more draft. Each is sampled as usual, for as long as the sample equals the
/// draft, so the output is the same as without drafts.
///
/// ```
/// # use logitguard::{Logits, Sampler, SamplerConfig, SamplingParams, Step};
/// let mut sampler = Sampler::cpu(SamplerConfig::new(2))?;
/// let slot = sampler.admit(&SamplingParams::greedy(), &[0])?;
/// let rows = [0.0, 1.0, 0.0, 1.0, f32::NAN, f32::NAN];
/// let ticket = sampler.submit(Logits::new(&rows, 2)?, Step::new(&[slot; 3]).with_drafts(&[1, 0]))?;
/// // The first draft came true and the second did not, so the last row was never read.
/// assert_eq!(sampler.wait(ticket)?.next().unwrap().tokens(), Ok(&[1, 1][..]));
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    owners: Owners<'a>,
    pub(super) drafts: Words<'a>,
    masks: Option<GrammarMasks<'a>>,
    scored: &'a [(usize, TokenId)],
    scored_top: usize,
    pub(super) edits: Edits<'a>,
    redraws: &'a [u32],
    processed_rows: Option<&'a [usize]>,
    witnesses: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Edits<'a> {
    Host(&'a [Edit]),
    /// The rows, the tokens and the deltas, and the length of each.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA has device memory"))]
    Device([DeviceWords; 3], [usize; 3]),
}

/// Drafts or mask words.
#[derive(Clone, Copy, Debug)]
pub(super) enum Words<'a> {
    Host(&'a [u32]),
    /// With their number.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA has device memory"))]
    Device(DeviceWords, usize),
}

impl Words<'_> {
    pub fn len(&self) -> usize {
        match *self {
            Self::Host(words) => words.len(),
            Self::Device(_, len) => len,
        }
    }
}

/// The step that is being submitted, or the last one. Its buffers serve step after step.
#[derive(Default)]
pub(super) struct CurrentStep {
    /// It counts the sampler's steps from 1, refused ones included.
    pub number: u64,
    pub phase: Phase,
    pub checked: CheckedStep,
    /// The slot of each span.
    pub slots: Vec<Slot>,
}

/// How far a step has come. It is idle again once it has been collected or dropped.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Idle,
    Prepared,
    Launched,
}

impl CurrentStep {
    /// The step, if it is ready for its launch.
    pub fn prepared(&self) -> Result<&CheckedStep> {
        let step = (self.phase == Phase::Prepared).then_some(&self.checked);
        step.ok_or(Error::Usage("launch needs a prepared step"))
    }
}

#[derive(Clone, Copy, Debug)]
enum Owners<'a> {
    Dense(&'a [Slot]),
    Sparse(&'a [Option<Slot>]),
}

impl<'a> Step<'a> {
    /// Row `i` belongs to `slots[i]`.
    pub fn new(slots: &'a [Slot]) -> Self {
        Self {
            owners: Owners::Dense(slots),
            drafts: Words::Host(&[]),
            masks: None,
            scored: &[],
            scored_top: 0,
            edits: Edits::Host(&[]),
            redraws: &[],
            processed_rows: None,
            witnesses: false,
        }
    }

    /// Row `i` belongs to `slots[i]`, and is never read if that is `None`.
    pub fn sparse(slots: &'a [Option<Slot>]) -> Self {
        Self { owners: Owners::Sparse(slots), ..Self::new(&[]) }
    }

    /// Sets the drafts of all requests, end to end: one for each row after a request's first. An id
    /// past the vocabulary, such as a padding of -1, is a draft that never comes true.
    #[must_use]
    pub fn with_drafts(mut self, drafts: &'a [TokenId]) -> Self {
        self.drafts = Words::Host(drafts);
        self
    }

    /// Sets the grammar masks.
    #[must_use]
    pub fn with_masks(mut self, masks: GrammarMasks<'a>) -> Self {
        self.masks = Some(masks);
        self
    }

    /// Sets the edits, in any order. Those of a row that belongs to no request have no effect.
    ///
    /// ```
    /// # use logitguard::{Edit, Logits, Sampler, SamplerConfig, SamplingParams, Step};
    /// let mut sampler = Sampler::cpu(SamplerConfig::new(3))?;
    /// let slots = [sampler.admit(&SamplingParams::greedy(), &[0])?];
    /// let edits = [Edit::new(0, 1, f32::NEG_INFINITY), Edit::new(0, 0, 1.5)];
    /// let ticket = sampler.submit(Logits::new(&[0.0, 2.0, 1.0], 3)?, Step::new(&slots).with_edits(&edits))?;
    /// assert_eq!(sampler.wait(ticket)?.next().unwrap().tokens()?, [0]);
    /// # Ok::<(), logitguard::BoxError>(())
    /// ```
    #[must_use]
    pub fn with_edits(mut self, edits: &'a [Edit]) -> Self {
        self.edits = Edits::Host(edits);
        self
    }

    /// Sets for each row how many tokens have been drawn at its position and turned down. Default: none.
    ///
    /// To draw again, for instance under a mask, [`truncate`](super::Sampler::truncate) the last token away and
    /// submit its row with a count of 1. Each count has a random word of its own. The first word must not serve
    /// again: given that it chose a token which was turned down, it is no longer uniform.
    #[must_use]
    pub fn with_redraws(mut self, redraws: &'a [u32]) -> Self {
        self.redraws = redraws;
        self
    }

    /// Has [`submit_processed`](super::Sampler::submit_processed) read only these rows of its processed logits. The
    /// others are drawn from the raw row, at no extra cost. Default: all are processed.
    #[must_use]
    pub fn with_processed_rows(mut self, rows: &'a [usize]) -> Self {
        self.processed_rows = Some(rows);
        self
    }

    /// Asks for a [`Witness`](crate::Witness) of each row that gives a token or is scored. Default: no.
    #[must_use]
    pub fn with_witnesses(mut self, witnesses: bool) -> Self {
        self.witnesses = witnesses;
        self
    }

    /// Checks the edits, the redraws and the processed rows.
    fn check_changes(&self, vocab_size: usize, step: &mut CheckedStep) -> Result<()> {
        step.device_edits = None;
        match self.edits {
            Edits::Host(edits) => step.edits.set(edits, step.rows, vocab_size)?,
            Edits::Device(lists, [rows, tokens, deltas]) => {
                if let Some(other) = [tokens, deltas].into_iter().find(|&len| len != rows) {
                    let expected = format_args!("{rows}: one token and one delta for each row in the list");
                    return Err(Error::shape("edits", other, expected));
                }
                check_count("edits", rows, MAX_EDITS)?;
                step.edits.set(&[], step.rows, vocab_size)?;
                step.device_edits = Some(lists);
            }
        }
        if ![0, step.rows].contains(&self.redraws.len()) {
            return Err(Error::shape(
                "redraws",
                self.redraws.len(),
                format_args!("{}, one for each row", step.rows),
            ));
        }
        self.redraws.clone_into(&mut step.redraws);
        step.plain.clear();
        step.plain.resize(self.processed_rows.map_or(0, |_| step.rows), true);
        for &row in self.processed_rows.unwrap_or_default() {
            let expected = format_args!("rows below {}", step.rows);
            let refusal = || Error::invalid("processed rows", format_args!("row {row}"), expected);
            *step.plain.get_mut(row).ok_or_else(refusal)? = false;
        }
        Ok(())
    }

    /// Has rows that belong to no request scored against given tokens: `(row, token)`, in ascending
    /// order of rows. Each [`Score`](super::Score) also lists the `top` best tokens of its row. No mask
    /// applies to these rows, but the guard does.
    #[must_use]
    pub fn with_scored(mut self, scored: &'a [(usize, TokenId)], top: usize) -> Self {
        (self.scored, self.scored_top) = (scored, top);
        self
    }

    fn check_scored(&self, config: &SamplerConfig, step: &mut CheckedStep) -> Result<()> {
        check_range("logprobs", self.scored_top, 0..=config.max_logprobs())?;
        check_ids("scored tokens", self.scored.iter().map(|(_, token)| token), config.vocab_size())?;
        let mut least = 0;
        for &(row, _) in self.scored {
            if row < least || !matches!(self.owners, Owners::Sparse(owners) if owners.get(row) == Some(&None))
            {
                let expected = "rows of the step that belong to no request, in ascending order";
                return Err(Error::invalid("scored rows", format_args!("row {row}"), expected));
            }
            least = row + 1;
        }
        self.scored.clone_into(&mut step.scored);
        step.scored_top = self.scored_top;
        Ok(())
    }

    /// Checks the step, and makes it the `current` one. Consecutive rows of one slot become a span.
    pub(super) fn check(
        &self,
        slots: &mut Slots,
        config: &SamplerConfig,
        current: &mut CurrentStep,
    ) -> Result<()> {
        current.number += 1;
        let step = &mut current.checked;
        step.rows = match self.owners {
            Owners::Dense(slots) => slots.len(),
            Owners::Sparse(slots) => slots.len(),
        };
        step.wants_witnesses = self.witnesses;
        step.spans.clear();
        current.slots.clear();
        let mut drafts = 0;
        for row in 0..step.rows {
            let owner = match self.owners {
                Owners::Dense(slots) => Some(slots[row]),
                Owners::Sparse(slots) => slots[row],
            };
            let Some(slot) = owner else { continue };
            if slots.claim(slot, current.number)? {
                step.spans.push(Span { slot: slot.index(), rows: row..row + 1, first_draft: drafts });
                current.slots.push(slot);
            } else if let Some(span) =
                step.spans.last_mut().filter(|span| span.slot == slot.index() && span.rows.end == row)
            {
                span.rows.end += 1;
                drafts += 1;
            } else {
                let value = format_args!("slot {} again at row {row}", slot.index());
                return Err(Error::invalid("step", value, "the rows of one request to be consecutive"));
            }
        }
        if self.drafts.len() != drafts {
            let expected = format_args!("{drafts}, one for each row after a request's first");
            return Err(Error::shape("drafts", self.drafts.len(), expected));
        }
        step.drafts.clear();
        step.mask_of_row.clear();
        step.masks.clear();
        (step.device_drafts, step.device_masks) = (None, None);
        match self.drafts {
            Words::Host(drafts) => step.drafts.extend_from_slice(drafts),
            Words::Device(drafts, _) => step.device_drafts = Some(drafts),
        }
        self.check_scored(config, step)?;
        self.check_changes(config.vocab_size(), step)?;
        self.masks.map_or(Ok(()), |masks| masks.check(config.vocab_size(), step))
    }
}

impl<'a> From<&'a [Slot]> for Step<'a> {
    fn from(slots: &'a [Slot]) -> Self {
        Self::new(slots)
    }
}

impl<'a, const N: usize> From<&'a [Slot; N]> for Step<'a> {
    fn from(slots: &'a [Slot; N]) -> Self {
        Self::new(slots)
    }
}

impl<'a> From<&'a Vec<Slot>> for Step<'a> {
    fn from(slots: &'a Vec<Slot>) -> Self {
        Self::new(slots)
    }
}

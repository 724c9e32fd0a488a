//! The inputs of a step besides its logits: whose rows they are, drafts and grammar masks.

use super::slots::{Slot, Slots};
use crate::backend::step::{CheckedStep, DeviceWords, Span};
use crate::base::{Error, Result, TokenId, check_ids, check_range};
use crate::rules::config::SamplerConfig;
use crate::rules::masks::{GROUP, push_grammar_mask};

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
    fn len(&self) -> usize {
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

/// Bit masks of allowed tokens, as llguidance and XGrammar write them: 32-bit words, lowest bit
/// first, 1 for allowed. Bits past the vocabulary are ignored, and missing bits forbid.
///
/// ```
/// # use logitguard::{GrammarMasks, Logits, Sampler, SamplerConfig, SamplingParams, Step};
/// let mut sampler = Sampler::cpu(SamplerConfig::new(3))?;
/// let slots = [sampler.admit(&SamplingParams::greedy(), &[0])?];
/// let step = Step::new(&slots).with_masks(GrammarMasks::new(&[0b101], 1));
/// let ticket = sampler.submit(Logits::new(&[0.0, 2.0, 1.0], 3)?, step)?;
/// assert_eq!(sampler.wait(ticket)?.next().unwrap().tokens()?, [2]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct GrammarMasks<'a> {
    pub(super) words: Words<'a>,
    pub(super) stride: usize,
    pub(super) rows: Option<&'a [usize]>,
}

impl<'a> GrammarMasks<'a> {
    /// One mask of `stride` words for each row of the step.
    pub fn new(words: &'a [u32], stride: usize) -> Self {
        Self { words: Words::Host(words), stride, rows: None }
    }

    /// Gives mask `i` to row `rows[i]`, and no mask to the other rows.
    #[must_use]
    pub fn for_rows(mut self, rows: &'a [usize]) -> Self {
        self.rows = Some(rows);
        self
    }

    fn check(&self, vocab_size: usize, step: &mut CheckedStep) -> Result<()> {
        let count = self.rows.map_or(step.rows, <[usize]>::len);
        if self.stride == 0 || count.checked_mul(self.stride) != Some(self.words.len()) {
            let expected = format_args!(
                "the words of {count} masks with a positive stride; the stride is {}",
                self.stride
            );
            return Err(Error::shape("grammar masks", self.words.len(), expected));
        }
        step.mask_of_row.resize(step.rows, None);
        for index in 0..count {
            let row = self.rows.map_or(index, |rows| rows[index]);
            let Some(mask @ None) = step.mask_of_row.get_mut(row) else {
                let expected = format_args!("distinct rows below {}", step.rows);
                return Err(Error::invalid("the rows of grammar masks", format_args!("row {row}"), expected));
            };
            *mask = Some(index);
        }
        match self.words {
            Words::Host(words) => {
                step.mask_stride = 2 * vocab_size.div_ceil(GROUP);
                words
                    .chunks_exact(self.stride)
                    .for_each(|mask| push_grammar_mask(&mut step.masks, mask, vocab_size));
            }
            Words::Device(words, _) => {
                check_range("the stride of grammar masks", self.stride, 1..=i32::MAX as usize)?;
                (step.mask_stride, step.device_masks) = (self.stride, Some(words));
            }
        }
        Ok(())
    }
}

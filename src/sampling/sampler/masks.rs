//! A step's grammar masks, as the caller gives them.

use super::step::Words;
use crate::backend::step::CheckedStep;
use crate::base::{Error, Result, check_range};
use crate::rules::masks::{GROUP, push_grammar_mask};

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

    pub(super) fn check(&self, vocab_size: usize, step: &mut CheckedStep) -> Result<()> {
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

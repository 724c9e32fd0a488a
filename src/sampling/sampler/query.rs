//! One call that samples one row, for engines that keep the history themselves.

use std::borrow::Cow;
use std::cell::Cell;

use super::step::Phase;
use super::{GrammarMasks, Outcome, Sampler, Step};
use crate::base::limits::{MAX_LOGPROBS, MAX_VOCAB_SIZE};
use crate::base::{Error, Result, TokenId};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::edits::Edit;
use crate::rules::params::SamplingParams;
use crate::rules::request::Request;

/// All that one token depends on besides its row: the input of [`sample`] and [`Sampler::sample`].
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    params: &'a SamplingParams,
    history: &'a [TokenId],
    position: usize,
    child_index: u32,
    redraws: u32,
    mask: Option<&'a [u32]>,
    edits: &'a [Edit],
    processed: Option<Logits<'a>>,
    ignore_unknown_ids: bool,
}

impl<'a> Query<'a> {
    /// Asks for the token that follows `history`, when `position` tokens have been generated.
    ///
    /// The last `position` tokens of the history are the output, and the rest is the prompt. The history may
    /// also be only the end of the output, or empty: penalties and stop rules then see that much. The position
    /// picks the random word, so with a seed it must differ from one token to the next. Without a seed, every
    /// call draws afresh.
    pub fn new(params: &'a SamplingParams, history: &'a [TokenId], position: usize) -> Self {
        Self {
            params,
            history,
            position,
            child_index: 0,
            redraws: 0,
            mask: None,
            edits: &[],
            processed: None,
            ignore_unknown_ids: false,
        }
    }

    /// Sets which of a request's `n` sequences this is. Each index draws its own random words.
    #[must_use]
    pub fn with_child_index(self, child_index: u32) -> Self {
        Self { child_index, ..self }
    }

    /// Sets how many tokens have been drawn at this position and turned down: see [`Step::with_redraws`].
    #[must_use]
    pub fn with_redraws(self, redraws: u32) -> Self {
        Self { redraws, ..self }
    }

    /// Sets a grammar mask, in the layout of [`GrammarMasks`].
    #[must_use]
    pub fn with_mask(self, mask: &'a [u32]) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Sets edits. Their row is 0.
    #[must_use]
    pub fn with_edits(self, edits: &'a [Edit]) -> Self {
        Self { edits, ..self }
    }

    /// Draws from this row, which a processor has made of the raw one: see [`Sampler::submit_processed`].
    #[must_use]
    pub fn with_processed(self, processed: Logits<'a>) -> Self {
        Self { processed: Some(processed), ..self }
    }

    /// Skips ids in the history that lie past the vocabulary, which are otherwise refused. Some models mark an
    /// image with an id that has no logit.
    ///
    /// The outcome is that of a history without them, and of a position that does not count them. The whole
    /// history is searched, and copied if it holds one.
    #[must_use]
    pub fn with_ignore_unknown_ids(self, ignore_unknown_ids: bool) -> Self {
        Self { ignore_unknown_ids, ..self }
    }

    /// The history and the position, less any ids that are to be skipped.
    fn known_history(&self, vocab_size: usize) -> (Cow<'a, [TokenId]>, usize) {
        let unknown = |id: TokenId| id >= vocab_size as u32;
        // Unlike `any`, a fold runs on vectors.
        if !self.ignore_unknown_ids || !self.history.iter().fold(false, |found, &id| found | unknown(id)) {
            return (self.history.into(), self.position);
        }
        let in_output = self.history.iter().rev().take(self.position).filter(|&&id| unknown(id)).count();
        (self.history.iter().copied().filter(|&id| !unknown(id)).collect(), self.position - in_output)
    }
}

impl Sampler {
    /// Samples one row and waits for it. The outcome has the bits that a slot with the same history would give.
    ///
    /// It needs no free slot and leaves none behind. In all else it is a step: on a device it replaces
    /// `device_tokens`. The whole history is read only for penalties, thinking and `keep_faulted_rows`; DRY and
    /// n-grams read as far as they reach. Ids are checked only as far as they are read.
    /// A request that has no room left gets no token, and ends with [`Finish::Length`](crate::Finish).
    ///
    /// # Errors
    /// As [`admit`](Self::admit), [`submit`](Self::submit) and [`wait`](Self::wait); [`Error::Usage`] while
    /// another step is being submitted.
    #[expect(clippy::missing_panics_doc, reason = "a step has an outcome for each slot")]
    pub fn sample(&mut self, row: Logits<'_>, query: Query<'_>) -> Result<Outcome> {
        if self.step.phase != Phase::Idle {
            return Err(Error::Usage("a step has been prepared: collect that step first"));
        }
        // A capture would keep the slot from being freed.
        self.backend.check_uncaptured()?;
        let (history, position) = query.known_history(self.config.vocab_size());
        let seeded = self.with_shared_seed(query.params);
        let mut request = Request::for_one_token(
            seeded.as_ref().unwrap_or(query.params),
            &history,
            position,
            &self.config,
        )?;
        request.state.child_index = query.child_index;
        let (slots, redraws) = ([self.slots.insert(request)], [query.redraws]);
        if let Some(shards) = &mut self.shards {
            shards.digest_query(slots[0], &self.slots.get(slots[0])?.state, &history, position);
        }
        let step = Step::new(&slots).with_edits(query.edits).with_redraws(&redraws);
        let step = query.mask.map_or(step, |mask| step.with_masks(GrammarMasks::new(mask, mask.len())));
        let outcomes = self.submit_rows(row, query.processed, step).and_then(|ticket| self.wait(ticket));
        self.discard(slots[0])?;
        Ok(outcomes?.next().expect("a step has an outcome for each slot"))
    }
}

/// Samples one row on the CPU, with no [`Sampler`] to keep. Any number of threads may call it at once.
///
/// The vocabulary is the row's [width](Logits::with_width). There are no EOS ids, and no limits on `logprobs`
/// or the kept set; for other settings, or for a device, use [`Sampler::sample`]. Each thread keeps working
/// memory for the width that it saw last.
///
/// ```
/// use logitguard::{Logits, Query, SamplingParams};
///
/// let params = SamplingParams::greedy().with_repetition_penalty(2.0);
/// let (row, history) = ([1.0, 3.0, 2.0], [0, 1]);
/// let outcome = logitguard::sample(Logits::new(&row, 3)?, Query::new(&params, &history, 1))?;
/// assert_eq!(outcome.tokens()?, [2]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
///
/// # Errors
/// As [`Sampler::sample`].
pub fn sample(row: Logits<'_>, query: Query<'_>) -> Result<Outcome> {
    thread_local! {
        static LAST: Cell<Option<Box<Sampler>>> = const { Cell::new(None) };
    }
    let last = LAST.try_with(Cell::take).ok().flatten().filter(|it| it.config.vocab_size() == row.width());
    let config =
        || SamplerConfig::new(row.width()).with_max_logprobs(MAX_LOGPROBS).with_max_kept(MAX_VOCAB_SIZE);
    let mut sampler = last.map_or_else(|| Sampler::cpu(config()).map(Box::new), Ok)?;
    let outcome = sampler.sample(row, query);
    _ = LAST.try_with(|last| last.set(Some(sampler)));
    outcome
}

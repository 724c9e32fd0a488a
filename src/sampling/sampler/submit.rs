//! Submitting a step and waiting for it, on the host or on a device.

use super::Sampler;
use super::backend::NOT_LAUNCHED;
use super::outcome::{Outcomes, Ticket};
use super::score::Score;
use super::slots::{Slot, Unread};
use super::step::{Phase, Step};
use crate::backend::counters::Counters;
use crate::base::{Error, Result, TokenId};
use crate::logits::Logits;

/// A request's newest token, which only the device has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnreadToken {
    /// Its place in the history, unless the request has ended before it.
    pub position: usize,
    /// Its place in `device_tokens`.
    pub row: usize,
}

impl Sampler {
    /// Samples one step: [`prepare`](Self::prepare), [`launch`](Self::launch) and
    /// [`collect`](Self::collect) in one call. On the CPU the work is done when it returns; on a
    /// device it has only been queued.
    ///
    /// # Errors
    /// As those three. Unless the device has failed, no request has then changed, so the step can be
    /// mended and sent again.
    pub fn submit<'a>(&mut self, logits: Logits<'_>, step: impl Into<Step<'a>>) -> Result<Ticket> {
        self.submit_rows(logits, None, step.into())
    }

    /// As [`submit`](Self::submit), but draws from `processed`: rows that your own code has made of the model's
    /// `raw` ones, by a soft cap or by guidance for instance. The two may differ in type, stride and memory.
    ///
    /// The guard judges both, so no processor can hide a corrupt row; if both are corrupt, the raw row's count is
    /// the one reported. Raw logprobs, the entropy and scores describe the raw row. A raw row without a finite
    /// logit is `no_candidates`.
    ///
    /// ```
    /// # use logitguard::{Fault, Logits, Sampler, SamplerConfig, SamplingParams};
    /// let mut sampler = Sampler::cpu(SamplerConfig::new(2))?;
    /// let slot = sampler.admit(&SamplingParams::greedy(), &[0])?;
    /// let raw = [1.0, f32::INFINITY];
    /// let capped = raw.map(|logit| 30.0 * (logit / 30.0).tanh());
    /// let ticket = sampler.submit_processed(Logits::new(&raw, 2)?, Logits::new(&capped, 2)?, &[slot])?;
    /// assert_eq!(sampler.wait(ticket)?.next().unwrap().tokens(), Err(Fault::InfLogits));
    /// # Ok::<(), logitguard::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`submit`](Self::submit).
    pub fn submit_processed<'a>(
        &mut self,
        raw: Logits<'_>,
        processed: Logits<'_>,
        step: impl Into<Step<'a>>,
    ) -> Result<Ticket> {
        self.submit_rows(raw, Some(processed), step.into())
    }

    pub(crate) fn submit_rows(
        &mut self,
        raw: Logits<'_>,
        processed: Option<Logits<'_>>,
        step: Step<'_>,
    ) -> Result<Ticket> {
        self.prepare(step)?;
        self.launch_rows(raw, processed).inspect_err(|_| self.drop_prepared())?;
        self.collect()
    }

    /// Checks a step, and hands it to the backend. A step that was prepared and not launched is dropped.
    ///
    /// On a device this waits if three steps are unread, and may wait to upload a request again: one
    /// whose history has outgrown its room there, which then doubles, or one that was edited or refuted.
    /// It allocates only while the memory for requests, masks and logprobs grows to fit.
    ///
    /// # Errors
    /// [`Error::StaleSlot`]; [`Error::Shape`] or [`Error::Invalid`] if rows, drafts, masks and edits do
    /// not fit; [`Error::Usage`] if the last step was launched and not collected, during a capture, or
    /// for device memory on a host backend; [`Error::Device`].
    pub fn prepare<'a>(&mut self, step: impl Into<Step<'a>>) -> Result<()> {
        if self.step.phase == Phase::Launched {
            return Err(Error::Usage("a step was launched and not collected"));
        }
        self.backend.check_uncaptured()?;
        self.drop_prepared();
        step.into().check(&mut self.slots, &self.config, &mut self.step)?;
        if let Some(shards) = &mut self.shards {
            shards.plan(&mut self.step, &mut self.slots, &self.config)?;
        }
        self.backend.prepare(&self.step, &mut self.slots)?;
        self.step.phase = Phase::Prepared;
        Ok(())
    }

    /// Runs the prepared step on `logits`. On a device this only queues kernels, and is the part that
    /// a graph captures. Under capture it needs no prepared step, unless the sampler is sharded.
    ///
    /// # Errors
    /// [`Error::Shape`] unless there is one row for each of the step's, at least as wide as the
    /// vocabulary; [`Error::Usage`] if no step is prepared, or for memory that the backend cannot
    /// use; [`Error::Device`]; [`Error::Ranks`].
    pub fn launch(&mut self, logits: Logits<'_>) -> Result<()> {
        self.launch_rows(logits, None)
    }

    /// As [`launch`](Self::launch), with the rows of [`submit_processed`](Self::submit_processed). On a device it
    /// queues twice as many kernels.
    ///
    /// # Errors
    /// As [`launch`](Self::launch).
    pub fn launch_processed(&mut self, raw: Logits<'_>, processed: Logits<'_>) -> Result<()> {
        self.launch_rows(raw, Some(processed))
    }

    /// Widens the vocabulary's part of a row of checked `logits` into `out`. On a device it waits for the stream.
    pub(crate) fn fetch_row(&self, logits: Logits<'_>, row: usize, out: &mut [f32]) -> Result<()> {
        self.backend.fetch_row(logits, row, out)
    }

    fn launch_rows(&mut self, raw: Logits<'_>, processed: Option<Logits<'_>>) -> Result<()> {
        if self.backend.launch(&self.step, &mut self.slots, raw, processed)? {
            self.step.phase = Phase::Launched;
        }
        Ok(())
    }

    /// Ends the submission of a launched step, without waiting for it. On a device a graph may have
    /// launched it; if nothing did, its wait says so.
    ///
    /// # Errors
    /// [`Error::Usage`] if no step was launched; one that was only prepared is then dropped.
    /// [`Error::Device`].
    pub fn collect(&mut self) -> Result<Ticket> {
        self.backend.check_uncaptured()?;
        if self.step.phase == Phase::Idle {
            return Err(NOT_LAUNCHED);
        }
        let shared = self.backend.collect(&self.step, &mut self.slots);
        self.step.phase = Phase::Idle;
        Ok(Ticket { sampler: self.id, shared: shared? })
    }

    /// Ends the submission of a step that a panic has cut short, so that its slots can be freed.
    pub(crate) fn abandon_step(&mut self) {
        match self.step.phase {
            Phase::Launched => _ = self.collect(),
            Phase::Idle | Phase::Prepared => self.drop_prepared(),
        }
    }

    fn drop_prepared(&mut self) {
        if self.step.phase == Phase::Prepared {
            self.step.phase = Phase::Idle;
            self.backend.withdraw();
        }
    }

    /// Waits for a step, and returns one outcome for each of its requests.
    ///
    /// # Errors
    /// [`Error::Usage`] for another sampler's ticket, during a capture, or if the step was left to a
    /// graph and none ran it. [`Error::Device`], which also fails the step's requests. [`Error::Ranks`] if
    /// the ranks disagreed on a device, which changes no request.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Outcomes> {
        if ticket.sampler != self.id {
            return Err(Error::Usage("the ticket belongs to another sampler"));
        }
        while ticket.shared.get().is_none() && self.backend.read_oldest(&mut self.slots)? {}
        Outcomes::new(ticket.shared)
    }

    /// Scores `tokens[i]` against row `i`, with the `top` best tokens of each row, and waits for the
    /// result. For prompt logprobs, pass the rows of a prompt's positions and the tokens that follow them.
    ///
    /// ```
    /// # use logitguard::{Logits, Sampler, SamplerConfig};
    /// let scores = Sampler::cpu(SamplerConfig::new(3))?.score(Logits::new(&[0.0, 2.0, 1.0], 3)?, &[2], 0)?;
    /// assert_eq!(scores[0].logprobs().unwrap().rank(), 2);
    /// # Ok::<(), logitguard::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`submit`](Self::submit) and [`wait`](Self::wait).
    pub fn score(&mut self, logits: Logits<'_>, tokens: &[TokenId], top: usize) -> Result<Vec<Score>> {
        let (owners, scored) =
            (vec![None; tokens.len()], tokens.iter().copied().enumerate().collect::<Vec<_>>());
        let ticket = self.submit(logits, Step::sparse(&owners).with_scored(&scored, top))?;
        Ok(self.wait(ticket)?.scores().collect())
    }

    /// The newest token of a request that runs as far as the host knows, if the last step leaves it in
    /// `device_tokens` and its position is certain. It never waits.
    pub(crate) fn unread_token(&mut self, slot: Slot) -> Option<UnreadToken> {
        let Unread { rows, predictable, newest: (step, row) } = self.slots.place(slot).ok()?.unread;
        let state = &self.slots.get(slot).ok()?.state;
        (rows > 0 && predictable && step == self.step.number && state.end.is_none())
            .then(|| UnreadToken { position: state.tokens.len() + rows - 1, row })
    }

    /// Whether the request failed in a step that gave an error, and no outcome has told of that. After
    /// this call none will count it as new.
    pub(crate) fn take_lost(&mut self, slot: Slot) -> bool {
        self.slots.take_lost(slot)
    }

    /// The top-k counters, after every step submitted so far.
    ///
    /// # Errors
    /// [`Error::Usage`] while the stream is being captured; [`Error::Device`].
    pub fn counters(&mut self) -> Result<Counters> {
        self.backend.counted().counters()
    }

    /// Waits for every step submitted so far, returns the counters, and starts them again from zero.
    ///
    /// # Errors
    /// As [`counters`](Self::counters).
    pub fn reset_counters(&mut self) -> Result<Counters> {
        self.backend.counted().take_counters()
    }
}

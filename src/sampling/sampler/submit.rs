//! Submitting a step and waiting for it, on the host or on a device.

use std::sync::Arc;

use super::outcome::Record;
use super::{Outcomes, Sampler, Slot, Step, Ticket};
use crate::backend::counters::Counters;
use crate::backend::host::Host;
use crate::base::{Error, Result};
use crate::logits::Logits;

pub(super) const UNPREPARED: Error = Error::Usage("launch needs a prepared step");

/// Where steps run.
pub(super) enum Site {
    Host(Host),
    #[cfg(feature = "cuda")]
    Device(Box<super::device::Device>),
}

/// How far the step that is being submitted has come.
pub(super) enum Phase {
    Idle,
    Prepared,
    /// On the host, the step has then happened, and has its record.
    Launched(Option<Arc<Record>>),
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
        self.prepare(step)?;
        self.launch(logits).inspect_err(|_| self.drop_prepared())?;
        self.collect()
    }

    /// Checks and stages a step. A step that was prepared and not launched is dropped.
    ///
    /// On a device this waits if three steps are unread, and may wait to upload a request again: one
    /// whose history has outgrown its room there, which then doubles, or one that was edited or refuted.
    /// It allocates only while the memory for requests, masks and logprobs grows to fit.
    ///
    /// # Errors
    /// [`Error::StaleSlot`]; [`Error::Shape`] or [`Error::Invalid`] if rows, drafts and masks do not
    /// fit; [`Error::Usage`] if the last step was launched and not collected, during a capture, or
    /// for device memory on a host backend; [`Error::Device`].
    pub fn prepare<'a>(&mut self, step: impl Into<Step<'a>>) -> Result<()> {
        if matches!(self.phase, Phase::Launched(_)) {
            return Err(Error::Usage("a step was launched and not collected"));
        }
        self.check_uncaptured()?;
        self.drop_prepared();
        self.prepared_steps += 1;
        step.into().plan(&mut self.slots, &self.config, &mut self.plan, &mut self.planned)?;
        #[cfg(feature = "cuda")]
        if let Site::Device(device) = &mut self.site {
            device.prepare(&mut self.slots, &self.config, &self.plan, &self.planned)?;
        } else if self.plan.device.drafts.or(self.plan.device.masks).is_some() {
            return Err(Error::Usage("drafts and masks in device memory need the CUDA backend"));
        }
        self.enter(Phase::Prepared);
        Ok(())
    }

    /// Runs the prepared step on `logits`. On a device this only queues kernels, and is the part that
    /// a graph captures. Under capture it needs no prepared step.
    ///
    /// # Errors
    /// [`Error::Shape`] unless there is one row for each of the step's, at least as wide as the
    /// vocabulary; [`Error::Usage`] if no step is prepared, or for memory that the backend cannot
    /// use; [`Error::Device`].
    pub fn launch(&mut self, logits: Logits<'_>) -> Result<()> {
        let plan = matches!(self.phase, Phase::Prepared).then_some(&self.plan);
        match &mut self.site {
            Site::Host(host) => {
                let plan = plan.ok_or(UNPREPARED)?;
                logits.check(plan.rows, self.config.vocab_size())?;
                let logits = logits.on_host()?;
                let (record, mut results) = self.records.blank(&self.planned, plan.scored.len());
                self.slots.lend(&self.planned, &mut self.lent, |requests| {
                    host.run(&self.config, plan, logits, requests, &mut results.spans);
                });
                record.get_or_init(|| results);
                self.enter(Phase::Launched(Some(record)));
            }
            #[cfg(feature = "cuda")]
            Site::Device(device) => {
                if device.launch(&self.config, plan, logits)? {
                    self.enter(Phase::Launched(None));
                }
            }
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
        self.check_uncaptured()?;
        let record = match (self.enter(Phase::Idle), &mut self.site) {
            (Phase::Launched(Some(record)), _) => record,
            #[cfg(feature = "cuda")]
            (phase @ (Phase::Prepared | Phase::Launched(None)), Site::Device(device)) => {
                let launched = matches!(phase, Phase::Launched(_));
                let record =
                    device.collect(&mut self.records, &self.planned, self.plan.scored.len(), launched)?;
                self.note_unread(launched);
                record
            }
            _ => return Err(Error::Usage("collect needs a launched step")),
        };
        Ok(Ticket { sampler: self.id, record })
    }

    fn check_uncaptured(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Site::Device(device) = &self.site {
            drop(device.bind()?);
        }
        Ok(())
    }

    fn drop_prepared(&mut self) {
        if matches!(self.phase, Phase::Prepared) {
            self.enter(Phase::Idle);
            #[cfg(feature = "cuda")]
            if let Site::Device(device) = &mut self.site {
                device.forget_step();
            }
        }
    }

    /// Moves to `phase`, and returns the one before.
    fn enter(&mut self, phase: Phase) -> Phase {
        #[cfg(feature = "cuda")]
        if let Site::Device(device) = &mut self.site {
            device.submitting = !matches!(phase, Phase::Idle);
        }
        std::mem::replace(&mut self.phase, phase)
    }

    /// Waits for a step, and returns one outcome for each of its requests.
    ///
    /// # Errors
    /// [`Error::Usage`] for another sampler's ticket, during a capture, or if the step was left to a
    /// graph and none ran it. [`Error::Device`], which also fails the step's requests.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Outcomes> {
        if ticket.sampler != self.id {
            return Err(Error::Usage("the ticket belongs to another sampler"));
        }
        #[cfg(feature = "cuda")]
        if let Site::Device(device) = &mut self.site {
            device.read_through(&mut self.slots, &self.config, &ticket.record)?;
        }
        Outcomes::new(ticket.record)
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
        match &mut self.site {
            Site::Host(host) => Ok(host.counters()),
            #[cfg(feature = "cuda")]
            Site::Device(device) => device.cuda.workspace.counters(),
        }
    }

    /// Waits for every step submitted so far, returns the counters, and starts them again from zero.
    ///
    /// # Errors
    /// As [`counters`](Self::counters).
    pub fn reset_counters(&mut self) -> Result<Counters> {
        let counters = self.counters()?;
        match &mut self.site {
            Site::Host(host) => host.reset_counters(),
            #[cfg(feature = "cuda")]
            Site::Device(device) => device.cuda.workspace.zero_counters()?,
        }
        Ok(counters)
    }
}

//! What the engine offers to whoever operates it.

use std::time::Duration;

use super::{Engine, Event, RequestError};
use crate::backend::counters::Counters;
use crate::backend::incident::Incident;
use crate::base::Result;
use crate::running::health::{Health, HealthMonitor};
use crate::running::model::Model;

impl<M: Model> Engine<M> {
    /// The verdict so far. An unhealthy engine has failed its open requests, and refuses new ones.
    pub fn health(&self) -> &Health {
        self.runner.health()
    }

    /// The time until a [`step`](Self::step) would run the canary, even with no request open. There is
    /// none if the engine is unhealthy or has no canary.
    pub fn next_canary_in(&self) -> Option<Duration> {
        self.runner.health_monitor().and_then(HealthMonitor::next_canary_in)
    }

    /// Runs both canaries now, and any that must confirm them. Open requests take part in those steps, whose
    /// events are returned.
    pub fn check_health(&mut self) -> Vec<Event> {
        self.runner.demand_canary();
        let mut events = Vec::new();
        // A canary and two confirmations, each of which may be read a step late.
        for _ in 0..6 {
            events.extend(self.step());
            if self.in_flight.is_none()
                && !self.runner.health_monitor().is_some_and(HealthMonitor::is_canary_urgent)
            {
                break;
            }
        }
        // Enough for three long runs at one token a step. With a period of 0, a new one may always be due.
        for _ in 0..2048 {
            if self.runner.canary_blocks() == 0 {
                break;
            }
            events.extend(self.step());
        }
        events
    }

    /// As [`Runner::reset_health`](crate::runner::Runner::reset_health): the only way back from unhealthy.
    ///
    /// # Errors
    /// [`Error::WarmUp`](crate::Error::WarmUp), which leaves the verdict as it was;
    /// [`Error::SlotsFull`](crate::Error::SlotsFull) while requests hold every slot.
    pub fn reset_health(&mut self) -> Result<()> {
        self.runner.reset_health()
    }

    /// As [`Runner::on_incident`](crate::runner::Runner::on_incident).
    ///
    /// # Errors
    /// As that.
    pub fn on_incident(&mut self, handle: impl FnMut(&Incident) + Send + 'static) -> Result<()> {
        self.runner.on_incident(handle)
    }

    /// As [`Sampler::counters`](crate::Sampler::counters).
    ///
    /// # Errors
    /// As that.
    pub fn counters(&mut self) -> Result<Counters> {
        self.runner.sampler_mut().counters()
    }

    /// The device may have been wrong since the last canary that passed, so no open request is safe.
    pub(super) fn fail_all_if_unhealthy(&mut self) {
        let Health::Unhealthy(reason) = self.health() else { return };
        let error = RequestError::Unhealthy(reason.clone());
        while let Some((&id, _)) = self.requests.first_key_value() {
            self.fail(id, error.clone());
        }
        self.scheduler.audits.forget(None, &mut self.scheduler.blocks);
    }
}

//! Turns faults and canary results into a verdict, and says when the next canary is due.
//!
//! A fault can only bring a canary forward and make the verdict suspect. It takes two failures among three
//! conclusive canaries in a row to make it unhealthy, so neither a client nor one glitch can stop the engine.

use std::time::{Duration, Instant};

use super::{CanaryResult, Health, HealthConfig};
use crate::rules::end::{Blame, End, Fault};
use crate::sampling::sampler::{Outcome, Score};

const SCORING: usize = 0;
const DECODING: usize = 1;

/// The state of health. Report what happens, and run a canary whenever
/// [`start_canary`](Self::start_canary) says so.
#[derive(Clone, Debug)]
pub struct HealthMonitor {
    config: HealthConfig,
    health: Health,
    /// For the scoring canary and the decoding one: whether each of the last two conclusive runs failed, the newer
    /// first. They count apart, since a fault may show in only one.
    failures: [[bool; 2]; 2],
    demand: Demand,
    last_canary: Instant,
    /// The last canary that a fault brought forward.
    last_provoked: Option<Instant>,
}

/// Why a canary is wanted before its period is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    None,
    Fault,
    Now,
}

impl HealthMonitor {
    /// Starts out healthy, as after a warm-up that passed.
    pub fn new(config: HealthConfig) -> Self {
        let monitor = Self {
            config,
            health: Health::Healthy,
            failures: [[false; 2]; 2],
            demand: Demand::None,
            last_canary: Instant::now(),
            last_provoked: None,
        };
        monitor.publish();
        monitor
    }

    /// The verdict so far.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Notes an outcome. Any new fault or corrupt row brings the next canary forward; those that a
    /// client's parameters cannot cause also raise suspicion. So does a device's result that was lost or
    /// refuted. An end that the outcome only repeats does nothing.
    pub fn report_outcome(&mut self, outcome: &Outcome) {
        match outcome.new_end() {
            _ if outcome.is_device_fault() => self.report_trouble(Fault::Device),
            Some(End::Fault(fault)) if fault.blame() != Blame::Machine && !outcome.is_corrupted() => {
                self.demand = self.demand.max(Demand::Fault);
            }
            Some(End::Fault(fault)) => self.report_trouble(fault),
            Some(End::Finish(_)) | None => {
                outcome.corruption().into_iter().for_each(|it| self.report_trouble(it))
            }
        }
    }

    /// Notes a scored row other than the canary's. It raises suspicion if it is corrupt, or if the
    /// device's result for it was refuted.
    pub fn report_score(&mut self, score: &Score) {
        if score.is_device_fault() {
            self.report_trouble(Fault::Device);
        } else if score.logprobs().err() == Some(Fault::Internal) {
            self.report_trouble(Fault::Internal);
        } else if let Some(fault) = score.corruption() {
            self.report_trouble(fault);
        }
    }

    /// Raises suspicion, for instance after an error of the model, and brings the next canary forward.
    pub fn report_trouble(&mut self, reason: impl std::fmt::Display) {
        self.demand = self.demand.max(Demand::Fault);
        if self.health == Health::Healthy {
            self.change(Health::Suspect(reason.to_string()));
        }
    }

    /// Makes the next canary due now.
    pub fn demand_canary(&mut self) {
        self.demand = Demand::Now;
    }

    /// Leaves the next canary to its period.
    pub(crate) fn withdraw_demand(&mut self) {
        self.demand = Demand::None;
    }

    /// The time until the next canary is due; none while unhealthy.
    pub fn next_canary_in(&self) -> Option<Duration> {
        let periodic = self.config.canary_period().saturating_sub(self.last_canary.elapsed());
        (!matches!(self.health, Health::Unhealthy(_)))
            .then(|| self.demanded_in().map_or(periodic, |wait| wait.min(periodic)))
    }

    /// Whether a canary is due now because of a fault or a demand, rather than its period.
    pub(crate) fn is_canary_urgent(&self) -> bool {
        !matches!(self.health, Health::Unhealthy(_)) && self.demanded_in() == Some(Duration::ZERO)
    }

    fn demanded_in(&self) -> Option<Duration> {
        match (self.demand, self.last_provoked) {
            (Demand::None, _) => None,
            (Demand::Fault, Some(last)) => Some(self.config.canary_gap().saturating_sub(last.elapsed())),
            (Demand::Fault | Demand::Now, _) => Some(Duration::ZERO),
        }
    }

    /// Whether to run a canary now. If so, the next is counted from now.
    #[must_use = "a canary that is due must be run"]
    pub fn start_canary(&mut self) -> bool {
        let due = self.next_canary_in() == Some(Duration::ZERO);
        if due {
            self.last_canary = Instant::now();
            if std::mem::replace(&mut self.demand, Demand::None) == Demand::Fault {
                self.last_provoked = Some(self.last_canary);
            }
        }
        due
    }

    /// Notes the result of a canary. After a failure the next ones are due at once, until a second
    /// failure makes the verdict unhealthy, or two passes clear it.
    pub fn report_canary(&mut self, result: &CanaryResult) {
        if self.take_in(SCORING, result) {
            self.demand = Demand::Now;
        }
    }

    /// The same for the decoding canary, which the runner repeats while the monitor doubts decoding.
    pub(crate) fn report_decoding_canary(&mut self, result: &CanaryResult) {
        self.take_in(DECODING, result);
    }

    pub(crate) fn doubts_decoding(&self) -> bool {
        self.failures[DECODING].contains(&true)
    }

    /// Returns whether that `kind` of canary must run again to settle a failure.
    fn take_in(&mut self, kind: usize, result: &CanaryResult) -> bool {
        if matches!(self.health, Health::Unhealthy(_)) || *result == CanaryResult::Inconclusive {
            return false;
        }
        let failed_lately = self.failures[kind].contains(&true);
        self.failures[kind] = [*result != CanaryResult::Passed, self.failures[kind][0]];
        match result {
            CanaryResult::Failed(reason) if failed_lately => self.change(Health::Unhealthy(reason.clone())),
            CanaryResult::Failed(reason) => self.change(Health::Suspect(reason.clone())),
            // A pass says nothing of a fault that came after it started.
            _ if !self.failures.as_flattened().contains(&true)
                && self.demand == Demand::None
                && (kind == SCORING || failed_lately) =>
            {
                self.change(Health::Healthy)
            }
            _ => {}
        }
        self.failures[kind].contains(&true)
    }

    /// Starts over as healthy. Call it only after a warm-up and the canary have passed again.
    pub fn reset(&mut self) {
        self.change(Health::Healthy);
        *self = Self::new(self.config);
    }

    fn change(&mut self, health: Health) {
        match &health {
            same if *same == self.health => return,
            Health::Healthy => tracing::info!(target: "logitguard::health::monitor", "health: {health}"),
            Health::Suspect(_) => tracing::warn!(target: "logitguard::health::monitor", "health: {health}"),
            Health::Unhealthy(_) => {
                tracing::error!(target: "logitguard::health::monitor", "health: {health}")
            }
        }
        self.health = health;
        self.publish();
    }

    fn publish(&self) {
        #[cfg(feature = "metrics")]
        metrics::gauge!("logitguard_health").set(match self.health {
            Health::Healthy => 0.0,
            Health::Suspect(_) => 1.0,
            Health::Unhealthy(_) => 2.0,
        });
    }
}

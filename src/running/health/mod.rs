//! Tells a bad device from a flaky request.
//!
//! A fault only raises suspicion, since a client can cause one. The verdict is the [`Canary`]'s: a
//! fixed generation whose tokens are scored again among live traffic. The
//! [`Runner`](crate::runner::Runner) drives both parts; they also work beside a bare sampler.
//!
//! ```
//! use logitguard::health::{Canary, Health, HealthConfig, HealthMonitor};
//! use logitguard::{Logits, Sampler, SamplerConfig};
//!
//! let mut sampler = Sampler::cpu(SamplerConfig::new(3))?;
//! let at_warm_up = sampler.score(Logits::new(&[0.0, 0.0, 2.0], 3)?, &[2], 0)?;
//! let canary = Canary::new(&[1], &[(2, at_warm_up[0].logprobs()?.logprob())], 0.0)?;
//!
//! // Later the model's output for `canary.input()` has drifted, without any NaN.
//! let mut monitor = HealthMonitor::new(HealthConfig::new());
//! monitor.demand_canary();
//! while monitor.start_canary() {
//!     let scores = sampler.score(Logits::new(&[0.0, 0.5, 2.0], 3)?, canary.scored(), 0)?;
//!     monitor.report_canary(&canary.judge(&scores));
//! }
//! assert!(matches!(monitor.health(), Health::Unhealthy(_)));
//! # Ok::<(), logitguard::BoxError>(())
//! ```

mod canary;
mod monitor;

use std::time::Duration;

pub use canary::{Canary, CanaryResult};
pub use monitor::HealthMonitor;

/// Whether a model and its device can be trusted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// Nothing is in doubt.
    Healthy,
    /// Something went wrong, for this reason, and canaries have yet to settle it. Work goes on.
    Suspect(String),
    /// Two canaries out of three failed, the last for this reason. Work is refused until a reset.
    Unhealthy(String),
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Healthy => f.write_str("healthy"),
            Self::Suspect(reason) => write!(f, "suspect: {reason}"),
            Self::Unhealthy(reason) => write!(f, "unhealthy: {reason}"),
        }
    }
}

/// When canaries run, and how closely they must match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HealthConfig {
    canary_period: Duration,
    canary_gap: Duration,
    tolerance: f32,
    audit_tolerance: f32,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            canary_period: Duration::from_secs(10),
            canary_gap: Duration::from_secs(1),
            tolerance: 0.125,
            audit_tolerance: 2.0,
        }
    }
}

impl HealthConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    settings! {
        /// The time between canaries while all is well. Zero runs one in every step. Default: 10 s.
        canary_period, with_canary_period: Duration;
        /// The least time between two canaries that faults bring forward, so that clients cannot
        /// flood the engine with them. A failed canary is confirmed regardless. Default: 1 s.
        canary_gap, with_canary_gap: Duration;
        /// How far a logprob may stray, unless the model is batch-invariant and so must match
        /// exactly. Default: 0.125.
        tolerance, with_tolerance: f32;
        /// The same for the [witnesses](crate::Witness::agrees) of audits and of the decoding canary. Those set
        /// decoding against prefill over many tokens, and so meet more rounding. Default: 2.
        audit_tolerance, with_audit_tolerance: f32;
    }
}

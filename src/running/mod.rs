// Layer 7
//! Runs a model and the sampler on what a scheduler plans, and watches their health.

pub mod health;
pub mod inject;
pub mod model;
pub mod runner;
pub(crate) mod stats;

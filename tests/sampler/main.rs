//! The sampler, through its public API. One binary, so that it links once.
//!
//! The property tests have a fixed seed. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

#[path = "../common/mod.rs"]
mod common;
mod scenes;
mod support;

mod agreement;
mod chains;
mod distribution;
mod drafts;
mod edits;
mod filters;
mod float_mode;
mod guard;
mod gumbel;
mod histories;
mod layers;
mod life_cycle;
mod penalties;
mod queries;
mod refusals;
mod repeats;
mod row_checks;
mod scoring;
mod seeds;
mod shards;
mod steps;
mod stop_model;
#[cfg(feature = "serde")]
mod stored;
mod thinking;
#[cfg(feature = "serde")]
mod vectors;

//! Everything above the sampler, through the public API: the engine, the runner and text.

mod cancel;
#[cfg(feature = "cuda")]
#[path = "../common/mod.rs"]
mod common;
mod degenerate;
#[cfg(feature = "cuda")]
mod device_models;
#[cfg(feature = "cuda")]
mod device_overlap;
#[cfg(feature = "cuda")]
mod device_tokens;
mod drafter;
mod drive;
mod grammar;
mod inject;
mod invariance;
mod isolation;
mod lifecycle;
mod panics;
mod processors;
mod refusals;
#[cfg(feature = "serde")]
mod registry;
mod repeats;
mod runner;
mod scripted;
mod stops;
mod text;

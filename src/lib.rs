//! A sampler for LLM serving engines that never hands out a silent wrong token.
//!
//! - A row with NaN or +inf, or a degenerate run of tokens, fails that one request with a typed
//!   [`Fault`]. The guard rides on the pass that sampling makes anyway.
//! - A token depends on the row, the request and its seed. It does not depend on the batch, the
//!   thread count or the instruction set.
//! - Every parameter is per row. None sends the batch down a slow path, and none is approximate.
//!
//! ```
//! use logitguard::{Fault, Logits, Sampler, SamplerConfig, SamplingParams};
//!
//! let mut sampler = Sampler::cpu(SamplerConfig::new(4))?;
//! let params = SamplingParams::new().with_top_p(0.9).with_seed(7);
//! let slots = [sampler.admit(&params, &[0, 1])?, sampler.admit(&params, &[2])?];
//!
//! let rows = [0.1, 9.0, 0.3, 0.2, /* second request: */ 0.5, f32::NAN, 0.1, 0.0];
//! let ticket = sampler.submit(Logits::new(&rows, 4)?, &slots)?;
//! let outcomes: Vec<_> = sampler.wait(ticket)?.collect();
//!
//! assert_eq!(outcomes[0].tokens(), Ok(&[1][..]));
//! assert_eq!(outcomes[1].tokens(), Err(Fault::NanLogits { count: 1 }));
//! # Ok::<(), logitguard::Error>(())
//! ```
//!
//! | You have | Use |
//! |---|---|
//! | A function that samples one row | [`sample`] |
//! | A model loop | [`Sampler`], and [`text`] for stop strings |
//! | An output layer split over ranks | [`shards`] |
//! | A sampler, or an attention indexer | [`topk::TopK`], for exact top-k and NaN counts |
//! | A scheduler | [`runner::Runner`] over your [`model::Model`] |
//! | Only a model | [`engine::Engine`] |

// Labels each item with the features that it needs. docs.rs sets this cfg.
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each folder is a layer; docs/architecture.md gives their order. This one is first for its macros.
#[macro_use]
mod base;

mod backend;
#[cfg(feature = "baseline")]
pub mod baseline;
#[cfg(feature = "cuda")]
pub mod cuda;
mod generating;
mod logits;
#[cfg(feature = "models")]
#[clippy::msrv = "1.95"]
pub mod models;
mod rules;
mod running;
mod sampling;
#[cfg(feature = "serve")]
#[clippy::msrv = "1.95"]
pub mod serve;
#[cfg(feature = "wire")]
pub mod wire;

// The public paths do not follow the folders, so that the folders are free to change.
#[cfg(feature = "serde")]
pub use backend::details::DetailLists;
pub use backend::{
    Backend, counters, details::Details, incident::Incident, logprobs::Logprobs, shards, witness::Witness,
};
pub use base::{BoxError, Error, Result, TokenId, limits};
pub use generating::{engine, text};
#[cfg(feature = "candle-0-11")]
pub use logits::candle_0_11;
pub use logits::{Dtype, Element, Logits};
pub use rules::config::{NanPolicy, SamplerConfig};
pub use rules::degenerate::DegenerateTokens;
#[cfg(feature = "serde")]
pub use rules::degenerate::{ConfigFields, DegenerateRegistry};
pub use rules::edits::Edit;
pub use rules::end::{End, Fault, Finish};
pub use rules::params::{DrawMethod, StopScope, StopWord, ThinkingParams};
pub use rules::params::{FilterName, LogprobsMode, LoopAction, RepetitionDetection, SamplingParams};
#[cfg(feature = "serde")]
pub use rules::params::{ParamOverrides, generation_config::GenerationConfig};
pub use rules::state::RequestState;
pub use rules::thinking::ThinkingMarkers;
#[cfg(feature = "metrics")]
pub use running::stats::describe_metrics;
pub use running::stats::{Latency, Stats};
pub use running::{health, inject, model, runner};
#[cfg(feature = "serde")]
pub use sampling::recorder::FlightRecorder;
pub use sampling::sampler::{
    GrammarMasks, Outcome, Outcomes, Query, Sampler, Score, Slot, Step, Ticket, sample,
};
pub use sampling::topk;

/// The crate whose `f16` and `bf16` [`Logits`] takes.
pub use half;

/// Runs the README's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// The same for the integration guide.
#[cfg(doctest)]
#[doc = include_str!("../docs/integration.md")]
struct IntegrationGuide;

/// And for the guide to replacing a sampler.
#[cfg(doctest)]
#[doc = include_str!("../docs/replacing.md")]
struct ReplacingGuide;

// Layer 9
//! Baselines: the cheap proof that a change altered no output.
//!
//! A [`Suite`] runs a few fixed prompts through a pipeline, with overlap off and on, and hashes each
//! named output. A pipeline is a closure, so it may have any number of stages, of any kind.
//! [`generate_text`] is the one for a language model on an [`Engine`](crate::engine::Engine).
//!
//! ```
//! use logitguard::baseline::{Baseline, Case, Environment, Origin, Outputs, Suite};
//! use logitguard::{Backend, BoxError};
//!
//! fn pipeline(case: &Case, outputs: &mut Outputs) -> Result<(), BoxError> {
//!     outputs.push_text("text", &case.prompt().to_uppercase());
//!     outputs.push_samples("wav", &[0.0, 0.5, -0.5]);
//!     Ok(())
//! }
//!
//! let suite = Suite::new(["text", "wav"])?;
//! let origin = Origin::new("my-model", Environment::detect(Backend::Cpu)?);
//! let stored = suite.record(&origin, pipeline)?.to_json();
//!
//! let report = suite.check(&Baseline::parse(stored)?, &origin, pipeline)?;
//! assert!(report.is_clean(), "{report}");
//! # Ok::<(), BoxError>(())
//! ```

mod disk;
mod entry_id;
mod environment;
mod error;
mod format;
mod json;
mod origin;
mod outputs;
mod report;
mod suite;
mod text;

pub use entry_id::EntryId;
pub use environment::Environment;
pub use error::BaselineError;
pub use format::{Baseline, Entry};
pub use origin::{Difference, Origin};
pub use outputs::Outputs;
pub use report::{Problem, Report};
pub use suite::{Case, Suite};
pub use text::generate_text;

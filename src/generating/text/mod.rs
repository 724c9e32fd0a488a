//! From token ids to text: incremental detokenising and stop strings. Both work without an engine.
//!
//! ```
//! use logitguard::text::{Detokenizer, Vocabulary};
//!
//! // The two bytes of "é" come in two tokens.
//! let mut text = Detokenizer::new(Vocabulary::new([&b"caf\xc3"[..], b"\xa9"]).into());
//! text.push(0);
//! assert_eq!(text.read(), "caf");
//! text.push(1);
//! assert_eq!(text.read(), "é");
//! ```

pub(crate) mod beginnings;
mod breakers;
mod detokenizer;
mod endings;
mod hidden_stops;
mod stop_strings;
mod vocabulary;

pub use detokenizer::Detokenizer;
pub use stop_strings::{StopMatch, StopStrings};
pub use vocabulary::Vocabulary;

// Layer 9
//! The bundled Llama-family model (Llama, Qwen2 and Qwen3), its tokenizer and its chat template.
//!
//! ```no_run
//! use logitguard::models::{Checkpoint, Message};
//!
//! let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = checkpoint.load_model(2)?;
//! let tokenizer = checkpoint.load_tokenizer()?.ok_or("the model has no tokenizer")?;
//! let prompt = tokenizer.encode_chat(&[Message::user("Why is the sky blue?")])?;
//! # Ok::<(), logitguard::BoxError>(())
//! ```

mod block_tables;
mod chat;
mod checkpoint;
mod config;
mod conversation;
mod cpu;
mod error;
mod files;
mod graph;
mod hub;
mod jinja;
mod llama;
mod named_tokens;
mod ops;
#[cfg(feature = "candle-0-11")]
mod portable;
mod rope;
mod special_tokens;
mod thinking;
mod token_bytes;
mod tokenizer;
mod weights;

pub use chat::Message;
pub use checkpoint::Checkpoint;
pub use error::{EncodeError, LoadError};
pub use hub::DownloadProgress;
pub use llama::Llama;
pub use tokenizer::Tokenizer;
// For the binary's `replay`. It is no part of the API.
#[cfg(feature = "generate")]
#[doc(hidden)]
pub use weights::read_safetensors_header;

//! The bundled model, its loader and its tokenizer, on tiny checkpoints. Nothing here needs a network.
#![cfg(feature = "models")]

mod forward;
mod hub;
mod loading;
#[cfg(feature = "candle-0-11")]
mod portable;
mod saved_files;
mod special_tokens;
mod support;
mod tokenizer;

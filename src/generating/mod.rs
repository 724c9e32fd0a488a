// Layer 8
//! From a prompt to a finished answer: a small engine, and the text that its tokens spell.

pub mod engine;
pub mod text;

//! Arithmetic that gives the same bits on every machine: integers, and IEEE `f32` operations that
//! are correctly rounded. Changing any of it changes the token that a seed gives.

pub(crate) mod gumbel;
pub(crate) mod key;
pub(crate) mod log;
pub(crate) mod philox;
pub(crate) mod spread;
pub(crate) mod weight;

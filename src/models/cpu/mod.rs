//! The operations of the layer graph, on the CPU.
//!
//! Every output element is computed by one thread, in an order that depends on nothing but the
//! model's sizes and the token's position. That is what makes the forward pass batch-invariant.

mod activation;
mod attention;
mod kv_cache;
mod linear;
mod math;
mod matrix;
mod ops;
mod paging;
mod rowwise;
mod tile;
mod weight;

use fearless_simd::Level;

use activation::{Activation, Spares};
use kv_cache::KvCache;
use matrix::{Matrices, Matrix};
use paging::Paging;

use super::ops::{KvShape, Result};
use crate::base::pool::Pool;

pub(super) struct Cpu {
    level: Level,
    pool: Pool,
    matrices: Matrices,
    spares: Spares,
    /// The last step's logits, while the caller borrows them.
    logits: Option<Activation>,
}

impl Cpu {
    pub fn new(threads: usize) -> crate::base::Result<Self> {
        Ok(Self {
            level: Level::new(),
            pool: Pool::new(threads)?,
            matrices: Matrices::default(),
            spares: Spares::default(),
            logits: None,
        })
    }
}

/// An empty vector with room for `len` elements; an error, not an abort, if memory is short.
fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len)?;
    Ok(values)
}

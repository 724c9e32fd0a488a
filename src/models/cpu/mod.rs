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

use std::ops::Deref;

use candle_core::{Layout, Result, Storage, Tensor, bail};
use fearless_simd::Level;

use activation::{Activation, Spares};
use kv_cache::KvCache;
use matrix::{Matrices, Matrix};
use paging::Paging;

use super::ops::KvShape;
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

/// Read access to a tensor's memory. The type of the lock's guard differs between candle 0.11.0 and 0.11.1.
struct Host<'a, Guard>(Guard, &'a Layout);

impl<'a> Host<'a, ()> {
    fn of(tensor: &'a Tensor) -> Host<'a, impl Deref<Target = Storage>> {
        let (storage, layout) = tensor.storage_and_layout();
        Host(storage, layout)
    }
}

impl<Guard: Deref<Target = Storage>> Host<'_, Guard> {
    fn values(&self) -> Result<&[f32]> {
        match (&*self.0, self.1.contiguous_offsets()) {
            (Storage::Cpu(storage), Some((start, end))) => Ok(&storage.as_slice()?[start..end]),
            _ => bail!("a CPU kernel needs a contiguous tensor in host memory"),
        }
    }
}

/// An empty vector with room for `len` elements; an error, not an abort, if memory is short.
fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(candle_core::Error::wrap)?;
    Ok(values)
}

//! The operations that the layer graph is written in. A NaN in a row must reach that row's output.

use std::io::Read;

use crate::base::{BoxError, TokenId};
use crate::logits::{Dtype, Logits};
use crate::running::model::{Batch, KvLayout};

pub(super) type Result<T> = std::result::Result<T, BoxError>;

/// What the KV cache holds for each position.
#[derive(Clone, Copy)]
pub(super) struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
}

pub(super) trait Ops: Send + Sync {
    /// The weights of a linear layer or an embedding. A clone shares the memory.
    type Matrix: Clone + Send + Sync;
    /// A norm's weight, a bias or a step's angles, in f32.
    type Vector: Send + Sync;
    /// A row of f32 for each token.
    type Activation;
    type Cache: Send + Sync;
    /// Where a batch's positions lie in the cache, worked out once for all layers.
    type Paging;
    /// Held for as long as work is being queued.
    type Turn;

    /// Orders this turn's work after that of earlier turns, whichever thread took those, and takes back
    /// the logits that were lent.
    fn begin(&mut self) -> crate::base::Result<Self::Turn>;

    /// Reads a row-major matrix.
    fn read_matrix(
        &mut self,
        source: &mut dyn Read,
        dtype: Dtype,
        outputs: usize,
        inputs: usize,
    ) -> Result<Self::Matrix>;

    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;

    fn kv_bytes_per_token(&self, shape: KvShape) -> usize;

    fn new_cache(&self, shape: KvShape, layout: KvLayout) -> crate::base::Result<Self::Cache>;

    /// The batch has tokens, and its block tables have been checked against `layout`.
    fn paging(&self, batch: &Batch, shape: KvShape, layout: KvLayout) -> Result<Self::Paging>;

    /// The rows `ids` of `table`, which the caller has checked.
    fn embed(&mut self, ids: &[TokenId], table: &Self::Matrix) -> Result<Self::Activation>;

    /// The `rows` of `x`, which the caller has checked.
    fn select(&mut self, x: &Self::Activation, rows: &[u32]) -> Result<Self::Activation>;

    /// Keeps the logits until the next [`begin`](Self::begin), and shows them.
    fn lend(&mut self, logits: Self::Activation) -> Result<Logits<'_>>;

    /// `x * weightᵀ + bias`.
    fn linear(
        &mut self,
        x: &Self::Activation,
        weight: &Self::Matrix,
        bias: Option<&Self::Vector>,
    ) -> Result<Self::Activation>;

    /// RMS normalisation of each run of `weight`'s length: a whole row, or each head of it.
    fn rms_norm(&mut self, x: &Self::Activation, weight: &Self::Vector, eps: f32)
    -> Result<Self::Activation>;

    /// Rotates the two halves of each head by the token's row of `angles`: cosines, then sines.
    fn rope(
        &mut self,
        x: &Self::Activation,
        angles: &Self::Vector,
        head_dim: usize,
    ) -> Result<Self::Activation>;

    /// `silu(gate) * up`.
    fn swiglu(&mut self, gate: &Self::Activation, up: &Self::Activation) -> Result<Self::Activation>;

    fn add(&mut self, a: &Self::Activation, b: &Self::Activation) -> Result<Self::Activation>;

    /// Stores the new keys and values of `layer`, and attends to all of each token's positions and to
    /// nothing else.
    fn paged_attention(
        &mut self,
        query_key_value: [&Self::Activation; 3],
        cache: &mut Self::Cache,
        layer: usize,
        paging: &Self::Paging,
    ) -> Result<Self::Activation>;
}

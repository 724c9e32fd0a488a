//! The bundled model as a [`Model`]: the layer graph, one set of operations, and their KV cache.

use super::config::Config;
use super::graph::Graph;
use super::ops::{KvShape, Ops};
use super::weights::Weights;
use super::{LoadError, block_tables};
use crate::base::{BoxError, Error, check_ids, in_default_mode};
use crate::logits::Logits;
use crate::running::model::{Batch, KvLayout, Model, ModelSpec};

/// A Llama-family model, from a [`Checkpoint`](super::Checkpoint).
///
/// From [`load_model`](super::Checkpoint::load_model), it runs on the CPU, and a row of logits has the
/// same bits alone and in any batch, however its prompt was chunked, and at any thread count and
/// block size. On a candle device that does not hold.
pub struct Llama {
    /// A `Network` over either set of operations.
    network: Box<dyn Model + Send + Sync>,
    config: Config,
    kv_bytes_per_token: usize,
}

struct Network<O: Ops> {
    spec: ModelSpec,
    graph: Graph<O>,
    cache: Option<(O::Cache, KvLayout)>,
    ops: O,
}

impl Llama {
    pub(super) fn load<O: Ops + 'static>(
        mut ops: O,
        config: Config,
        spec: ModelSpec,
        weights: &Weights,
    ) -> Result<Self, LoadError> {
        let _turn = ops.begin().map_err(LoadError::Device)?;
        let graph = Graph::load(&mut ops, config.clone(), weights)?;
        let kv_bytes_per_token = ops.kv_bytes_per_token(kv_shape(&config));
        Ok(Self { network: Box::new(Network { spec, graph, cache: None, ops }), config, kv_bytes_per_token })
    }

    /// The memory that one position of the KV cache takes, over all layers.
    pub fn kv_bytes_per_token(&self) -> usize {
        self.kv_bytes_per_token
    }
}

impl Model for Llama {
    fn spec(&self) -> ModelSpec {
        self.network.spec()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        self.network.allocate_kv(layout)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        in_default_mode(|| self.network.forward(batch))
    }
}

impl std::fmt::Debug for Llama {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Llama({} layers of width {})", self.config.layers, self.config.hidden)
    }
}

fn kv_shape(config: &Config) -> KvShape {
    KvShape { layers: config.layers, heads: config.kv_heads, head_dim: config.head_dim }
}

impl<O: Ops> Model for Network<O> {
    fn spec(&self) -> ModelSpec {
        self.spec.clone()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        let _turn = self.ops.begin()?;
        self.cache = Some((self.ops.new_cache(kv_shape(&self.graph.config), layout)?, layout));
        Ok(())
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        let shape = kv_shape(&self.graph.config);
        let (cache, layout) = self.cache.as_mut().ok_or(Error::Usage("call allocate_kv before forward"))?;
        let Config { vocab_size, max_seq_len, .. } = self.graph.config;
        check_ids("the batch", batch.token_ids(), vocab_size)?;
        if let Some(end) = batch.sequences().map(|seq| seq.positions().end).find(|&end| end > max_seq_len) {
            let expected = format_args!("a position below the context of {max_seq_len}");
            return Err(Error::invalid("position", end - 1, expected).into());
        }
        block_tables::check(batch, *layout)?;
        if !batch.token_ids().is_empty() {
            let _turn = self.ops.begin()?;
            let paging = self.ops.paging(batch, shape, *layout)?;
            if let Some(logits) = self.graph.forward(&mut self.ops, batch, cache, &paging)? {
                return self.ops.lend(logits);
            }
        }
        Ok(Logits::new::<f32>(&[], vocab_size)?)
    }
}

//! The bundled model as a [`Model`]: the layer graph, one set of operations, and their KV cache.

use super::config::Config;
use super::cpu::Cpu;
use super::graph::Graph;
use super::ops::{KvShape, Ops};
#[cfg(feature = "candle-0-11")]
use super::portable::Portable;
use super::weights::Weights;
use super::{LoadError, block_tables};
use crate::base::{BoxError, Error, check_ids};
use crate::logits::Logits;
use crate::running::model::{Batch, KvLayout, Model, ModelSpec};

/// A Llama-family model, from a [`Checkpoint`](super::Checkpoint).
///
/// From [`load_model`](super::Checkpoint::load_model), it runs on the CPU, and a row of logits has the
/// same bits alone and in any batch, however its prompt was chunked, and at any thread count and
/// block size. On a candle device that does not hold.
pub struct Llama {
    spec: ModelSpec,
    site: Site,
}

enum Site {
    Cpu(Box<Network<Cpu>>),
    #[cfg(feature = "candle-0-11")]
    Candle(Box<Network<Portable>>),
}

/// Evaluates `$body` with the network of either kind.
macro_rules! on_network {
    ($site:expr, $network:ident => $body:expr) => {
        match $site {
            Site::Cpu($network) => $body,
            #[cfg(feature = "candle-0-11")]
            Site::Candle($network) => $body,
        }
    };
}

struct Network<O: Ops> {
    graph: Graph<O>,
    cache: Option<(O::Cache, KvLayout)>,
    ops: O,
}

impl Llama {
    pub(super) fn on_cpu(
        config: Config,
        spec: ModelSpec,
        weights: &Weights,
        threads: usize,
    ) -> Result<Self, LoadError> {
        let spec = spec.with_batch_invariant(true);
        let ops = Cpu::new(threads).map_err(LoadError::Threads)?;
        Ok(Self { spec, site: Site::Cpu(Network::load(ops, config, weights)?) })
    }

    #[cfg(feature = "candle-0-11")]
    pub(super) fn on_device(
        config: Config,
        spec: ModelSpec,
        weights: &Weights,
        device: &candle_core::Device,
    ) -> Result<Self, LoadError> {
        let ops = Portable::new(device).map_err(LoadError::Device)?;
        Ok(Self { spec, site: Site::Candle(Network::load(ops, config, weights)?) })
    }

    /// The memory that one position of the KV cache takes, over all layers.
    pub fn kv_bytes_per_token(&self) -> usize {
        on_network!(&self.site, network => network.ops.kv_bytes_per_token(network.kv_shape()))
    }

    fn config(&self) -> &Config {
        on_network!(&self.site, network => &network.graph.config)
    }
}

impl Model for Llama {
    fn spec(&self) -> ModelSpec {
        self.spec.clone()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        on_network!(&mut self.site, network => Ok(network.allocate_kv(layout)?))
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        on_network!(&mut self.site, network => network.forward(batch))
    }
}

impl std::fmt::Debug for Llama {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Llama({} layers of width {})", self.config().layers, self.config().hidden)
    }
}

impl<O: Ops> Network<O> {
    fn load(mut ops: O, config: Config, weights: &Weights) -> Result<Box<Self>, LoadError> {
        let _turn = ops.begin().map_err(LoadError::Device)?;
        Ok(Box::new(Self { graph: Graph::load(&mut ops, config, weights)?, cache: None, ops }))
    }

    fn kv_shape(&self) -> KvShape {
        let Config { layers, kv_heads, head_dim, .. } = self.graph.config;
        KvShape { layers, heads: kv_heads, head_dim }
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> crate::base::Result<()> {
        let _turn = self.ops.begin()?;
        self.cache = Some((self.ops.new_cache(self.kv_shape(), layout)?, layout));
        Ok(())
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        let shape = self.kv_shape();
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

//! The layer graph of Llama, Qwen2 and Qwen3, which differ only in biases and a norm on the heads.

use super::LoadError;
use super::config::Config;
use super::ops::{self, Ops};
use super::weights::Weights;
use crate::running::model::Batch;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub(super) struct Graph<O: Ops> {
    pub config: Config,
    embedding: O::Matrix,
    layers: Vec<Layer<O>>,
    norm: O::Vector,
    head: O::Matrix,
}

struct Layer<O: Ops> {
    attention_norm: O::Vector,
    query: Linear<O>,
    key: Linear<O>,
    value: Linear<O>,
    query_and_key_norms: Option<[O::Vector; 2]>,
    output: Linear<O>,
    mlp_norm: O::Vector,
    gate: Linear<O>,
    up: Linear<O>,
    down: Linear<O>,
}

struct Linear<O: Ops> {
    weight: O::Matrix,
    bias: Option<O::Vector>,
}

impl<O: Ops> Graph<O> {
    pub fn load(ops: &mut O, config: Config, weights: &Weights) -> Result<Self, LoadError> {
        let mut table = |name| weights.matrix(ops, name, config.vocab_size, config.hidden);
        let embedding = table(EMBEDDING)?;
        // A fine-tune may have trained its head, and left the config as it was.
        let is_tied = config.tied_head && weights.is_absent_or_copy(HEAD, EMBEDDING)?;
        let head = if is_tied { embedding.clone() } else { table(HEAD)? };
        let layers = (0..config.layers).map(|index| Layer::load(ops, &config, weights, index));
        let layers = layers.collect::<Result<_, _>>()?;
        let norm = weights.vector(ops, "model.norm.weight", config.hidden)?;
        Ok(Self { config, embedding, layers, norm, head })
    }

    /// Stores the batch's keys and values, and returns its logits if it wants any.
    pub fn forward(
        &self,
        ops: &mut O,
        batch: &Batch,
        cache: &mut O::Cache,
        paging: &O::Paging,
    ) -> ops::Result<Option<O::Activation>> {
        let Config { norm_eps: eps, head_dim, .. } = self.config;
        let mut x = ops.embed(batch.token_ids(), &self.embedding)?;
        let angles =
            ops.vector(self.config.rope.angles(batch.sequences().flat_map(|seq| seq.positions())))?;
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = ops.rms_norm(&x, &layer.attention_norm, eps)?;
            let mut query = layer.query.apply(ops, &normed)?;
            let mut key = layer.key.apply(ops, &normed)?;
            let value = layer.value.apply(ops, &normed)?;
            if let Some([query_norm, key_norm]) = &layer.query_and_key_norms {
                query = ops.rms_norm(&query, query_norm, eps)?;
                key = ops.rms_norm(&key, key_norm, eps)?;
            }
            let (query, key) = (ops.rope(&query, &angles, head_dim)?, ops.rope(&key, &angles, head_dim)?);
            let mut attended = ops.paged_attention([&query, &key, &value], cache, index, paging)?;
            // The cache is complete, so from here on only the rows that want logits matter.
            if index + 1 == self.layers.len() {
                let wanted = wanted_rows(batch);
                if wanted.is_empty() {
                    return Ok(None);
                }
                (x, attended) = (ops.select(&x, &wanted)?, ops.select(&attended, &wanted)?);
            }
            let update = layer.output.apply(ops, &attended)?;
            x = ops.add(&x, &update)?;

            let normed = ops.rms_norm(&x, &layer.mlp_norm, eps)?;
            let (gate, up) = (layer.gate.apply(ops, &normed)?, layer.up.apply(ops, &normed)?);
            let gated = ops.swiglu(&gate, &up)?;
            let update = layer.down.apply(ops, &gated)?;
            x = ops.add(&x, &update)?;
        }
        let normed = ops.rms_norm(&x, &self.norm, eps)?;
        ops.linear(&normed, &self.head, None).map(Some)
    }
}

fn wanted_rows(batch: &Batch) -> Vec<u32> {
    let rows =
        batch.sequences().flat_map(|seq| seq.token_range().end - seq.logit_rows()..seq.token_range().end);
    rows.map(|row| row as u32).collect()
}

impl<O: Ops> Layer<O> {
    fn load(ops: &mut O, config: &Config, weights: &Weights, index: usize) -> Result<Self, LoadError> {
        let path = |name: &str, part: &str| format!("model.layers.{index}.{name}.{part}");
        let norm = |ops: &O, name, len| weights.vector(ops, &path(name, "weight"), len);
        let linear = |ops: &mut O, name, outputs, inputs, bias: bool| {
            Ok::<_, LoadError>(Linear {
                weight: weights.matrix(ops, &path(name, "weight"), outputs, inputs)?,
                bias: bias.then(|| weights.vector(ops, &path(name, "bias"), outputs)).transpose()?,
            })
        };
        let Config { hidden, intermediate, head_dim, .. } = *config;
        let (query_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        Ok(Self {
            attention_norm: norm(ops, "input_layernorm", hidden)?,
            query: linear(ops, "self_attn.q_proj", query_width, hidden, config.qkv_bias)?,
            key: linear(ops, "self_attn.k_proj", kv_width, hidden, config.qkv_bias)?,
            value: linear(ops, "self_attn.v_proj", kv_width, hidden, config.qkv_bias)?,
            query_and_key_norms: match config.qk_norm {
                true => {
                    Some([norm(ops, "self_attn.q_norm", head_dim)?, norm(ops, "self_attn.k_norm", head_dim)?])
                }
                false => None,
            },
            output: linear(ops, "self_attn.o_proj", hidden, query_width, config.output_bias)?,
            mlp_norm: norm(ops, "post_attention_layernorm", hidden)?,
            gate: linear(ops, "mlp.gate_proj", intermediate, hidden, config.mlp_bias)?,
            up: linear(ops, "mlp.up_proj", intermediate, hidden, config.mlp_bias)?,
            down: linear(ops, "mlp.down_proj", hidden, intermediate, config.mlp_bias)?,
        })
    }
}

impl<O: Ops> Linear<O> {
    fn apply(&self, ops: &mut O, x: &O::Activation) -> ops::Result<O::Activation> {
        ops.linear(x, &self.weight, self.bias.as_ref())
    }
}

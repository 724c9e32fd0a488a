//! Reads `config.json` in its old and new spellings, and refuses what is not implemented.

use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::Value;

use super::rope::{Llama3Scaling, Rope};
use super::{LoadError, files};
use crate::base::TokenId;
use crate::base::limits::{MAX_SEQ_LEN, MAX_VOCAB_SIZE};
use crate::rules::params::generation_config::eos_token_ids;

/// Bounds well above any real model, under which no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

/// A checked configuration. The weights' type is taken from the tensors, not from here.
#[derive(Clone, Debug)]
pub(super) struct Config {
    pub vocab_size: usize,
    pub max_seq_len: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm_eps: f32,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    pub tied_head: bool,
    pub eos_token_ids: Vec<TokenId>,
}

impl Config {
    /// Absent fields take the defaults that transformers gives them.
    pub fn parse(path: &Path, text: &str) -> Result<Self, LoadError> {
        let json = &files::parse_object(path, text)?;
        let fields = Fields { path, json };
        let family = family(json)?;
        refuse_variants(json)?;

        let hidden = fields.size("hidden_size", None, MAX_WIDTH)?;
        let layers = fields.size("num_hidden_layers", None, MAX_COUNT)?;
        let heads = fields.size("num_attention_heads", None, MAX_COUNT)?;
        let kv_heads = fields.size("num_key_value_heads", Some(heads), MAX_COUNT)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(fields.wrong("num_key_value_heads", &format!("a divisor of the {heads} heads")));
        }
        let head_dim = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let head_dim = fields.size("head_dim", Some(head_dim), MAX_COUNT)?;
        if !head_dim.is_multiple_of(2) {
            return Err(LoadError::invalid(path, format_args!("head_dim is {head_dim}, which is odd")));
        }
        let context = if family == Family::Llama { 2048 } else { 32768 };
        let max_seq_len = fields.size("max_position_embeddings", Some(context), MAX_SEQ_LEN)?;
        refuse_sliding_window(json, family, layers, max_seq_len)?;

        let attention_bias = fields.flag("attention_bias")?;
        Ok(Self {
            vocab_size: fields.size("vocab_size", None, MAX_VOCAB_SIZE)?,
            max_seq_len,
            hidden,
            intermediate: fields.size("intermediate_size", None, MAX_WIDTH)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            norm_eps: fields.number("rms_norm_eps", Some(1e-6), 0.0..=1.0)? as f32,
            rope: rope(fields, head_dim, max_seq_len)?,
            qkv_bias: family == Family::Qwen2 || attention_bias,
            output_bias: family != Family::Qwen2 && attention_bias,
            mlp_bias: family == Family::Llama && fields.flag("mlp_bias")?,
            qk_norm: family == Family::Qwen3,
            tied_head: fields.flag("tie_word_embeddings")?,
            eos_token_ids: eos_token_ids(&json["eos_token_id"])
                .map_err(|cause| LoadError::invalid(path, cause))?,
        })
    }
}

fn family(json: &Value) -> Result<Family, LoadError> {
    let (family, class) = match json["model_type"].as_str() {
        Some("llama") => (Family::Llama, "LlamaForCausalLM"),
        Some("qwen2") => (Family::Qwen2, "Qwen2ForCausalLM"),
        Some("qwen3") => (Family::Qwen3, "Qwen3ForCausalLM"),
        _ => {
            let found = format_args!("model_type {}", json["model_type"]);
            return Err(LoadError::unsupported("architecture", found, "llama, qwen2 or qwen3"));
        }
    };
    // Classifiers, embedders and models with their own code share these model types.
    let mut classes = json["architectures"].as_array().into_iter().flatten();
    match classes.find(|name| !name.as_str().is_some_and(|name| name.eq_ignore_ascii_case(class))) {
        Some(other) => Err(LoadError::unsupported("architecture", other, class)),
        None => Ok(family),
    }
}

fn refuse_variants(json: &Value) -> Result<(), LoadError> {
    let activation = &json["hidden_act"];
    if !(activation.is_null() || activation == "silu" || activation == "swish") {
        return Err(LoadError::unsupported("activation", activation, "silu"));
    }
    if let Some(key) = ["quantization_config", "quantization"].into_iter().find(|&key| !json[key].is_null()) {
        let method = json[key]["quant_method"].as_str().unwrap_or(key);
        return Err(LoadError::unsupported("quantisation", method, "f32, f16 or bf16 weights"));
    }
    if json["rope_interleaved"] == true {
        return Err(LoadError::unsupported("rope layout", "rope_interleaved", "rotated halves"));
    }
    if !json["dual_chunk_attention_config"].is_null() {
        return Err(LoadError::unsupported("attention", "dual chunk attention", "full attention"));
    }
    Ok(())
}

fn refuse_sliding_window(
    json: &Value,
    family: Family,
    layers: usize,
    context: usize,
) -> Result<(), LoadError> {
    let kinds = json["layer_types"].as_array();
    if let Some(kind) = kinds.into_iter().flatten().find(|&kind| kind != "full_attention") {
        return Err(LoadError::unsupported("attention", kind, "full attention"));
    }
    let window = match json.get("sliding_window") {
        Some(window) => window.as_u64(),
        None => (family != Family::Llama).then_some(4096),
    };
    // Qwen names a window even where it is off, and applies it from `max_window_layers` on.
    let first = json["max_window_layers"].as_u64().unwrap_or(28);
    let applies = family == Family::Llama || (json["use_sliding_window"] == true && first < layers as u64);
    match window {
        Some(window) if kinds.is_none() && applies && window < context as u64 => {
            let found = format_args!("a sliding window of {window}");
            Err(LoadError::unsupported("attention", found, "full attention"))
        }
        _ => Ok(()),
    }
}

fn rope(top: Fields<'_>, head_dim: usize, context: usize) -> Result<Rope, LoadError> {
    // Users add `rope_scaling` by hand to files of either age, so it wins, as in transformers.
    let key = if top.json["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let fields = Fields { json: &top.json[key], ..top };
    let is_flat = |object: &serde_json::Map<_, _>| !object.values().any(Value::is_object);
    if !(fields.json.is_null() || fields.json.as_object().is_some_and(is_flat)) {
        return Err(top.wrong(key, "one set of parameters for all layers"));
    }
    let places = [fields, Fields { json: &top.json["rope_parameters"], ..top }, top];
    let holder = |key: &str| places.into_iter().find(|place| !place.json[key].is_null()).unwrap_or(top);

    let part = holder("partial_rotary_factor").number("partial_rotary_factor", Some(1.0), 0.0..=1.0)?;
    if part != 1.0 {
        return Err(LoadError::unsupported("partial_rotary_factor", part, "1"));
    }
    let theta = holder("rope_theta").number("rope_theta", Some(1e4), 1.0..=1e30)?;

    let kind = if fields.json["rope_type"].is_null() { "type" } else { "rope_type" };
    let scaling = match &fields.json[kind] {
        Value::Null if !fields.json["factor"].is_null() => return Err(fields.wrong("rope_type", "a name")),
        kind if kind.is_null() || kind == "default" => None,
        kind if kind == "llama3" => {
            let ratio = |key| fields.number(key, None, 1e-6..=1e6);
            let (low, high) = (ratio("low_freq_factor")?, ratio("high_freq_factor")?);
            if high <= low {
                return Err(fields.wrong("high_freq_factor", "more than low_freq_factor"));
            }
            let key = "original_max_position_embeddings";
            let trained_context = holder(key).size(key, Some(context), MAX_SEQ_LEN)? as f64;
            Some(Llama3Scaling { factor: ratio("factor")?, low, high, trained_context })
        }
        kind => return Err(LoadError::unsupported("rope type", kind, "default or llama3")),
    };
    Ok(Rope::new(head_dim, theta, scaling))
}

/// Typed access to a JSON object, where null is the same as absent and an error names the field.
#[derive(Clone, Copy)]
struct Fields<'a> {
    path: &'a Path,
    json: &'a Value,
}

impl Fields<'_> {
    fn wrong(&self, key: &str, expected: &str) -> LoadError {
        LoadError::invalid(self.path, format_args!("{key}: got {}, expected {expected}", self.json[key]))
    }

    fn get<T>(&self, key: &str, default: Option<T>, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
        if self.json[key].is_null() { default } else { read(&self.json[key]) }
    }

    fn size(&self, key: &str, default: Option<usize>, max: usize) -> Result<usize, LoadError> {
        self.get(key, default, |value| value.as_u64()?.try_into().ok())
            .filter(|size| (1..=max).contains(size))
            .ok_or_else(|| self.wrong(key, &format!("an integer from 1 to {max}")))
    }

    fn number(&self, key: &str, default: Option<f64>, range: RangeInclusive<f64>) -> Result<f64, LoadError> {
        self.get(key, default, Value::as_f64).filter(|number| range.contains(number)).ok_or_else(|| {
            self.wrong(key, &format!("a number from {:?} to {:?}", range.start(), range.end()))
        })
    }

    fn flag(&self, key: &str) -> Result<bool, LoadError> {
        self.get(key, Some(false), Value::as_bool).ok_or_else(|| self.wrong(key, "true or false"))
    }
}

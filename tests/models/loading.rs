//! The forms that a checkpoint may take, and those that are refused.

use candle_core::{DType, Device, Tensor};
use logitguard::model::Model;
use logitguard::models::{Checkpoint, Llama, LoadError, Tokenizer};
use serde_json::json;

use crate::support::{Tiny, assert_close, bits, expected};

#[test]
fn models_and_tokenizers_move_between_threads() {
    fn send<T: Send>() {}
    send::<(Checkpoint, Llama, Tokenizer, LoadError)>();
}

#[test]
fn sharded_weights_load() {
    let (ids, logits) = expected("qwen3");
    assert_close(&Tiny::new("qwen3").sharded().logits(&ids), &logits);
}

#[test]
fn f32_and_f16_weights_give_the_bits_of_the_same_values_in_bf16() {
    let ids = expected("qwen2").0;
    let stored_as = |dtype| {
        let tiny = Tiny::new("qwen2").with_tensors(|tensors| {
            for tensor in tensors.values_mut() {
                *tensor = tensor.to_dtype(DType::F16)?.to_dtype(dtype)?;
            }
            Ok(())
        });
        bits(&tiny.logits(&ids))
    };
    assert!(stored_as(DType::F32) == stored_as(DType::BF16));
    assert!(stored_as(DType::F16) == stored_as(DType::BF16));
}

#[test]
fn old_spellings_and_a_byte_order_mark_are_read() {
    let (ids, logits) = expected("llama3");
    for key in ["type", "rope_type"] {
        let tiny = Tiny::new("llama3").with_config(json!({
            "rope_parameters": null, "dtype": null, "head_dim": null, "torch_dtype": "bfloat16", "rope_theta": 500_000,
            "rope_scaling": {
                key: "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                "original_max_position_embeddings": 32,
            },
        }));
        let text = std::fs::read_to_string(tiny.path("config.json")).unwrap();
        tiny.write("config.json", format!("\u{feff}{text}"));
        assert_eq!(tiny.open().unwrap().config_json(), text);
        assert_close(&tiny.logits(&ids), &logits);
    }
}

#[test]
fn a_sliding_window_that_is_switched_off_is_accepted() {
    let (ids, logits) = expected("qwen2");
    let config = json!({ "layer_types": null, "sliding_window": 8, "max_window_layers": 0 });
    assert_close(&Tiny::new("qwen2").with_config(config).logits(&ids), &logits);
}

#[test]
fn a_llama_with_biases_reads_each_of_them() {
    let (ids, logits) = expected("qwen2");
    let with_bias_on = |chosen: &str| {
        let config =
            json!({ "model_type": "llama", "architectures": null, "attention_bias": true, "mlp_bias": true });
        let tiny = Tiny::new("qwen2").with_config(config).with_tensors(|tensors| {
            for (name, weight) in tensors.clone().iter().filter(|(name, _)| name.ends_with("proj.weight")) {
                let bias = Tensor::full(f32::from(name.contains(chosen)), weight.dim(0)?, &Device::Cpu)?;
                tensors.entry(name.replace("weight", "bias")).or_insert(bias);
            }
            Ok(())
        });
        tiny.logits(&ids)
    };
    let plain = with_bias_on("nothing");
    assert_close(&plain, &logits);
    for name in ["o_proj", "gate_proj", "up_proj", "down_proj"] {
        assert!(with_bias_on(name) != plain, "{name}");
    }
}

#[test]
fn the_spec_joins_the_eos_ids_of_both_config_files() {
    let tiny = Tiny::new("llama3");
    tiny.write("generation_config.json", r#"{"eos_token_id": [7, 2, 9, 5000]}"#);
    let spec = tiny.model(1, 16).spec();
    assert_eq!((spec.vocab_size(), spec.max_seq_len(), spec.eos_token_ids()), (203, 512, &[2, 7, 9][..]));
    std::fs::remove_file(tiny.path("generation_config.json")).unwrap();
    assert_eq!(tiny.model(1, 16).spec().eos_token_ids(), [2]);
}

#[test]
fn more_eos_ids_than_a_sampler_takes_are_refused_in_either_config_file() {
    let ids = |count| json!({ "eos_token_id": Vec::from_iter(0..count) });
    let (most, cause) = (logitguard::limits::MAX_STOP_IDS, "got 1025 ids, expected at most 1024");
    Tiny::new("llama3").with_config(ids(most + 1)).assert_refused(cause);
    let tiny = Tiny::new("llama3").with_config(ids(most));
    assert_eq!(tiny.model(1, 16).spec().eos_token_ids().len(), 203);
    tiny.write("generation_config.json", ids(most + 1).to_string());
    tiny.assert_refused(cause);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let window = json!({ "layer_types": null, "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1 });
    for (config, cause) in [
        (json!({ "model_type": "gemma" }), "gemma"),
        (json!({ "architectures": ["Qwen2ForSequenceClassification"] }), "Classification"),
        (json!({ "rope_parameters": { "rope_type": "yarn", "factor": 4 } }), "yarn"),
        (json!({ "rope_scaling": { "type": "linear", "factor": 2 } }), "linear"),
        (json!({ "layer_types": ["full_attention", "sliding_attention"] }), "sliding"),
        (window, "sliding window of 8"),
        (json!({ "hidden_act": "gelu" }), "gelu"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "awq"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (json!({ "rope_interleaved": true }), "rope_interleaved"),
    ] {
        let error = Tiny::new("qwen2").with_config(config).assert_refused(cause);
        assert!(matches!(error, LoadError::Unsupported { .. }), "{error}");
    }
}

#[test]
fn absurd_config_values_are_refused_by_name() {
    for (key, value) in [
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(3)),
        ("hidden_size", json!(u64::MAX)),
        ("hidden_size", json!(null)),
        ("num_hidden_layers", json!(-1)),
        ("vocab_size", json!("many")),
        ("head_dim", json!(7)),
        ("max_position_embeddings", json!(0)),
        ("rms_norm_eps", json!(-1.0)),
        ("eos_token_id", json!("</s>")),
        ("tie_word_embeddings", json!(1)),
        ("rope_scaling", json!(4)),
    ] {
        let error = Tiny::new("llama3").with_config(json!({ key: value })).assert_refused(key);
        assert!(matches!(error, LoadError::Invalid { .. }), "{error}");
    }
    let tiny = Tiny::new("llama3");
    assert!(matches!(tiny.open().unwrap().load_model(0), Err(LoadError::Threads(_))));
    for text in ["", "[]", "{\"model_type\":"] {
        tiny.write("config.json", text);
        tiny.assert_refused("config.json is invalid");
    }
}

#[test]
fn a_damaged_weights_file_is_refused() {
    let tiny = Tiny::new("llama3");
    let whole = std::fs::read(tiny.path("model.safetensors")).unwrap();
    let overwritten = |at: usize| [&whole[..at], &[0xff; 8], &whole[at + 8..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "truncated"),
        (whole[..100].to_vec(), "truncated"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        ([&whole[..], &[0]].concat(), "too long"),
        (overwritten(0), "safetensors header"),
        (overwritten(40), "corrupt"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS"),
    ] {
        tiny.write("model.safetensors", bytes);
        tiny.assert_refused(cause);
    }
    std::fs::remove_file(tiny.path("model.safetensors")).unwrap();
    assert!(matches!(tiny.assert_refused("model.safetensors"), LoadError::Io { .. }));
}

#[test]
fn missing_misshapen_and_quantised_tensors_are_refused_by_name() {
    let with = |config| Tiny::new("qwen2").with_config(config);
    with(json!({ "tie_word_embeddings": false })).assert_refused("lm_head.weight: it is missing");
    with(json!({ "intermediate_size": 1 << 20 })).assert_refused("gate_proj.weight: its shape is [80, 48]");
    let tiny = Tiny::new("qwen2").with_tensors(|tensors| {
        tensors.insert("model.norm.weight".into(), Tensor::zeros(48, DType::U8, &Device::Cpu)?);
        Ok(())
    });
    tiny.assert_refused("U8 in model.norm.weight");
}

#[test]
fn shards_must_exist_and_stay_inside_the_folder() {
    let tiny = Tiny::new("llama3").sharded();
    std::fs::remove_file(tiny.path("b.safetensors")).unwrap();
    tiny.assert_refused("b.safetensors");
    let absolute = tiny.path("a.safetensors");
    for shard in ["../a.safetensors", absolute.to_str().unwrap(), ""] {
        tiny.write("model.safetensors.index.json", json!({ "weight_map": { "x": shard } }).to_string());
        tiny.assert_refused("not inside the folder");
    }
}

#[test]
fn a_path_that_does_not_exist_is_not_taken_for_a_hub_id() {
    for path in ["./nowhere", "../nowhere", "/no/where", "~/nowhere", "a/b/c", "nowhere", "", "src/lib.rs"] {
        assert_eq!(Checkpoint::open(path).unwrap_err().to_string(), format!("no such folder: {path}"));
    }
}

#[test]
fn a_stored_head_is_used_even_if_the_config_ties_it() {
    let (ids, tied) = (expected("llama3").0, json!({ "tie_word_embeddings": true }));
    assert_close(&Tiny::new("llama3").with_config(tied).logits(&ids), &expected("llama3").1);

    let with_head = |scale: f64| {
        Tiny::new("qwen2").with_tensors(|tensors| {
            let head = (&tensors["model.embed_tokens.weight"] * scale)?;
            tensors.insert("lm_head.weight".into(), head);
            Ok(())
        })
    };
    let plain = Tiny::new("qwen2").logits(&ids);
    assert_eq!(bits(&with_head(1.0).logits(&ids)), bits(&plain));
    let doubled = plain.iter().map(|row| row.iter().map(|it| 2.0 * it).collect()).collect();
    assert_close(&with_head(2.0).logits(&ids), &doubled);
}

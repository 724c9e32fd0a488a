//! Filters, DRY and thinking in `replay`, in `generate`'s flags, and in a model's files.

use logitguard::{FlightRecorder, Logits, Query, Sampler, SamplerConfig, SamplingParams, ThinkingMarkers};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Run, jsonl, logitguard, tiny_chat_model};

/// The tiny chat model with `<think>` as token 201 and `</think>` as token 202.
pub fn thinking_model() -> TempDir {
    let dir = tiny_chat_model();
    let path = dir.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    for (id, marker) in [(201, "<think>"), (202, "</think>")] {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"], token["special"]) = (id.into(), marker.into(), false.into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    std::fs::write(path, tokenizer.to_string()).unwrap();
    write_template(&dir, "<think>");
    dir
}

fn write_template(dir: &TempDir, end: &str) {
    let template = format!("{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}{end}");
    std::fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
}

fn generate(model: &TempDir, params: &Value, flags: &str) -> Run {
    let args = ["generate", "--model", model.path().to_str().unwrap(), "--input", "-"];
    let flags = format!("--seed 3 --max-tokens 40 --ignore-eos --allowed-token-ids 97,98,99,100,101 {flags}");
    let args = Vec::from_iter(args.into_iter().chain(flags.split_whitespace()));
    logitguard(&args, jsonl([json!({"prompt": "abc", "params": params})]))
}

fn tokens(model: &TempDir, params: &Value, flags: &str) -> Vec<u32> {
    crate::common::ids(&generate(model, params, flags).exited(0).lines()[0]["token_ids"])
}

#[test]
fn a_flag_a_key_and_the_models_default_all_have_the_same_effect() {
    let (model, none) = (thinking_model(), json!({}));
    let defaults =
        |config: &Value| std::fs::write(model.path().join("generation_config.json"), config.to_string());
    let mut seen = vec![tokens(&model, &none, "")];
    for (flags, params) in [
        ("--top-n-sigma 1", json!({"top_n_sigma": 1})),
        ("--typical-p 0.3", json!({"typical_p": 0.3})),
        ("--xtc-probability 1 --xtc-threshold 0.05", json!({"xtc_probability": 1, "xtc_threshold": 0.05})),
        (
            "--samplers xtc;temperature --xtc-probability 1 --temperature 0",
            json!({"samplers": ["xtc", "temperature"], "xtc_probability": 1, "temperature": 0}),
        ),
        ("--repetition-penalty 9 --repeat-last-n 2", json!({"repetition_penalty": 9, "repeat_last_n": 2})),
        ("--no-repeat-ngram-size 4", json!({"no_repeat_ngram_size": 4})),
        ("--dry-multiplier 5 --dry-allowed-length 1", json!({"dry_multiplier": 5, "dry_allowed_length": 1})),
        (
            "--dry-multiplier 5 --dry-allowed-length 1 --dry-sequence-breakers a --dry-sequence-breakers [[98]]",
            json!({"dry_multiplier": 5, "dry_allowed_length": 1, "dry_sequence_breakers": [[97], "b"]}),
        ),
        ("--thinking-token-budget 3", json!({"thinking_token_budget": 3})),
        (r#"--thinking-params {"top_k":1}"#, json!({"thinking_params": {"top_k": 1}})),
    ] {
        defaults(&none).unwrap();
        let expected = tokens(&model, &params, "");
        assert_eq!(tokens(&model, &none, flags), expected, "{flags}");
        defaults(&params).unwrap();
        assert_eq!(tokens(&model, &none, ""), expected, "{params}");
        assert!(!seen.contains(&expected), "{flags}");
        seen.push(expected);
    }
}

#[test]
fn markers_come_from_the_tokenizer_or_the_template_and_a_budget_closes_the_block_at_its_count() {
    let (model, none) = (thinking_model(), json!({}));
    for budget in [0, 1, 17] {
        let output =
            tokens(&model, &none, &format!("--thinking-token-budget {budget} --draft-tokens 3 --overlap"));
        let ends = Vec::from_iter((0..output.len()).filter(|&at| output[at] == 202));
        assert_eq!((ends, output.len()), (vec![budget], 40));
    }
    let looping =
        tokens(&model, &json!({"allowed_token_ids": [97]}), "--repetition-detection 1,1,3,end_thinking");
    assert_eq!(looping, [97, 97, 97, 202, 97, 97, 97]);

    let model = tiny_chat_model();
    let refused = generate(&model, &none, "--thinking-token-budget 2");
    assert!(refused.status != 0 && refused.stdout.contains("thinking_token_budget"), "{}", refused.stdout);
    write_template(&model, "[THINK]");
    let output = tokens(&model, &none, "--thinking-token-budget 2");
    assert!(output[2..10].iter().copied().eq("[/THINK]".bytes().map(u32::from)), "{output:?}");
}

#[test]
fn a_bad_flag_is_refused_by_name() {
    let model = thinking_model();
    for (flags, named) in [
        ("--samplers top_k,typo", "typo"),
        ("--samplers top_k,top_k", "top_k twice"),
        ("--dry-base 0.5", "dry_base"),
        (r#"--thinking-params {"seed":1}"#, "seed"),
        ("--repetition-detection 1,2,3,typo", "typo"),
    ] {
        let refused = generate(&model, &json!({}), flags).exited(2).stderr;
        assert!(refused.contains(named), "{refused}");
    }
}

#[test]
fn a_case_and_an_incident_carry_their_markers() {
    let case = json!({"logits": [9, 0, 0], "params": {"thinking_token_budget": 0}, "prompt_token_ids": [1]});
    let mut marked = case.clone();
    marked["thinking"] = json!({"start": [1], "end": [2]});
    let lines = logitguard(&["replay", "-"], jsonl([case, marked])).exited(1).lines();
    assert!(lines[0]["error"]["message"].as_str().unwrap().contains("thinking_token_budget"));
    assert_eq!(lines[1]["token"], 2);

    let folder = tempfile::tempdir().unwrap();
    let config = SamplerConfig::new(2)
        .with_keep_faulted_rows(true)
        .with_thinking_markers(ThinkingMarkers::new([0], [1]));
    let params = SamplingParams::new().with_thinking_token_budget(5).with_no_repeat_ngram_size(1);
    let outcome = Sampler::cpu(config)
        .unwrap()
        .sample(Logits::new(&[0.0f32; 2], 2).unwrap(), Query::new(&params, &[1, 0], 0));
    let path =
        FlightRecorder::new(folder.path(), 1 << 20).unwrap().record(outcome.unwrap().incident().unwrap());
    let lines = logitguard(&["replay", path.unwrap().to_str().unwrap()], "").exited(1).lines();
    assert_eq!(lines[0]["error"]["code"], "no_candidates");
}

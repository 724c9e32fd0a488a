//! `--backend cuda` prints what `--backend cpu` prints.

use serde_json::json;

use crate::common::cuda::Device;
use crate::{data, jsonl, logitguard};

#[track_caller]
fn assert_prints_as_on_the_cpu(args: &[&str], stdin: &str, status: i32) {
    let [cpu, cuda] = ["cpu", "cuda"]
        .map(|backend| logitguard(&[args, &["--backend", backend]].concat(), stdin).exited(status));
    assert!(!cpu.stdout.trim().is_empty());
    assert_eq!(cuda.stdout, cpu.stdout, "{args:?}");
}

#[test]
fn the_vectors_replay_as_on_the_cpu() {
    let Some(_device) = Device::open() else { return };
    for (file, status) in [("sampling.jsonl", 0), ("sampling-edges.jsonl", 1)] {
        assert_prints_as_on_the_cpu(&["replay", &data(file)], "", status);
    }
}

#[test]
fn a_tiny_model_generates_as_on_the_cpu_with_drafts_overlap_and_a_fault() {
    let Some(_device) = Device::open() else { return };
    let input = jsonl((0..3u32).map(|seed| {
        // The prompt repeats itself and the output keeps to its ids, so that lookup finds drafts.
        let prompt: Vec<_> = (0..9 + 7 * seed).map(|position| 3 + (seed + position) % 3).collect();
        let params = json!({
            "seed": seed, "max_tokens": 8 + 2 * seed, "logprobs": 2, "top_p": 0.9,
            "repetition_penalty": 1.1, "allowed_token_ids": [3, 4, 5],
        });
        json!({"prompt_token_ids": prompt, "params": params})
    }));
    let model = data("tiny-models/llama3");
    for (flags, status) in [
        (&["--draft-tokens", "3"][..], 0),
        (&["--overlap"], 0),
        (&["--draft-tokens", "3", "--overlap"], 0),
        (&["--overlap", "--inject", "nan@3"], 1),
    ] {
        let args = ["generate", "--model", &model, "--input", "-", "--json", "--max-batch", "2"];
        assert_prints_as_on_the_cpu(&[&args, flags].concat(), &input, status);
    }
}

#[test]
fn the_real_model_answers_a_seeded_prompt_as_on_the_cpu() {
    let Some(_device) = Device::open() else { return };
    let sky = "Why is the sky blue?";
    // The answer repeats the prompt, so that lookup finds drafts.
    let echo = "Repeat this exactly: one two three four five six seven eight";
    for (prompt, flags) in [
        (sky, &["--top-p", "0.9"][..]),
        (sky, &["--top-p", "0.9", "--top-k", "50"]),
        (echo, &["--temperature", "0.3", "--draft-tokens", "3"]),
    ] {
        let args = ["generate", prompt, "--seed", "1", "--max-tokens", "8"];
        assert_prints_as_on_the_cpu(&[&args, flags].concat(), "", 0);
    }
}

#[test]
fn every_vector_gives_the_same_line_in_shards_on_the_device() {
    let Some(_) = crate::common::cuda::Device::open() else { return };
    crate::replay::replay_in_shards("cuda", &["3"]);
}

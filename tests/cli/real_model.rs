//! `generate` on SmolLM2-135M-Instruct, which is downloaded once. Without it these tests fail.

use serde_json::json;

use crate::common::read_jsonl;
use crate::{jsonl, logitguard};

#[test]
fn greedy_answers_match_transformers_alone_and_as_one_batch() {
    let cases = read_jsonl("greedy.jsonl");
    let params = json!({"temperature": 0, "max_tokens": 32, "logprobs": 0});
    let input = jsonl(cases.iter().map(|case| json!({"prompt": case["prompt"], "params": params})));
    let batched = logitguard(&["generate", "--input", "-", "--json"], &input).exited(0);
    let alone = logitguard(&["generate", "--input", "-", "--json", "--max-batch", "1"], &input).exited(0);
    assert_eq!(alone.stdout.lines().count(), cases.len());
    for ((alone, batched), case) in alone.lines().iter().zip(batched.lines()).zip(&cases) {
        assert_eq!((&alone["token_ids"], &alone["logprobs"]), (&batched["token_ids"], &batched["logprobs"]));
        for key in ["prompt_token_ids", "token_ids", "text"] {
            assert_eq!(alone[key], case[key]);
        }
        for (index, expected) in case["logprobs"].as_array().unwrap().iter().enumerate() {
            assert!((alone["logprobs"][index].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 2e-3);
        }
    }
}

#[test]
fn no_engine_setting_changes_a_seeded_token_or_a_logprob_bit() {
    let prompts = read_jsonl("greedy.jsonl");
    let input = jsonl((0..14).map(|seed| {
        let mut params = json!({"seed": seed, "max_tokens": 20, "logprobs": 0, "ignore_eos": true});
        let (key, value) =
            [("top_p", json!(0.9)), ("top_k", json!(40)), ("presence_penalty", json!(0.5))][seed % 3].clone();
        params[key] = value;
        json!({"prompt": prompts[seed % prompts.len()]["prompt"], "params": params})
    }));
    let run = |flags: &[&str]| {
        logitguard(&[&["generate", "--input", "-", "--json"], flags].concat(), &input).exited(0)
    };
    let expected = run(&["--max-batch", "14", "--threads", "2"]);
    assert!(expected.lines().iter().all(|line| line["logprobs"].as_array().unwrap().len() == 20));
    assert_eq!(expected.lines().len(), 14);
    for flags in [
        &["--max-batch", "1"][..],
        &["--threads", "1"],
        &["--kv-tokens", "320"],
        &["--draft-tokens", "3"],
        &["--overlap"],
    ] {
        let run = run(flags);
        assert_eq!(run.stdout, expected.stdout, "{flags:?}");
        assert_eq!(run.stderr.contains("pauses: "), flags[0] == "--kv-tokens", "{}", run.stderr);
    }
}

#[test]
fn stop_strings_cut_where_vllm_cuts_with_and_without_drafts() {
    let cases = read_jsonl("stop-strings.jsonl");
    let input =
        jsonl(cases.iter().map(|case| json!({"prompt": case["prompt"], "params": {"stop": case["stop"]}})));
    for flags in [&[][..], &["--draft-tokens", "3", "--overlap"]] {
        let args =
            [&["generate", "--input", "-", "--temperature", "0", "--max-tokens", "32"], flags].concat();
        let lines = logitguard(&args, &input).exited(0).lines();
        assert_eq!(lines.len(), cases.len());
        for (line, case) in lines.iter().zip(&cases) {
            assert_eq!((&line["text"], &line["stop_reason"]), (&case["text"], &case["stop_reason"]));
            assert_eq!(line["token_ids"].as_array().unwrap().len(), case["completion_tokens"]);
        }
    }
}

#[test]
fn a_prompt_that_loops_under_greedy_stops_looping_with_dry() {
    let request = |dry_multiplier| {
        let rule = json!({"max_pattern_size": 16, "min_count": 4});
        // The loop is of short lines, across which the default breakers would let it go on.
        let params = json!({"dry_multiplier": dry_multiplier, "dry_sequence_breakers": [], "repetition_detection": rule});
        json!({"prompt": "Write a song about rain with many choruses.", "params": params})
    };
    let args = ["generate", "--input", "-", "--temperature", "0", "--max-tokens", "100", "--ignore-eos"];
    let lines = logitguard(&args, jsonl([0.0, 0.8].map(request))).exited(0).lines();
    assert_eq!([0, 1].map(|at| lines[at]["finish_reason"].clone()), ["repetition", "length"], "{lines:?}");
}

#[test]
fn the_answer_streams_to_stdout_and_the_speed_to_stderr() {
    let case = &read_jsonl("greedy.jsonl")[0];
    let run = logitguard(&["generate", case["prompt"].as_str().unwrap(), "--temperature", "0"], "").exited(0);
    assert_eq!(run.stdout.trim_end(), case["text"]);
    assert!(run.stderr.contains("tokens/s") && run.stderr.contains("sampler"), "{}", run.stderr);
}

#[test]
fn an_injected_nan_exits_1_and_is_named() {
    let run =
        logitguard(&["generate", "Why is the sky blue?", "--seed", "1", "--inject", "nan@3"], "").exited(1);
    assert!(run.stderr.contains("nan_logits"), "{}", run.stderr);
}

//! `generate` on a tiny model, which has no tokenizer.

use serde_json::{Value, json};

use crate::{Run, data, jsonl, logitguard, tiny_model_copy};

fn generate(requests: impl IntoIterator<Item = Value>, flags: &[&str]) -> Run {
    let model = data("tiny-models/llama3");
    logitguard(&[&["generate", "--model", &model, "--input", "-", "--json"], flags].concat(), jsonl(requests))
}

fn requests(count: u32) -> Vec<Value> {
    let request = |seed: u32| {
        let prompt: Vec<_> = (0..5 + 7 * seed).map(|position| 3 + (seed + position) % 9).collect();
        json!({"prompt_token_ids": prompt, "params": {"seed": seed, "max_tokens": 24, "ignore_eos": true, "logprobs": 2}})
    };
    (0..count).map(request).collect()
}

#[test]
fn no_engine_flag_changes_a_token_or_a_logprob() {
    let expected =
        generate(requests(7), &["--max-batch", "1", "--threads", "1", "--backend", "reference"]).exited(0);
    assert!(expected.lines().iter().all(|line| line["token_ids"].as_array().unwrap().len() == 24));
    for flags in [&["--threads", "2"][..], &["--kv-tokens", "96"], &["--draft-tokens", "3"], &["--overlap"]] {
        assert_eq!(generate(requests(7), flags).exited(0).stdout, expected.stdout, "{flags:?}");
    }
}

#[test]
fn the_models_defaults_stand_in_for_what_a_request_and_the_flags_leave_out() {
    let dir = tiny_model_copy();
    let run = |config: Value, params: Value, flags: &[&str]| {
        std::fs::write(dir.path().join("generation_config.json"), config.to_string()).unwrap();
        let args = [
            "generate",
            "--model",
            dir.path().to_str().unwrap(),
            "--input",
            "-",
            "--seed",
            "3",
            "--max-tokens",
            "30",
        ];
        logitguard(&[&args, flags].concat(), jsonl([json!({"prompt_token_ids": [5, 6], "params": params})]))
    };
    let tokens =
        |config, params, flags: &[&str]| run(config, params, flags).exited(0).lines()[0]["token_ids"].clone();
    let defaults =
        || json!({"temperature": 0.6, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5});
    let (neutral, expected) = (tokens(json!({}), json!({}), &[]), tokens(json!({}), defaults(), &[]));
    assert_ne!(neutral, expected);
    assert_eq!(tokens(defaults(), json!({"top_k": null, "seed": null, "max_tokens": null}), &[]), expected);
    assert_eq!(tokens(defaults(), json!({}), &["--no-sampling-defaults"]), neutral);
    let off = json!({"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1});
    assert_eq!(tokens(defaults(), off, &["--temperature", "1"]), neutral);

    let greedy = tokens(json!({}), json!({"temperature": 0}), &[]);
    assert_eq!(tokens(json!({"do_sample": false, "temperature": 0.9}), json!({}), &[]), greedy);
    assert_eq!(tokens(json!({"eos_token_id": [neutral[0]]}), json!({}), &[]), json!([neutral[0]]));

    for (name, bad) in
        [("top_p", json!(1.5)), ("top_k", json!(2.5)), ("temperature", json!("hot")), ("do_sample", json!(1))]
    {
        let refused = run(json!({name: bad}), json!({}), &[]).exited(2).stderr;
        assert!(refused.contains(&format!("generation_config.json: got {name} = {bad}")), "{refused}");
        assert_eq!(tokens(json!({name: bad}), json!({}), &["--no-sampling-defaults"]), neutral);
    }
}

#[test]
fn an_injected_fault_fails_only_the_request_that_it_hit() {
    let clean = generate(requests(3), &[]).exited(0).lines();
    for (fault, code) in [("nan@3", "nan_logits"), ("inf@3", "inf_logits")] {
        let hit = generate(requests(3), &["--inject", fault]).exited(1).lines();
        assert_eq!(hit[0]["error"]["code"], code);
        assert_eq!((&hit[0]["token_ids"], &hit[0]["text"]), (&json!([]), &json!("")));
        assert_eq!(hit[1..], clean[1..]);
    }
}

#[test]
fn a_declared_token_that_sticks_fails_the_request() {
    let request = [json!({"prompt_token_ids": [5], "params": {"max_tokens": 30}})];
    assert_eq!(
        generate(request.clone(), &["--inject", "stuck=9@1+"]).exited(0).lines()[0]["finish_reason"],
        "length"
    );
    let run =
        generate(request, &["--inject", "stuck=9@1+", "--degenerate-token", "8", "--degenerate-token", "9"]);
    assert_eq!(run.exited(1).lines()[0]["error"]["code"], "degenerate_run");
}

#[test]
fn a_refused_request_names_its_cause_and_the_others_go_on() {
    let refused = [
        (json!({"prompt_token_ids": [5], "params": {"top_q": 1}}), "top_q"),
        (json!({"prompt_token_ids": [5], "params": {"top_p": 2}}), "top_p"),
        (json!({"prompt_token_ids": [5], "params": {"stop": 5}}), "params.stop"),
        (json!({"prompt_token_ids": [203]}), "token id 203"),
        (json!({"prompt_token_ids": vec![5; 512]}), "context of 512"),
        (json!({"prompt_token_ids": []}), "prompt"),
        (json!({"prompt": "hello"}), "tokenizer"),
        (json!({"id": 4}), "neither"),
    ];
    let all = refused.iter().map(|(request, _)| request.clone()).chain(requests(1));
    let lines = generate(all, &[]).exited(1).lines();
    for (line, (_, cause)) in lines.iter().zip(&refused) {
        assert_eq!(line["error"]["code"], "invalid_request");
        assert!(line["error"]["message"].as_str().unwrap().contains(cause), "{line}");
    }
    assert_eq!(lines[refused.len()]["finish_reason"], "length");
}

#[test]
fn flags_are_the_defaults_of_each_line() {
    let lines = [
        json!({"prompt_token_ids": [5]}),
        json!({"prompt_token_ids": [5], "params": {"max_tokens": 1, "n": 2}}),
    ];
    let flags =
        ["--max-tokens", "3", "--allowed-token-ids", "7,8", "--logit-bias", "8=100", "--stop-words", "8,8"];
    let lines = generate(lines, &flags).exited(0).lines();
    assert_eq!((&lines[0]["token_ids"], &lines[0]["stop_reason"]), (&json!([8, 8]), &json!([8, 8])));
    assert_eq!(lines[1]["choices"][1]["token_ids"], json!([8]));
}

#[test]
fn bad_usage_exits_2_with_its_cause() {
    for (args, cause) in [
        (&["hi", "--top-p", "2"][..], "top_p"),
        (&["hi", "--temperature", "nan"], "finite"),
        (&["hi", "--inject", "nan"], "KIND@N"),
        (&["hi", "--model", "./no/such/model"], "no such folder"),
        (&["--input", "no-such-file"], "no-such-file"),
        (&[], "give a prompt"),
    ] {
        let run = logitguard(&[&["generate"], args].concat(), "").exited(2);
        assert!(run.stderr.contains(cause) && run.stdout.is_empty(), "{}", run.stderr);
    }
}

#[test]
fn each_flag_means_what_its_key_means() {
    let run = |params: Value, flags: &str| {
        let flags = format!("{flags} --max-tokens=40");
        let mut request = json!({"prompt_token_ids": [5, 6], "params": params});
        request["params"]["seed"] = json!(u64::MAX - 1);
        generate([request], &flags.split_whitespace().collect::<Vec<_>>()).exited(0).stdout
    };
    let plain = run(json!({}), "");
    let only = |params: Value| {
        let mut base = json!({"allowed_token_ids": [7, 8]});
        base.as_object_mut().unwrap().extend(params.as_object().unwrap().clone());
        base
    };
    for (params, flags) in [
        (json!({"temperature": 0.05, "top_k": -1}), "--temperature .05 --top-k -1"),
        (json!({"top_k": 2, "presence_penalty": -1.5}), "--top-k 2 --presence-penalty -1.5"),
        (json!({"logprobs": 1, "logprobs_mode": "processed"}), "--logprobs 1 --logprobs-mode processed"),
        (json!({"logit_bias": {"7": 99, "8": 99.5}}), "--logit-bias 7=-1,8:99.5 --logit-bias 7=99"),
        (only(json!({"stop_token_ids": [9, 8]})), "--allowed-token-ids 7,8 --stop-token-ids 9,8"),
        (
            only(json!({"bad_words": [[7, 7], [8, 8]]})),
            "--allowed-token-ids 7,8 --bad-words 7,7 --bad-word 8,8",
        ),
        (
            only(json!({"stop_words": [[7, 8]]})),
            "--allowed-token-ids 7 --allowed-token-ids 8 --stop-word 7,8",
        ),
        (
            only(json!({"stop_words": [[7]], "ignore_eos": true})),
            "--allowed-token-ids 7,8 --ignore-eos --stop-words 7",
        ),
        (
            only(
                json!({"repetition_detection": {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 3}}),
            ),
            "--allowed-token-ids 7,8 --repetition-detection 1,2,3",
        ),
    ] {
        let expected = run(params, "");
        assert_ne!(expected, plain, "{flags}");
        assert_eq!(run(json!({}), flags), expected, "{flags}");
    }
    let help = logitguard(&["generate", "--help"], "").exited(0).stdout;
    for (key, _) in logitguard::SamplingParams::keys() {
        assert!(help.contains(&format!("--{}", key.replace('_', "-"))), "{key}");
    }
    for (flag, cause) in [("--top-p=nan", "--top-p"), ("--top-k=few", "top_k"), ("--seed=-1", "seed")] {
        assert!(generate(requests(1), &[flag]).exited(2).stderr.contains(cause), "{flag}");
    }
}

//! The sampling fields of vLLM, SGLang and llama.cpp: each is honoured or refused by name.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, request};

#[test]
fn a_field_that_is_not_honoured_is_refused_unless_it_is_neutral() {
    let server = Server::start(&[]);
    let on_and_off = json!({
        "watermarking": [true, false],
        "use_beam_search": [true, false], "length_penalty": [2, 1.0], "vllm_xargs": [{"a": 1}, {}],
        "stop_regex": ["a+", []], "custom_logit_processor": ["f", null], "custom_params": [{"a": 1}, {}],
        "sampling_params": [{"top_k": 1}, {}], "input_ids": [[7], null], "lora_path": ["a", null],
        "return_sampling_mask": [true, false], "regex": ["a+", null],
        "dynatemp_range": [0.5, 0.0], "min_keep": [5, 0], "mirostat": [2, 0], "adaptive_target": [0.5, -1],
        "n_probs": [3, 0], "post_sampling_probs": [true, false], "n_indent": [4, 0],
        "t_max_predict_ms": [50, -1], "reasoning_budget_message": ["a", ""], "lora": [[{"id": 0}], []],
    });
    for route in ROUTES {
        for (name, values) in on_and_off.as_object().unwrap() {
            let post = |value: &Value| server.post(route, &request(route, 1, json!({name: value})));
            assert!(post(&values[0]).failed(400, "unsupported").body.contains(name), "{name}");
            assert_eq!(post(&values[1]).status, 200, "{name}");
        }
    }
}

#[test]
fn a_field_that_tunes_a_feature_passes_while_the_feature_is_off() {
    let server = Server::start(&[]);
    let post = |extra| server.post(CHAT, &request(CHAT, 1, extra));
    let idle = json!({"repeat_last_n": 64, "dynatemp_exponent": 1, "mirostat_tau": 5, "dry_base": 1.75});
    assert_eq!([post(idle).status, post(json!({"thinking_token_budget": -1})).status], [200; 2]);
}

#[test]
fn every_route_takes_the_filters_under_their_clients_names() {
    let model = crate::filters::thinking_model();
    let server = Server::start_model(model.path().to_str().unwrap(), &[]);
    for route in ROUTES {
        let text = |mut extra: Value| {
            extra["allowed_token_ids"] = json!([97, 98, 99, 100, 101]);
            if route == COMPLETIONS {
                extra["prompt"] = "hello<think>".into();
            }
            let reply = server.post(route, &request(route, 30, extra)).json();
            let places = [
                "/choices/0/text",
                "/choices/0/message/content",
                "/output/0/content/0/text",
                "/content/0/text",
            ];
            places.iter().find_map(|place| reply.pointer(place)?.as_str()).unwrap().to_owned()
        };
        let mut seen = vec![text(json!({}))];
        for fields in [
            json!({"top_n_sigma": 1}),
            json!({"typ_p": 0.3}),
            json!({"draw": "gumbel"}),
            json!({"xtc_probability": 1, "xtc_threshold": 0.05}),
            json!({"xtc_probability": 1, "temperature": 0, "samplers": ["penalties", "dry", "typ_p", "xtc", "temperature"]}),
            json!({"repeat_penalty": 9, "repeat_last_n": 2}),
            json!({"no_repeat_ngram_size": 3}),
            json!({"dry_multiplier": 5, "dry_allowed_length": 1}),
            json!({"dry_multiplier": 5, "dry_allowed_length": 1, "dry_sequence_breakers": ["a", "b"]}),
            json!({"thinking_params": {"top_k": 1}}),
        ] {
            let text = text(fields.clone());
            assert!(!seen.contains(&text), "{fields} on {route}");
            seen.push(text);
        }
        for name in ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"] {
            assert_eq!(text(json!({name: 7})).find("</think>"), Some(7), "{name} on {route}");
        }
    }
}

#[test]
fn a_bad_filter_is_refused_by_name() {
    let server = Server::start(&[]);
    for (name, value) in [
        ("samplers", json!(["top_k", "typo"])),
        ("samplers", json!(["top_k", "top_k"])),
        ("typical_p", json!(1.5)),
        ("draw", json!("typo")),
        ("dry_base", json!(0.5)),
        ("dry_sequence_breakers", json!([""])),
        ("dry_sequence_breakers", json!([[9999]])),
        ("thinking_token_budget", json!(9)),
        ("thinking_params", json!({"typo": 1})),
    ] {
        let reply = server.post(CHAT, &request(CHAT, 1, json!({name: value, "dry_multiplier": 1})));
        assert!(reply.failed(400, "invalid_request").body.contains(name), "{name}");
    }
}

#[test]
fn every_name_for_the_length_is_honoured_on_every_route() {
    let server = Server::start(&[]);
    for route in ROUTES {
        let tokens = |extra| {
            let usage = &server.post(route, &request(route, 9, extra)).json()["usage"];
            usage["completion_tokens"].as_u64().or(usage["output_tokens"].as_u64())
        };
        for name in ["n_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"] {
            let mut extra = json!({"max_tokens": null, "max_output_tokens": null});
            extra[name] = 3.into();
            assert_eq!(tokens(extra), Some(3), "{name} on {route}");
        }
        assert_eq!([tokens(json!({"n_predict": -1})), tokens(json!({"n_predict": 9}))], [Some(9); 2]);
        let both = server.post(route, &request(route, 9, json!({"n_predict": 3})));
        assert!(both.failed(400, "invalid_request").body.contains("n_predict"));
    }
}

#[test]
fn another_name_gives_the_same_answer_as_ours() {
    let server = Server::start(&[]);
    let choices = |name: &str, value: &Value| {
        let mut extra = json!({"stop": "a", "allowed_token_ids": [97, 98, 99], "ignore_eos": false});
        (extra["seed"], extra["temperature"]) =
            (if name.ends_with("seed") { json!(null) } else { json!(7) }, json!(9));
        extra[name] = value.clone();
        server.post(COMPLETIONS, &request(COMPLETIONS, 60, extra)).json()["choices"].clone()
    };
    for (alias, name, value) in [
        ("min_new_tokens", "min_tokens", json!(50)),
        ("n_cmpl", "n", json!(2)),
        ("no_stop_trim", "include_stop_str_in_output", json!(true)),
        ("return_tokens", "return_token_ids", json!(true)),
        ("sampling_seed", "seed", json!(8)),
    ] {
        assert_eq!(choices(alias, &value), choices(name, &value), "{alias}");
        assert_ne!(choices(alias, &value), choices("user", &value), "{alias}");
    }
}

#[test]
fn an_output_that_a_route_has_no_place_for_is_refused() {
    let server = Server::start(&[]);
    for (route, name, on, off) in [
        (COMPLETIONS, "top_logprobs", json!(3), json!(0)),
        (MESSAGES, "top_logprobs", json!(3), json!(0)),
        (MESSAGES, "return_token_ids", json!(true), json!(false)),
        (RESPONSES, "return_token_ids", json!(true), json!(false)),
    ] {
        server.post(route, &request(route, 1, json!({name: on}))).failed(400, "unsupported");
        assert_eq!(server.post(route, &request(route, 1, json!({name: off}))).status, 200);
    }
}

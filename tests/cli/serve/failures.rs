//! Requests that are refused, and generations that fail.

use serde_json::{Value, json};

use super::client::Reply;
use super::{
    CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, binary, eventually, request, text_model,
};

#[track_caller]
fn assert_fails(server: &Server, route: &str, mut body: Value, streamed: bool, code: &str, retry: bool) {
    body["stream"] = streamed.into();
    let reply = server.post(route, &body);
    let kind = if route == MESSAGES { "api_error" } else { "server_error" };
    if !streamed {
        let reply = reply.failed(500, code);
        assert!(reply.head.contains(&format!("x-should-retry: {retry}")), "{reply:?}");
        assert_eq!(reply.json()["error"]["type"], kind);
        return assert!(reply.json().as_object().unwrap().keys().all(|key| key == "error" || key == "type"));
    }
    let mut events = reply.events();
    match route {
        MESSAGES => {}
        RESPONSES => {
            assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
            let failed = events.pop().unwrap();
            assert_eq!(failed["type"], "response.failed");
            assert_eq!(failed["response"]["output"], json!([]));
            assert_eq!(failed["response"]["id"], events[0]["response"]["id"]);
        }
        _ => assert_eq!(events.pop().unwrap(), "[DONE]"),
    }
    let error = &events.pop().unwrap()["error"];
    assert_eq!([&error["code"], &error["type"]], [code, kind]);
    for event in events {
        let name = event["type"].as_str().unwrap_or_default();
        assert!(!name.ends_with(".done") && !name.ends_with("_stop"), "{event}");
        assert!(event["choices"][0]["finish_reason"].is_null(), "{event}");
    }
}

#[test]
fn a_nan_row_fails_only_its_request_on_every_route() {
    for route in ROUTES {
        for streamed in [false, true] {
            let server = Server::start(&["--inject", "nan@4"]);
            assert_fails(&server, route, request(route, 9, json!({})), streamed, "nan_logits", true);
            assert_eq!(server.post(route, &request(route, 9, json!({}))).status, 200);
        }
    }
}

#[test]
fn a_run_that_the_client_forces_fails_and_is_not_worth_a_retry() {
    let server = Server::start(&["--degenerate-token", "33", "--pin-degenerate"]);
    for route in ROUTES {
        for streamed in [false, true] {
            let body = request(route, 40, json!({"logit_bias": {"33": 100}}));
            assert_fails(&server, route, body, streamed, "degenerate_run", false);
        }
    }
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn an_unhealthy_engine_refuses_everything_and_a_reset_cannot_hide_it() {
    let server = Server::start(&["--inject", "nan@2+"]);
    assert_eq!(server.get("/health").json(), json!({"status": "healthy", "reason": null}));
    assert!(server.post(CHAT, &request(CHAT, 9, json!({}))).status >= 500);
    eventually(|| server.get("/health").status == 503);
    server.post("/health/reset", &json!({})).failed(503, "unhealthy");
    assert_eq!(server.get("/health").json()["status"], "unhealthy");
    for route in ROUTES {
        server.post(route, &request(route, 9, json!({"stream": true}))).failed(503, "unhealthy");
    }
}

#[test]
fn a_400_names_what_is_wrong_or_unsupported() {
    let server = Server::start(&[]);
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (route, extra, named) in [
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools"),
        (CHAT, json!({"response_format": {"type": "json_object"}}), "response_format"),
        (CHAT, json!({"messages": image}), "image_url"),
        (CHAT, json!({"messages": [7]}), "messages[0]"),
        (CHAT, json!({"temperature": "hot"}), "temperature"),
        (CHAT, json!({"top_p": 2, "stream": true}), "top_p"),
        (CHAT, json!({"n": 0}), "invalid n"),
        (COMPLETIONS, json!({"suffix": "x"}), "suffix"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
        (COMPLETIONS, json!({"prompt": "x".repeat(600)}), "context_length_exceeded"),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (RESPONSES, json!({"text": {"format": {"type": "json_schema"}}}), "text.format"),
        (MESSAGES, json!({"thinking": {"type": "enabled"}}), "thinking"),
        (MESSAGES, json!({"messages": [{"role": "assistant", "content": "So"}]}), "prefill"),
        (MESSAGES, json!({"max_tokens": null}), "max_tokens"),
    ] {
        let reply = server.post(route, &request(route, 4, extra));
        assert!(reply.status == 400 && reply.body.contains(named), "{named}: {reply:?}");
        assert!(reply.head.contains("x-should-retry: false"));
    }
    for body in ["", "{", "[]", &"[".repeat(10_000)] {
        Reply::read(server.send("POST", CHAT, "", body)).failed(400, "invalid_request");
    }
}

#[test]
fn a_wrong_model_route_or_method_is_refused() {
    let server = Server::start(&[]);
    for route in ROUTES {
        server.post(route, &request(route, 4, json!({"model": "other"}))).failed(404, "model_not_found");
        server.get(route).failed(405, "method_not_allowed");
    }
    server.get("/v1/embeddings").failed(404, "not_found");
}

#[test]
fn a_key_guards_all_but_the_health_check() {
    let server = Server::start(&["--api-key", "sesame"]);
    let with = |header: &str| Reply::read(server.send("GET", "/v1/models", &format!("{header}\r\n"), ""));
    assert_eq!([with("authorization: Bearer sesame").status, with("x-api-key: sesame").status], [200, 200]);
    for wrong in ["x-api-key: sesam", "x-api-key: sesamesesame", "x-api-key:", "authorization: sesame"] {
        with(wrong).failed(401, "invalid_api_key");
    }
    for route in ROUTES.into_iter().chain(["/health/reset", "/metrics"]) {
        server.post(route, &json!({})).failed(401, "invalid_api_key");
    }
    assert_eq!(server.get("/health").status, 200);
    assert_eq!(Reply::read(server.send("POST", "/health/reset", "x-api-key: sesame\r\n", "")).status, 200);
}

#[test]
fn a_key_from_a_file_of_secrets_is_the_same_key() {
    for saved in ["sesame\n", "sesame\r\n", "\u{feff}sesame \n\n"] {
        let server = Server::spawn(binary(None).env("LOGITGUARD_API_KEY", saved), text_model(), &[]);
        assert_eq!(Reply::read(server.send("GET", "/v1/models", "x-api-key: sesame\r\n", "")).status, 200);
        server.get("/v1/models").failed(401, "invalid_api_key");
    }
}

#[test]
fn a_key_that_no_client_could_send_stops_the_start_and_is_not_printed() {
    for (saved, named) in
        [("", "api-key"), ("\n", "blank"), (" \r\n", "blank"), ("open\nsesame", "line break")]
    {
        let mut command = binary(None);
        // A model that is missing, so that no server starts if the key is let through.
        command.env("LOGITGUARD_API_KEY", saved).args(["serve", "--model"]).arg(crate::data("stored"));
        let output = command.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && log.contains(named) && !log.contains("sesame"), "{log}");
    }
}

#[test]
fn too_many_bad_words_are_counted_as_they_were_given() {
    let server = Server::start(&[]);
    let post = |words: Value| server.post(CHAT, &request(CHAT, 1, json!({"bad_words": words})));
    assert_eq!([post(json!(vec!["ab"; 2048])).status, post(json!(vec![[7, 8]; 4096])).status], [200; 2]);
    for (words, count) in [(json!(vec!["ab"; 2049]), "got 2049"), (json!(vec![[7, 8]; 4097]), "got 4097")] {
        let body = post(words).failed(400, "invalid_request").body;
        assert!(body.contains(count) && !body.contains("4098"), "{body}");
    }
}

#[test]
fn a_large_body_is_refused_whether_or_not_its_length_is_declared() {
    let server = Server::start(&["--max-body-bytes", "256"]);
    let reply =
        server.post(MESSAGES, &json!({"system": "x".repeat(8 << 20)})).failed(413, "request_too_large");
    assert_eq!(reply.json()["error"]["type"], "request_too_large");
    let chunks = format!("64\r\n{}\r\n", " ".repeat(100)).repeat(3);
    let chunked = format!("POST {CHAT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
    Reply::read(server.send_raw(&chunked)).failed(413, "request_too_large");
}

#[test]
fn a_long_list_is_not_copied_for_many_sequences() {
    let server = Server::start(&["--max-body-bytes", "4096"]);
    for (name, list) in [
        ("stop", json!("x".repeat(100))),
        ("stop_sequences", json!(vec!["x"; 50])),
        ("stop_words", json!([vec![7; 100]])),
        ("bad_words", json!([vec![7; 100]])),
        ("stop_token_ids", json!(vec![7; 100])),
        ("allowed_token_ids", json!(vec![7; 100])),
        ("logit_bias", (0..100).map(|id| (id.to_string(), 1)).collect()),
    ] {
        let post = |route, n| server.post(route, &request(route, 1, json!({name: list, "n": n})));
        for route in [CHAT, COMPLETIONS] {
            assert_eq!(post(route, 41).status, 200, "{name}");
            assert!(post(route, 42).failed(400, "invalid_request").body.contains("at most 41"), "{name}");
        }
        let prompts = request(COMPLETIONS, 1, json!({name: list, "prompt": vec!["a"; 21], "n": 2}));
        server.post(COMPLETIONS, &prompts).failed(400, "invalid_request");
    }
}

#[test]
fn the_logprobs_of_a_long_prompt_are_not_repeated_for_many_choices() {
    let server = Server::start(&["--max-body-bytes", "4096"]);
    for asked in [json!({"prompt_logprobs": 3}), json!({"echo": true, "logprobs": 3})] {
        let post = |tokens, n: usize| {
            let mut body = request(COMPLETIONS, 1, asked.clone());
            (body["prompt"], body["n"]) = (vec![7; tokens].into(), n.into());
            server.post(COMPLETIONS, &body)
        };
        assert_eq!([post(400, 1).status, post(32, 3).status], [200; 2]);
        assert!(post(32, 4).failed(400, "invalid_request").body.contains("at most 3"));
    }
}

//! Large replies and large bodies, under a cap on the server's memory. The caps on time are many times what is
//! needed, and catch only a cost of the wrong order.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::client::{Reply, is_waiting};
use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, binary, request, text_model};

const LARGE: usize = 1_900_000;

/// A server whose allocations fail past 768 MiB.
fn capped(model: tempfile::TempDir, flags: &[&str]) -> Server {
    Server::spawn(&mut binary(Some("-d 786432")), model, flags)
}

fn with_context(tokens: usize) -> tempfile::TempDir {
    let model = text_model();
    let path = model.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["max_position_embeddings"] = tokens.into();
    std::fs::remove_file(&path).unwrap();
    std::fs::write(path, config.to_string()).unwrap();
    model
}

fn peak_memory(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn with(mut body: Value, extra: Value) -> Value {
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

/// A request with this prompt.
fn asking(route: &str, text: &str) -> Value {
    let prompt = match route {
        COMPLETIONS => json!({"prompt": text}),
        RESPONSES => json!({"input": text}),
        _ => json!({"messages": [{"role": "user", "content": text}]}),
    };
    request(route, 1, prompt)
}

fn logprobs(route: &str, top: usize) -> Value {
    match route {
        CHAT => json!({"logprobs": true, "top_logprobs": top}),
        COMPLETIONS => json!({"logprobs": top}),
        RESPONSES => json!({"top_logprobs": top}),
        _ => json!({}),
    }
}

#[test]
fn a_reply_costs_at_most_three_times_its_size() {
    let long = "a".repeat(500);
    for (route, body) in [
        (CHAT, request(CHAT, 1, with(logprobs(CHAT, 20), json!({"n": 128, "max_tokens": null})))),
        (CHAT, request(CHAT, 500, with(logprobs(CHAT, 200), json!({"stream": true, "n": 2})))),
        (COMPLETIONS, request(COMPLETIONS, 500, json!({"logprobs": 200, "n": 8}))),
        (
            COMPLETIONS,
            with(
                asking(COMPLETIONS, &long),
                json!({"echo": true, "logprobs": 200, "prompt": vec![&long; 8]}),
            ),
        ),
        (COMPLETIONS, with(asking(COMPLETIONS, &long), json!({"prompt_logprobs": 200, "n": 2}))),
        (CHAT, with(asking(CHAT, &long), json!({"prompt_logprobs": 200}))),
        (RESPONSES, request(RESPONSES, 500, logprobs(RESPONSES, 200))),
        (RESPONSES, request(RESPONSES, 500, with(logprobs(RESPONSES, 200), json!({"stream": true})))),
    ] {
        // The cache is small, since the pages that a request touches in it would count.
        let server = capped(text_model(), &["--max-logprobs", "200", "--kv-tokens", "4096"]);
        let (before, socket) = (peak_memory(&server), server.begin(route, &body));
        // The first body asks for 65,000 tokens, and nothing is sent before the last.
        socket.set_read_timeout(Some(Duration::from_secs(900))).unwrap();
        let reply = Reply::read(socket);
        let (cost, size) = (peak_memory(&server) - before, reply.body.len());
        println!("{route}: {size} bytes took {cost}");
        assert!(
            reply.status == 200 && size > 5_000_000 && cost <= 3 * size,
            "{route}: {size} bytes took {cost}"
        );
    }
}

#[test]
fn a_refusal_names_a_length_whose_reply_fits_the_budget() {
    const BUDGET: usize = 120_000;
    let server =
        capped(with_context(1 << 17), &["--max-batch", "2", "--max-reply-bytes", &BUDGET.to_string()]);
    for route in ROUTES {
        for streamed in [false, true] {
            // Each of these tokens is escaped, and so as long as any.
            let extra = json!({"stream": streamed, "allowed_token_ids": [14, 15, 16, 17, 18], "logprobs_mode": "processed"});
            let post =
                |tokens| server.post(route, &request(route, tokens, with(logprobs(route, 4), extra.clone())));
            let message = post(100_000).failed(400, "invalid_request").body;
            let name = if route == RESPONSES { "max_output_tokens" } else { "max_tokens" };
            let advice = message.split_once(&format!("set {name} to at most ")).expect(&message).1;
            let most: usize = advice.split(',').next().unwrap().parse().unwrap();
            post(most + 1).failed(400, "invalid_request");
            let reply = post(most);
            assert!(reply.status == 200 && reply.body.len() <= BUDGET, "{route}: {}", reply.body.len());
        }
    }
    for (route, extra) in [
        (CHAT, json!({"prompt_logprobs": 20})),
        (COMPLETIONS, json!({"prompt_logprobs": 20})),
        (COMPLETIONS, json!({"echo": true, "logprobs": 20})),
        (COMPLETIONS, json!({"echo": true, "n": 40, "stream": true})),
    ] {
        let reply = server.post(route, &with(asking(route, &"a".repeat(500)), extra));
        assert!(reply.failed(400, "invalid_request").body.contains("fewer logprobs"));
    }
}

#[test]
fn a_long_context_takes_ordinary_requests_without_a_length() {
    let server = capped(with_context(1 << 17), &["--max-batch", "2"]);
    let open =
        json!({"max_tokens": null, "max_output_tokens": null, "allowed_token_ids": [97], "stop": "aaa"});
    for route in [CHAT, RESPONSES] {
        for extra in [json!({}), logprobs(route, 20)] {
            for streamed in [false, true] {
                let body =
                    request(route, 1, with(with(open.clone(), extra.clone()), json!({"stream": streamed})));
                assert_eq!(server.post(route, &body).status, 200, "{body}");
            }
        }
    }
    let many = request(CHAT, 1, with(open, json!({"n": 128})));
    assert_eq!(server.post(CHAT, &many).status, 200);
    server.post(CHAT, &with(many, logprobs(CHAT, 20))).failed(400, "invalid_request");
}

#[test]
fn a_request_without_a_length_ends_at_the_budget() {
    let server = capped(with_context(1 << 17), &["--max-batch", "2", "--max-reply-bytes", "600000"]);
    let reply = server.post(CHAT, &request(CHAT, 1, with(logprobs(CHAT, 1), json!({"max_tokens": null}))));
    assert_eq!(reply.json()["choices"][0]["finish_reason"], "length");
    assert!(reply.json()["usage"]["completion_tokens"].as_u64() >= Some(1024) && reply.body.len() <= 600_000);
}

#[test]
fn a_prompt_far_past_the_context_is_refused_from_its_start() {
    let (server, text) = (capped(text_model(), &[]), "word ".repeat(LARGE / 5));
    let before = peak_memory(&server);
    let others = [
        (COMPLETIONS, request(COMPLETIONS, 1, json!({"prompt": ["short", text]}))),
        (MESSAGES, request(MESSAGES, 1, json!({"system": text}))),
        (
            CHAT,
            request(
                CHAT,
                1,
                json!({"messages": vec![json!({"role": "user", "content": &text[..400]}); 4000]}),
            ),
        ),
    ];
    for (route, body) in ROUTES.map(|route| (route, asking(route, &text))).into_iter().chain(others) {
        assert!(server.post(route, &body).failed(400, "context_length_exceeded").body.contains("far more"));
    }
    let word = server.post(CHAT, &request(CHAT, 1, json!({"bad_words": [text]})));
    assert!(word.failed(400, "invalid_request").body.contains("over 1024 tokens"));
    // Tokenising one of them whole takes over 100 MiB.
    assert!(peak_memory(&server) - before < 64 << 20);
}

#[test]
fn a_long_text_that_comes_to_few_tokens_is_not_refused() {
    let model = text_model();
    let template =
        "{% for message in messages[-2:] %}{{ message.content.split('</think>')[-1] | trim }}{% endfor %}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let server = capped(model, &[]);
    let (most, words) = ("a".repeat(511), "word ".repeat(20_000));
    for route in ROUTES {
        assert_eq!(server.post(route, &asking(route, &(most.clone() + &"日".repeat(30_000)))).status, 200);
        server.post(route, &asking(route, &format!("a{most}"))).failed(400, "context_length_exceeded");
    }
    for turns in [
        vec![("user", most.clone() + &" ".repeat(100_000))],
        vec![("user", words.clone()), ("user", "a".into()), ("user", "b".into())],
        vec![("assistant", words + "</think>a"), ("user", "日".repeat(30_000))],
    ] {
        let turns: Value = turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
        assert_eq!(server.post(CHAT, &request(CHAT, 1, json!({"messages": turns}))).status, 200);
    }
}

#[test]
fn a_small_request_overtakes_large_ones_that_must_be_read_whole() {
    let turns = |role, bytes, count| vec![json!({"role": role, "content": "a".repeat(bytes)}); count];
    for (route, extra) in [
        (COMPLETIONS, json!({"prompt": "日".repeat(LARGE / 3) + &"a".repeat(600)})),
        (COMPLETIONS, json!({"prompt": vec!["日".repeat(4900) + "a"; 128]})),
        (CHAT, json!({"messages": turns("assistant", LARGE, 1)})),
        (CHAT, json!({"messages": turns("user", 0, 60_000)})),
        (CHAT, json!({"bad_words": vec!["a".repeat(900); 2048]})),
        (CHAT, json!({"stop": Vec::from_iter((0..4096).map(|index| format!("{index:450}")))})),
    ] {
        let server = capped(text_model(), &["--max-batch", "2", "--max-queue", "30"]);
        let body = request(route, 1, extra).to_string();
        let _large = [(); 24].map(|()| server.send("POST", route, "", &body));
        let started = Instant::now();
        assert_eq!(server.post(CHAT, &request(CHAT, 1, json!({}))).status, 200);
        assert!(started.elapsed() < Duration::from_secs(10), "{}", &body[..80]);
    }
}

#[test]
fn large_bodies_have_a_queue_of_their_own() {
    let server = capped(text_model(), &["--max-batch", "1", "--max-queue", "1"]);
    let head = format!("POST {CHAT} HTTP/1.1\r\nconnection: close\r\ncontent-length: {LARGE}\r\n\r\n");
    let large = [(); 3].map(|()| server.send_raw(&head));
    super::eventually(|| !large.iter().all(is_waiting));
    assert_eq!(server.post(CHAT, &request(CHAT, 1, json!({}))).status, 200);
    let (_waiting, refused): (Vec<_>, Vec<_>) = large.into_iter().partition(is_waiting);
    let [refused] = refused.try_into().unwrap();
    Reply::read(refused).failed(429, "overloaded");
}

#[test]
fn metadata_has_a_largest_size() {
    let server = capped(text_model(), &[]);
    let post =
        |bytes| server.post(RESPONSES, &request(RESPONSES, 1, json!({"metadata": {"a": "b".repeat(bytes)}})));
    assert_eq!(post(16_000).json()["metadata"]["a"].as_str().map(str::len), Some(16_000));
    assert!(post(17_000).failed(400, "invalid_request").body.contains("metadata"));
}

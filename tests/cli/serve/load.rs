//! Clients that leave, lag or crowd, and shutdown.

use serde_json::{Value, json};

use super::client::Reply;
use super::{CHAT, Server, eventually, request};

/// A request that runs for many times longer than a test needs to act on it.
fn long(streamed: bool) -> Value {
    request(CHAT, 500, json!({"n": 128, "stream": streamed}))
}

#[test]
fn a_disconnect_cancels_running_and_queued_requests() {
    let server = Server::start(&["--max-batch", "1"]);
    for (streamed, cancelled) in [(false, 0.0), (true, 2.0)] {
        let running = server.begin(CHAT, &long(streamed));
        eventually(|| server.metric("open_requests") == 1.0);
        let queued = server.begin(CHAT, &long(streamed));
        eventually(|| server.metric("open_requests") == 2.0);
        drop(queued);
        eventually(|| server.metric("cancelled_requests_total") == cancelled + 1.0);
        drop(running);
        eventually(|| server.metric("cancelled_requests_total") == cancelled + 2.0);
        eventually(|| server.metric("open_requests") == 0.0);
    }
}

#[test]
fn a_full_queue_is_a_429_until_a_place_is_free() {
    let server = Server::start(&["--max-batch", "1", "--max-queue", "1"]);
    let open = [server.begin(CHAT, &long(false)), server.begin(CHAT, &long(false))];
    eventually(|| server.metric("open_requests") == 2.0);
    let reply = server.post(CHAT, &request(CHAT, 1, json!({}))).failed(429, "overloaded");
    assert!(reply.head.contains("retry-after: 1"));
    drop(open);
    eventually(|| server.post(CHAT, &request(CHAT, 1, json!({}))).status == 200);
}

#[test]
fn a_client_that_does_not_read_stalls_no_one_and_is_cut_off() {
    let server = Server::start(&[]);
    let mut flood = long(true);
    flood["logprobs"] = true.into();
    flood["top_logprobs"] = 20.into();
    let unread = server.begin(CHAT, &flood);
    eventually(|| server.metric("open_requests") == 1.0);
    assert_eq!(server.post(CHAT, &request(CHAT, 4, json!({}))).status, 200);
    eventually(|| server.metric("cancelled_requests_total") == 1.0);
    let body = Reply::read(unread).body;
    assert!(body.rsplit("\n\n").nth(2).unwrap().contains("slow_reader"));
}

#[cfg(unix)]
#[test]
fn sigterm_finishes_open_requests_refuses_new_ones_and_logs_the_counters() {
    let mut server = Server::start(&["--max-batch", "2"]);
    let short = server.begin(CHAT, &request(CHAT, 500, json!({"n": 4})));
    eventually(|| server.metric("steps_total") > 0.0);
    let holding = server.begin(CHAT, &long(true));
    holding.peek(&mut [0]).unwrap();
    server.terminate();
    eventually(|| server.get("/health").status == 503);
    assert_eq!(server.get("/health").json()["status"], "draining");
    server.post(CHAT, &request(CHAT, 1, json!({}))).failed(503, "shutting_down");
    assert_eq!(Reply::read(short).json()["usage"]["completion_tokens"], 2000);
    drop(holding);
    let log = server.log();
    assert!(log.lines().count() == 1 && log.contains("PP?_TP?"), "{log}");
}

#[cfg(unix)]
#[test]
fn a_request_that_outlasts_the_drain_fails_openly() {
    let mut server = Server::start(&["--max-batch", "1", "--drain-seconds", "0"]);
    let open = server.begin(CHAT, &long(false));
    eventually(|| server.metric("open_requests") == 1.0);
    server.terminate();
    Reply::read(open).failed(503, "shutting_down");
    server.log();
}

#[cfg(unix)]
#[test]
fn a_second_ctrl_c_ends_the_drain_and_a_second_sigterm_does_not() {
    let mut server = Server::start(&["--max-batch", "1", "--drain-seconds", "600"]);
    let _open = [(); 8].map(|()| server.begin(CHAT, &long(false)));
    eventually(|| server.metric("open_requests") == 8.0);
    server.signal("INT");
    eventually(|| server.get("/health").status == 503);
    server.terminate();
    assert_eq!(server.get("/health").json()["status"], "draining");
    server.signal("INT");
    assert_eq!(server.child.wait().unwrap().code(), Some(130));
}

#[test]
fn health_can_be_reset_while_every_slot_is_taken() {
    for flags in [&["--max-batch", "1"][..], &["--max-batch", "1", "--overlap"]] {
        let server = Server::start(flags);
        let body = request(CHAT, 500, json!({"n": 8, "stream": true}));
        let text = |reply: Reply| -> String {
            reply
                .events()
                .iter()
                .filter_map(|event| event["choices"][0]["delta"]["content"].as_str())
                .collect()
        };
        let running = server.begin(CHAT, &body);
        eventually(|| server.metric("steps_total") > 0.0);
        let waiting = server.begin(CHAT, &long(false));
        let reply = server.post("/health/reset", &json!({}));
        assert_eq!((reply.status, &reply.json()["status"]), (200, &json!("healthy")));
        let through_the_reset = text(Reply::read(running));
        drop(waiting);
        assert_eq!(through_the_reset, text(server.post(CHAT, &body)));
    }
}

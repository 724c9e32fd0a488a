//! The limits on connections and on headers.

use std::io::Write;
use std::time::Duration;

use serde_json::json;

use super::client::{Reply, is_waiting};
use super::{CHAT, Server, eventually, request};

const KEEP_ALIVE: &str = "GET /health HTTP/1.1\r\nhost: test\r\n\r\n";

#[test]
fn headers_that_never_end_lose_their_connection() {
    let server = Server::start(&["--header-seconds", "1"]);
    let (silent, idle) = (server.send_raw(""), server.send_raw(KEEP_ALIVE));
    let mut trickling = server.send_raw("GET /health HTTP/1.1\r\nx-slow: ");
    eventually(|| trickling.write_all(b"a").is_err());
    eventually(|| !is_waiting(&silent));
    assert_eq!(Reply::read(idle).status, 200);
}

#[test]
fn the_time_for_headers_does_not_limit_a_body() {
    let server = Server::start(&["--header-seconds", "1"]);
    let whole = super::client::http("POST", CHAT, "", &request(CHAT, 1, json!({})).to_string());
    let (early, late) = whole.split_at(whole.len() - 1);
    let mut socket = server.send_raw(early);
    std::thread::sleep(Duration::from_secs(2));
    socket.write_all(late.as_bytes()).unwrap();
    assert_eq!(Reply::read(socket).status, 200);
}

#[test]
fn headers_have_a_largest_size() {
    let server = Server::start(&[]);
    let with = |bytes| server.send("GET", "/health", &format!("x-long: {}\r\n", "a".repeat(bytes)), "");
    assert_eq!(Reply::read(with(60_000)).status, 200);
    let mut status = [0; 12];
    std::io::Read::read_exact(&mut with(70_000), &mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
}

#[test]
fn idle_connections_make_room_for_a_health_check() {
    let server = Server::start(&["--max-connections", "4", "--header-seconds", "3600"]);
    for first_words in ["", KEEP_ALIVE] {
        let _idle = [(); 8].map(|()| server.send_raw(first_words));
        assert_eq!(server.get("/health").status, 200);
    }
}

#[test]
fn past_the_limit_a_connection_waits_and_no_request_is_cut_off() {
    let server = Server::start(&["--max-connections", "1"]);
    let body = request(CHAT, 1, json!({})).to_string();
    let head = format!("POST {CHAT} HTTP/1.1\r\nhost: test\r\ncontent-length: {}\r\n\r\n", body.len());
    let mut busy = server.send_raw(&head);
    let waiting = server.send("GET", "/health", "", "");
    std::thread::sleep(Duration::from_secs(2));
    assert!(is_waiting(&waiting));
    busy.write_all(body.as_bytes()).unwrap();
    assert_eq!([Reply::read(busy).status, Reply::read(waiting).status], [200; 2]);
}

#[cfg(unix)]
#[test]
fn idle_connections_also_make_room_when_file_descriptors_run_out() {
    let server =
        Server::spawn(&mut super::binary(Some("-n 48")), super::text_model(), &["--header-seconds", "3600"]);
    let _idle = [(); 64].map(|()| server.send_raw(""));
    assert_eq!(server.get("/health").status, 200);
}

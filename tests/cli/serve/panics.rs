//! Panics in the server, which runs in this process so that a test can plant them.

use std::net::TcpListener;
use std::thread::JoinHandle;

use logitguard::engine::{Engine, EngineConfig};
use logitguard::models::Checkpoint;
use logitguard::serve::Server;
use serde_json::json;
use tokio::sync::oneshot;

use super::client::{Reply, http, send_to};
use super::{COMPLETIONS, request};

/// Gives its address, its thread, and a sender whose drop begins the drain. The engine's thread logs to `log`.
fn start(server: Server, log: fn() -> std::io::Sink) -> (String, JoinHandle<()>, oneshot::Sender<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap().to_string(), oneshot::channel());
    let thread = std::thread::spawn(move || {
        let model = Checkpoint::open(crate::data("tiny-models/llama3")).unwrap().load_model(1).unwrap();
        let mut engine = Engine::new(model, EngineConfig::new().with_max_batch(1)).unwrap();
        let _log = tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(log).finish());
        server.run(&mut engine, listener, async { _ = stopped.await }).unwrap();
    });
    (address, thread, stop)
}

#[test]
fn a_panic_in_a_handler_is_a_500_for_that_request_alone() {
    let (address, thread, stop) =
        start(Server::new("tiny", None).with_metrics(|| panic!("planted")), std::io::sink);
    let get = |path| Reply::read(send_to(&address, &http("GET", path, "", "")));
    get("/metrics").failed(500, "internal_error");
    assert_eq!(get("/health").status, 200);
    drop(stop);
    thread.join().unwrap();
}

#[test]
fn a_panic_on_the_engines_thread_fails_the_open_requests_and_reaches_the_caller() {
    // The first line that the thread logs is the start of the drain.
    let (address, thread, stop) = start(Server::new("tiny", None), || panic!("planted"));
    let body = request(COMPLETIONS, 500, json!({"prompt": [5], "n": 128, "stream": true}));
    let open = send_to(&address, &http("POST", COMPLETIONS, "", &body.to_string()));
    open.peek(&mut [0]).unwrap();
    drop(stop);
    assert_eq!(Reply::read(open).events().iter().nth_back(1).unwrap()["error"]["code"], "shutting_down");
    assert_eq!(thread.join().unwrap_err().downcast_ref(), Some(&"planted"));
}

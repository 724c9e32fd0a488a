//! Downloads and the cache, against a hub on the loopback interface. The settings are environment
//! variables, so each `open` is a child process.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use logitguard::models::Checkpoint;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::support::Tiny;

const LAST_SHARD: &str = "b.safetensors";
const TEMPLATE: &str = "chat_template.jinja";
const MAIN: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
/// The commit of the revision `refs/pr/1`.
const OTHER: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

/// How the hub answers a request for the last shard.
#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Cut,
    /// As `Cut`, but the rest can be asked for.
    Interrupted,
    ErrorPage,
    /// A whole answer with other contents than were announced.
    Short,
    Silence,
}

#[derive(Default)]
struct State {
    fault: Fault,
    /// The heads of the requests so far.
    requests: Vec<String>,
    held: Vec<TcpStream>,
    /// The status of every answer about this file.
    refusal: Option<(&'static str, u16)>,
    /// Where files are really served from, as the hub's large ones are.
    storage: Option<String>,
}

struct Hub {
    endpoint: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn new(repo: Tiny) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| answer(stream.unwrap(), &repo, &shared))
        });
        Self { endpoint, home: TempDir::new().unwrap(), state }
    }

    /// What [`child_opens_the_model`] prints.
    fn open(&self, settings: &[(&str, &str)]) -> String {
        let mut command = Command::new(std::env::current_exe().unwrap());
        for (name, _) in std::env::vars_os() {
            if ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"]
                .iter()
                .any(|prefix| name.to_string_lossy().starts_with(prefix))
            {
                command.env_remove(name);
            }
        }
        let output = command
            .args(["--exact", "hub::child_opens_the_model", "--ignored", "--nocapture"])
            .envs([
                ("HF_ENDPOINT", &*self.endpoint),
                ("no_proxy", "127.0.0.1"),
                ("LOGITGUARD_TEST_ID", "o/tiny"),
            ])
            .env("HF_HOME", self.home.path())
            .envs(settings.iter().copied())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--o--tiny").join(path)
    }

    /// A hub whose model has a chat template, and a cache as a tool leaves it that never asked for that file.
    fn with_foreign_cache() -> Self {
        let repo = Tiny::new("llama3");
        std::fs::write(repo.path(TEMPLATE), "{{ messages }}").unwrap();
        let hub = Self::new(repo);
        assert_says(hub.open(&[]), "loaded");
        std::fs::remove_file(hub.cached(&format!("snapshots/{MAIN}/{TEMPLATE}"))).unwrap();
        std::fs::remove_file(hub.cached(&format!("blobs/{TEMPLATE}"))).unwrap();
        hub.take_requests();
        hub
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().requests)
    }
}

fn answer(mut stream: TcpStream, repo: &Tiny, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let Some((folder, file)) = head.split(' ').nth(1).and_then(|path| path.rsplit_once('/')) else { return };
    let mut state = state.lock();
    state.requests.push(head.clone());

    let (mut status, mut body) = std::fs::read(repo.path(file)).map_or((404, Vec::new()), |body| (200, body));
    let mut length = body.len();
    match state.fault {
        _ if head.starts_with("HEAD") => body.clear(),
        _ if file != LAST_SHARD => {}
        Fault::None => {}
        Fault::Interrupted if head.contains(&format!("range: bytes={}-", length / 2)) => {
            (status, length, body) = (206, length - length / 2, body.split_off(length / 2));
        }
        Fault::Cut | Fault::Interrupted => body.truncate(length / 2),
        Fault::ErrorPage => (status, length, body) = (403, 2, b"no".to_vec()),
        Fault::Short => (length, body) = (2, b"no".to_vec()),
        Fault::Silence => return state.held.push(stream),
    }
    let commit = match folder.rsplit('/').next().unwrap() {
        "main" | MAIN => MAIN,
        "refs%2Fpr%2F1" | OTHER => OTHER,
        _ => "",
    };
    let mut more = format!("x-repo-commit: {commit}\r\n");
    match (state.refusal, &state.storage) {
        (Some((refused, code)), _) if refused == file => (status, length, body) = (code, 0, Vec::new()),
        _ if commit.is_empty() || status == 404 => {
            (status, length, body, more) = (404, 0, Vec::new(), String::new())
        }
        (_, Some(_)) if !folder.starts_with("/moved") => {
            (status, length, body, more) =
                (307, 0, Vec::new(), format!("location: /moved{folder}/{file}\r\n"));
        }
        (_, Some(storage)) => {
            more += &format!("x-linked-etag: W/\"../{file}\"\r\nx-linked-size: {length}\r\n");
            more += &format!("location: {storage}/{commit}/{file}\r\n");
            (status, length, body) = (302, 0, Vec::new());
        }
        _ => {}
    }
    let head = format!(
        "HTTP/1.1 {status} -\r\ncontent-length: {length}\r\netag: \"{file}\"\r\n{more}connection: close\r\n\r\n"
    );
    let _ = stream.write_all(&[head.into_bytes(), body].concat());
}

#[track_caller]
fn assert_says(output: String, expected: &str) {
    assert!(output.contains(expected), "`{expected}` is not in: {output}");
}

#[test]
#[ignore = "the other tests of this file run it as a child process"]
fn child_opens_the_model() {
    let Ok(id) = std::env::var("LOGITGUARD_TEST_ID") else { return };
    let revision = std::env::var("LOGITGUARD_TEST_REVISION").ok();
    let opened = Checkpoint::open_revision(&id, revision.as_deref(), |progress| {
        if progress.bytes() == progress.total() {
            println!("fetched {}", progress.file());
        }
    });
    match opened {
        Ok(checkpoint) => {
            println!("loaded {:?} from {}", checkpoint.load_model(1).unwrap(), checkpoint.dir().display());
            println!("warning: {}", checkpoint.warning().unwrap_or("none"));
        }
        Err(error) => println!("refused: {error}"),
    }
}

#[test]
fn a_downloaded_model_opens_again_without_a_request() {
    let hub = Hub::new(Tiny::new("llama3").sharded());
    assert_says(hub.open(&[("HF_TOKEN", "made-up")]), "fetched b.safetensors\nloaded");
    assert!(hub.take_requests().iter().all(|head| head.contains("Bearer made-up")));
    assert!(hub.home.path().join("hub/models--o--tiny/refs/main").exists());

    assert_says(hub.open(&[]), "loaded");
    assert_says(hub.open(&[("HF_HUB_OFFLINE", "1")]), "loaded");
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_broken_download_does_not_count_as_cached() {
    let hub = Hub::new(Tiny::new("llama3").sharded());
    for (fault, cause) in [
        (Fault::Cut, ""),
        (Fault::ErrorPage, "the hub answered 403"),
        (Fault::Short, "received 2 bytes"),
        (Fault::Silence, "no answer"),
    ] {
        hub.state.lock().fault = fault;
        let timeout = if fault == Fault::Silence { "2" } else { "60" };
        assert_says(hub.open(&[("HF_HUB_DOWNLOAD_TIMEOUT", timeout)]), &format!("{LAST_SHARD}: {cause}"));
        assert_says(hub.open(&[("HF_HUB_OFFLINE", "1")]), "HF_HUB_OFFLINE is set");
    }
    hub.state.lock().fault = Fault::None;
    assert_says(hub.open(&[]), "loaded");
}

#[test]
fn an_unreachable_hub_is_an_error_that_names_the_cause() {
    let hub = Hub::new(Tiny::new("llama3"));
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    assert_says(hub.open(&[("HF_ENDPOINT", &closed)]), "Connection refused");
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let hub = Hub::new(Tiny::new("llama3").with_config(serde_json::json!({ "model_type": "gpt2" })));
    assert_says(hub.open(&[]), "unsupported architecture");
    assert!(hub.take_requests().iter().all(|head| head.contains("config.json")));
}

#[test]
fn a_cache_from_another_tool_is_completed_at_its_own_commit() {
    let hub = Hub::with_foreign_cache();
    assert_says(hub.open(&[]), "fetched chat_template.jinja\nloaded");
    assert!(hub.take_requests().iter().all(|head| head.contains(MAIN)));
    assert_says(hub.open(&[]), "warning: none");
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_cache_that_cannot_be_completed_is_never_used_in_silence() {
    let hub = Hub::with_foreign_cache();
    let lacks = "the cached o/tiny lacks chat_template.jinja";
    for (file, status, verdict) in [
        (TEMPLATE, 403, "refused"),
        ("config.json", 403, "refused"),
        ("config.json", 401, "warning"),
        ("config.json", 404, "warning"),
        (TEMPLATE, 503, "warning"),
    ] {
        hub.state.lock().refusal = Some((file, status));
        let output = hub.open(&[]);
        assert!(status == 404 || output.contains(&status.to_string()), "{output}");
        assert_says(output, &format!("{verdict}: {lacks}"));
    }
    assert_says(hub.open(&[("HF_HUB_OFFLINE", "1")]), &format!("warning: {lacks}"));
    hub.state.lock().refusal = None;
    assert_says(hub.open(&[]), "fetched chat_template.jinja");
}

#[test]
fn paths_are_expanded_as_python_expands_them() {
    let hub = Hub::new(Tiny::new("llama3"));
    let home = hub.home.path().to_str().unwrap();
    for (name, value, cache) in [
        ("HF_HOME", "~/a", "a/hub"),
        ("HF_HUB_CACHE", "$HOME/b", "b"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/$NOT_SET", "$NOT_SET"),
        ("XDG_CACHE_HOME", "~/c", "c/huggingface/hub"),
        ("HF_HUB_CACHE", "", ".cache/huggingface/hub"),
    ] {
        let output = hub.open(&[("HOME", home), ("HF_HOME", ""), (name, value)]);
        assert_says(output, &format!("from {home}/{cache}/models--o--tiny/"));
    }
}

#[test]
fn tokens_are_found_and_trimmed_as_python_does() {
    for (settings, expected) in [
        (&[("HF_TOKEN", "one\r\n"), ("HUGGING_FACE_HUB_TOKEN", "two")][..], Some("one")),
        (&[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", " two\n")], Some("two")),
        (&[], Some("stored")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("stored")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None),
    ] {
        let hub = Hub::new(Tiny::new("llama3"));
        std::fs::write(hub.home.path().join("token"), "\u{feff}stored\r\n").unwrap();
        assert_says(hub.open(settings), "loaded");
        for head in hub.take_requests() {
            assert_eq!(head.lines().find_map(|line| line.strip_prefix("authorization: Bearer ")), expected);
        }
    }
}

#[test]
fn offline_and_timeout_settings_mean_what_they_mean_to_python() {
    let hub = Hub::new(Tiny::new("llama3"));
    assert_says(hub.open(&[("TRANSFORMERS_OFFLINE", "True")]), "TRANSFORMERS_OFFLINE is set");
    assert_says(hub.open(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]), "HF_HUB_DOWNLOAD_TIMEOUT is `soon`");
    assert!(hub.take_requests().is_empty());
    let online = [("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_DOWNLOAD_TIMEOUT", "0")];
    assert_says(hub.open(&online), "loaded");
    let endless = [("HF_HUB_DOWNLOAD_TIMEOUT", "18446744073709551615")];
    assert_says(Hub::new(Tiny::new("llama3")).open(&endless), "loaded");
}

#[test]
fn a_revision_has_its_own_snapshot() {
    let hub = Hub::new(Tiny::new("llama3"));
    let at = |revision| hub.open(&[("LOGITGUARD_TEST_REVISION", revision)]);
    assert_says(at("refs/pr/1"), OTHER);
    assert!(!hub.cached("refs/main").exists());
    hub.take_requests();
    assert_says(at("refs/pr/1"), OTHER);
    assert_says(at(OTHER), OTHER);
    assert!(hub.take_requests().is_empty());
    assert_says(hub.open(&[]), MAIN);
    assert!(hub.take_requests().iter().all(|head| head.starts_with("HEAD")), "the two share their contents");

    assert_says(at("v9"), "no such model at revision v9");
    for bad in ["", "../main", "/main"] {
        assert_says(at(bad), "unsupported revision");
    }
    let local = Checkpoint::open_revision(hub.home.path(), Some("main"), |_| {});
    assert_says(local.unwrap_err().to_string(), "local folder");
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let (hub, storage) = (Hub::new(Tiny::new("llama3")), Hub::new(Tiny::new("llama3")));
    hub.state.lock().storage = Some(storage.endpoint.clone());
    assert_says(hub.open(&[("HF_TOKEN", "made-up")]), "loaded");
    assert!(hub.cached("blobs/..%2Fconfig.json").is_file());
    let requests = storage.take_requests();
    assert!(!requests.is_empty() && requests.iter().all(|head| !head.contains("made-up")));
}

#[test]
fn an_interrupted_download_is_resumed() {
    let hub = Hub::new(Tiny::new("llama3").sharded());
    hub.state.lock().fault = Fault::Interrupted;
    assert_says(hub.open(&[]), "loaded");
    assert_eq!(hub.take_requests().iter().filter(|head| head.contains("range:")).count(), 1);
}

#[test]
fn the_proxy_is_that_of_the_scheme() {
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let unset =
        ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"].map(|name| (name, ""));
    for (settings, expected) in [
        (&[("HTTP_PROXY", &*closed)][..], "Connection refused"),
        (&[("all_proxy", &closed)], "Connection refused"),
        (&[("https_proxy", &closed)], "loaded"),
        (&[("http_proxy", &closed), ("NO_PROXY", "a.example, 127.0.0.1")], "loaded"),
    ] {
        assert_says(Hub::new(Tiny::new("llama3")).open(&[&unset, settings].concat()), expected);
    }
}

//! `serve` on loopback, with a tiny model.

mod answers;
mod client;
mod connections;
mod dialects;
mod failures;
mod load;
mod panics;
#[cfg(target_os = "linux")]
mod sizes;
mod special_tokens;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const ROUTES: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];

/// The tiny model with a tokenizer in which an id is a character's code, and a template that adds
/// nothing, so that every route builds the same prompt. Characters past its vocabulary are dropped.
fn text_model() -> tempfile::TempDir {
    let dir = crate::tiny_model_copy();
    let vocab: Value = (0..203).map(|id| (char::from(id).to_string(), id)).collect();
    let decoder = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"});
    let tokenizer = json!({"decoder": decoder, "model": {"type": "BPE", "vocab": vocab, "merges": []}});
    std::fs::write(dir.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    std::fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
    dir
}

/// The binary, without the settings of whoever runs the tests. `limits` are options of the shell's `ulimit`.
fn binary(limits: Option<&str>) -> Command {
    let path = env!("CARGO_BIN_EXE_logitguard");
    let mut command = Command::new(if limits.is_some() { "sh" } else { path });
    if let Some(limits) = limits {
        command.args(["-c", &format!(r#"ulimit {limits} && exec "$0" "$@""#), path]);
    }
    command.env_remove("LOGITGUARD_API_KEY").env_remove("RUST_LOG");
    command
}

struct Server {
    child: Child,
    stderr: BufReader<ChildStderr>,
    address: String,
}

impl Server {
    fn start(flags: &[&str]) -> Self {
        Self::start_with_defaults(&json!({}), flags)
    }

    fn start_with_defaults(generation_config: &Value, flags: &[&str]) -> Self {
        let dir = text_model();
        std::fs::write(dir.path().join("generation_config.json"), generation_config.to_string()).unwrap();
        Self::start_model(dir.path().to_str().unwrap(), flags)
    }

    fn start_model(model: &str, flags: &[&str]) -> Self {
        Self::spawn(&mut binary(None), model, flags)
    }

    fn spawn(binary: &mut Command, model: impl AsRef<Path>, flags: &[&str]) -> Self {
        let mut child = binary
            .args(["serve", "--port", "0", "--threads", "1", "--served-model-name", "tiny", "--model"])
            .arg(model.as_ref())
            .args(flags)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (mut server, mut line) = (Self { child, stderr, address: String::new() }, String::new());
        server.stderr.read_line(&mut line).unwrap();
        server.address = line.trim_end().strip_prefix("listening on http://").expect(&line).to_owned();
        server
    }

    fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").body;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("logitguard_{name} ")));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    #[cfg(unix)]
    fn terminate(&self) {
        self.signal("TERM");
    }

    #[cfg(unix)]
    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// The rest of the log, once the server has exited well.
    #[cfg(unix)]
    fn log(&mut self) -> String {
        let mut log = String::new();
        self.stderr.read_to_string(&mut log).unwrap();
        assert!(self.child.wait().unwrap().success(), "{log}");
        log
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The same seeded request in each route's own words, with `extra` on top.
fn request(route: &str, max_tokens: usize, extra: Value) -> Value {
    let mut body = match route {
        COMPLETIONS => json!({"prompt": "hello", "max_tokens": max_tokens}),
        RESPONSES => json!({"input": "hello", "max_output_tokens": max_tokens}),
        _ => json!({"messages": [{"role": "user", "content": "hello"}], "max_tokens": max_tokens}),
    };
    for fields in [json!({"model": "tiny", "seed": 7, "ignore_eos": true}), extra] {
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    body
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came true");
        std::thread::sleep(Duration::from_millis(5));
    }
}

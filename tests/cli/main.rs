//! The `logitguard` binary, run as a user runs it.
#![cfg(feature = "cli")]

mod baseline;
#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "cuda")]
mod cuda;
mod drafts;
mod filters;
mod generate;
mod health;
mod hunt;
mod inputs;
mod real_model;
mod replay;
mod selftest;
mod serve;
mod ways_in;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, status, "stderr: {}", self.stderr);
        self
    }
}

fn logitguard(args: &[&str], stdin: impl AsRef<[u8]>) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_logitguard"));
    let mut child = command
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that refuses its flags exits without reading.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_ref());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn jsonl(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

fn data(name: &str) -> String {
    common::data_path(name).to_str().unwrap().to_owned()
}

/// The tiny model with a tokenizer in which an id is a character's code, but for the special token
/// `<|end|>`, which is 200. The template writes that after the messages.
fn tiny_chat_model() -> tempfile::TempDir {
    let dir = tiny_model_copy();
    let vocab: Value = (0..200).map(|id| (char::from(id).to_string(), id)).collect();
    let tokenizer = json!({
        "added_tokens": [{"id": 200, "content": "<|end|>", "special": true,
                          "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "?"},
    });
    std::fs::write(dir.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let template = "{% for message in messages %}{{ message.content | trim }}{% endfor %}<|end|>";
    std::fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
    dir
}

/// The tiny model's config and weights, in a folder that a test may add to.
fn tiny_model_copy() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        std::fs::copy(data(&format!("tiny-models/llama3/{file}")), dir.path().join(file)).unwrap();
    }
    dir
}

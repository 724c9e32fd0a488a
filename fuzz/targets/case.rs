//! Case files, through the whole of `replay`: no case stops the command.
//!
//! What follows a line of `#` is the header of `fuzzed.safetensors`.

#![no_main]
#![allow(dead_code, unexpected_cfgs, reason = "the binary's modules also serve its other commands")]

#[macro_use]
mod harness;

#[path = "../../src/bin/logitguard/failure.rs"]
mod failure;
#[path = "../../src/bin/logitguard/jsonl.rs"]
mod jsonl;
#[path = "../../src/bin/logitguard/misplaced.rs"]
mod misplaced;
#[path = "../../src/bin/logitguard/replay/mod.rs"]
mod replay;
#[path = "../../src/bin/logitguard/setup.rs"]
mod setup;

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::Parser;

const CASES: &str = "cases.jsonl";
const STORED: &str = "incident-v1.safetensors";
const FUZZED: &str = "fuzzed.safetensors";
const SEPARATOR: &[u8] = b"\n#\n";

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: replay::Args,
}

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    harness::folder(&[(STORED, include_bytes!("../../tests/data/stored/incident-v1.safetensors"))])
});

static COMMAND: LazyLock<Command> = LazyLock::new(|| {
    Command::parse_from(["replay", "--threads=1", "--max-batch=3", FOLDER.join(CASES).to_str().unwrap()])
});

target!(check);

fn check(input: &[u8]) {
    let (cases, header) = match input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        Some(at) => (&input[..at], &input[at + SEPARATOR.len()..]),
        None => (input, &[][..]),
    };
    let data: Vec<u8> = (0..=255).collect();
    let tensors = [&(header.len() as u64).to_le_bytes(), header, &data].concat();
    harness::folder(&[(CASES, cases), (FUZZED, &tensors)]);

    let Ok(lines) = jsonl::Lines::read(&FOLDER.join(CASES)) else { return };
    if lines.objects().filter_map(|(_, line)| line.ok()).all(|line| stays_in_folder(&line)) {
        replay::run(&COMMAND.args).unwrap();
    }
}

fn stays_in_folder(case: &jsonl::Object) -> bool {
    let mut files = ["logits", "raw_logits"].into_iter().filter_map(|key| case.get(key)?["file"].as_str());
    files.all(|file| [STORED, FUZZED, CASES, "missing"].contains(&file))
}

/// Stands in for the binary's own, which would flood the fuzzer's log.
mod stderr {
    pub fn note(text: impl std::fmt::Display) {
        assert!(!text.to_string().is_empty());
    }
}

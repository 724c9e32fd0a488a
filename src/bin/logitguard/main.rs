//! The `logitguard` command. Results go to stdout, and progress and errors to stderr.

mod baseline;
mod failure;
mod generate;
mod hunt;
mod jsonl;
mod misplaced;
mod replay;
mod selftest;
mod serve;
mod setup;
mod signals;
mod splitmix;
mod stderr;

use std::process::ExitCode;

use clap::Parser;

use failure::{Exit, Failure};

/// A fast, deterministic LLM sampler that never hands out a silent wrong token.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 if all went well, 1 if a request or a check failed, 2 for bad usage or input. `hunt` has its own."
)]
enum Command {
    /// Streams a chat answer, or runs a file of requests as one continuous batch.
    Generate(Box<generate::Args>),
    /// Loads an OpenAI-compatible server and watches it for silent corruption.
    Hunt(Box<hunt::Args>),
    /// Samples recorded rows of logits, without a model.
    Replay(replay::Args),
    /// Checks that a backend gives the right answers on this machine.
    Selftest(selftest::Args),
    /// Records hashes of a few fixed generations, or checks that they have not changed.
    Baseline(Box<baseline::Args>),
    /// Serves the OpenAI and Anthropic text APIs over HTTP.
    Serve(Box<serve::Args>),
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // clap exits with 2, which from `hunt` means a clean server.
        Err(error) if error.use_stderr() && hunt::is_named() => return hunt::refuse(&error),
        Err(error) => error.exit(),
    };
    let result: Exit = match command {
        Command::Generate(args) => generate::run(&args),
        Command::Hunt(args) => return hunt::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Selftest(args) => selftest::run(&args),
        Command::Baseline(args) => baseline::run(*args),
        Command::Serve(args) => serve::run(&args),
    };
    ExitCode::from(result.unwrap_or_else(Failure::report) as u8)
}

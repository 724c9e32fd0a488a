//! The `logitguard` command. Results go to stdout, and progress and errors to stderr.

#[cfg(feature = "cli")]
mod baseline;
mod failure;
mod generate;
#[cfg(feature = "cli")]
mod hunt;
mod jsonl;
mod misplaced;
mod replay;
mod selftest;
#[cfg(feature = "cli")]
mod serve;
mod setup;
#[cfg(feature = "cli")]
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
    #[cfg(feature = "cli")]
    Hunt(Box<hunt::Args>),
    /// Samples recorded rows of logits, without a model.
    Replay(replay::Args),
    /// Checks that a backend gives the right answers on this machine.
    Selftest(selftest::Args),
    /// Records hashes of a few fixed generations, or checks that they have not changed.
    #[cfg(feature = "cli")]
    Baseline(Box<baseline::Args>),
    /// Serves the OpenAI and Anthropic text APIs over HTTP.
    #[cfg(feature = "cli")]
    Serve(Box<serve::Args>),
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // clap exits with 2, which from `hunt` means a clean server.
        #[cfg(feature = "cli")]
        Err(error) if error.use_stderr() && hunt::is_named() => return hunt::refuse(&error),
        #[cfg(not(feature = "cli"))]
        Err(error) if error.kind() == clap::error::ErrorKind::InvalidSubcommand => {
            stderr::note(format_args!(
                "{error}`serve`, `hunt` and `baseline` need a build with `--features cli`."
            ));
            return ExitCode::from(failure::Status::BadInput as u8);
        }
        Err(error) => error.exit(),
    };
    let result: Exit = match command {
        Command::Generate(args) => generate::run(&args),
        #[cfg(feature = "cli")]
        Command::Hunt(args) => return hunt::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Selftest(args) => selftest::run(&args),
        #[cfg(feature = "cli")]
        Command::Baseline(args) => baseline::run(*args),
        #[cfg(feature = "cli")]
        Command::Serve(args) => serve::run(&args),
    };
    ExitCode::from(result.unwrap_or_else(Failure::report) as u8)
}

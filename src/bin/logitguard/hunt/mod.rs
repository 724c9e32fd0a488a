//! `hunt`: looks for silent corruption in any OpenAI-compatible server.
//!
//! Workers keep the server busy with requests of uneven lengths: the *load*. Beside them goes a *canary*,
//! a question with a known answer. The hunt *trips* when a canary's answer is degenerate: it stops the
//! load, and asks again to see whether the damage persists.

mod args;
mod canary;
mod classify;
mod client;
mod clock;
mod endpoint;
mod load;
mod reply;
mod report;
mod watch;
mod workload;

use std::io::Write;
use std::process::ExitCode;

pub use args::Args;
use client::Client;
use endpoint::Endpoint;
use report::{Outcome, Report};
use watch::Watch;

use crate::signals::termination;
use crate::stderr::note;

/// Whether a command line that does not parse was meant for `hunt`.
pub fn is_named() -> bool {
    std::env::args_os()
        .skip(1)
        .find(|arg| !arg.as_encoded_bytes().starts_with(b"-"))
        .is_some_and(|arg| arg == "hunt")
}

/// Ends a run whose command line does not parse, and overwrites the report of any earlier run.
pub fn refuse(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    let report = Report { reason: format!("bad usage: {}", error.kind()), ..Report::default() };
    if let Err(error) = report.save(args::unparsed_report_path().as_deref()) {
        note(format_args!("error: {error}"));
    }
    Outcome::Untested.into()
}

pub fn run(args: &Args) -> ExitCode {
    let mut report = Report::new(args);
    // A path that cannot be written is better found now than after 45 minutes.
    let writable = report.save(args.report.as_deref());
    if let Err(reason) = writable.clone().and_then(|()| hunt(args, &mut report)) {
        report.reason = reason;
    }
    let saved = writable.and_then(|()| {
        report.save(args.report.as_deref()).inspect_err(|error| note(format_args!("error: {error}")))
    });
    let _ = std::io::stdout().write_all(report.to_json().as_bytes());
    note(report.summary());
    match report.outcome {
        Outcome::Clean if saved.is_err() => Outcome::Untested.into(),
        outcome => outcome.into(),
    }
}

fn hunt(args: &Args, report: &mut Report) -> Result<(), String> {
    let endpoint = Endpoint::parse(&args.url)?;
    report.url = endpoint.to_string();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| format!("cannot start: {error}"))?;
    let result = runtime.block_on(async {
        let interrupted = termination().map_err(|error| format!("cannot watch for signals: {error}"))?;
        let client = Client::new(endpoint, args)?;
        note(format_args!(
            "hunting at {} with {} workers for {:?}, seed {}",
            report.url, args.conc, args.duration, args.seed
        ));
        Watch::new(args, client, report).run(interrupted).await;
        Ok(())
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

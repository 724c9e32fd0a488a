//! The course of a hunt: canaries beside the load, then either confirmation or one last canary.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use super::args::Args;
use super::canary::{Canary, Prober};
use super::classify::Verdict;
use super::client::Client;
use super::clock::{clock, seconds};
use super::load::Load;
use super::reply::Problem;
use super::report::{Outcome, Report};
use crate::stderr::note;

/// Canaries that follow a trip. The damage is persistent if `PERSISTENT_AT` of them are degenerate too.
const CONFIRMATIONS: usize = 3;
const PERSISTENT_AT: usize = 2;
/// Canaries in a row that are rejected or find no server, after which waiting is of no use.
const GIVE_UP_AT: usize = 5;
/// The server may still be shedding the load when the last canary is sent.
const LAST_CANARY_TRIES: usize = 5;
/// The longest wait before a canary that follows up on another.
const FOLLOW_UP: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Why the canaries stopped early.
enum Stop {
    Tripped(Canary),
    Lost(Canary),
}

pub struct Watch<'a> {
    args: &'a Args,
    report: &'a mut Report,
    prober: Prober<'a>,
    load: Arc<Load>,
    started: Instant,
}

impl<'a> Watch<'a> {
    pub fn new(args: &'a Args, client: Client, report: &'a mut Report) -> Self {
        let (load, started) = (Load::new(client.clone(), args.seed), Instant::now());
        Self { args, report, prober: Prober::new(args, client, started), load, started }
    }

    /// Fills in the report, as far as the hunt gets before `interrupted` resolves.
    pub async fn run(mut self, interrupted: impl Future<Output = ()>) {
        let progress = show_progress(Arc::clone(&self.load), self.started, self.args.duration);
        let conclusion = tokio::select! {
            conclusion = self.hunt() => Some(conclusion),
            () = interrupted => None,
            never = progress => match never {},
        };
        let report = self.report;
        report.interrupted = conclusion.is_none();
        (report.outcome, report.reason) = conclusion.unwrap_or_else(|| match &report.trigger_canary {
            Some(trigger) => (Outcome::Corrupt, format!("interrupted while confirming {trigger}")),
            None => (Outcome::Untested, "interrupted before the time was up".to_owned()),
        });
        report.load = self.load.tally();
        report.requests_sent = report.load.sent;
        if !report.tripped {
            report.elapsed_sec = seconds(self.started.elapsed());
        }
    }

    async fn hunt(&mut self) -> (Outcome, String) {
        let last = match self.soak().await {
            Ok(()) => self.last_canary().await,
            Err(stop) => Err(stop),
        };
        match last {
            Ok(last) | Err(Stop::Lost(last)) => self.conclude(&last),
            Err(Stop::Tripped(trigger)) => (Outcome::Corrupt, self.confirm(&trigger).await),
        }
    }

    /// Runs the load and the canaries until the time is up. The load stops when this returns.
    async fn soak(&mut self) -> Result<(), Stop> {
        let deadline = self.started + self.args.duration;
        let mut workers = JoinSet::new();
        let mut lost = 0;
        loop {
            // The first canary meets an idle server, and so shows what it answers when all is well.
            let sent = Instant::now();
            let canary = self.probe().await?;
            let is_lost =
                matches!(canary.problem, Some(Problem::Rejected | Problem::Unreachable | Problem::Down));
            lost = if is_lost { lost + 1 } else { 0 };
            if lost == GIVE_UP_AT {
                return Err(Stop::Lost(canary));
            }
            if workers.is_empty() && !is_lost {
                workers = self.load.start(self.args.conc, deadline);
            }
            let interval = if is_lost { self.follow_up() } else { self.args.canary_interval };
            tokio::select! {
                () = sleep_until((sent + interval).min(deadline).into()) => {}
                () = self.load.suspicion(), if !is_lost => {}
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        // A slow server gets the time to answer one request, as without any it has not been tested.
        if self.prober.was_right() {
            tokio::select! {
                () = self.load.first_answer() => {}
                () = async { while workers.join_next().await.is_some() {} } => {}
            }
        }
        Ok(())
    }

    /// One more canary after the load, to catch late damage and to show that the server is still up.
    async fn last_canary(&mut self) -> Result<Canary, Stop> {
        let mut last = self.probe().await?;
        for _ in 1..LAST_CANARY_TRIES {
            if last.verdict == Verdict::Healthy || last.problem == Some(Problem::TimedOut) {
                break;
            }
            sleep(self.follow_up()).await;
            last = self.probe().await?;
        }
        Ok(last)
    }

    /// Sends a canary, and trips the hunt if its answer is degenerate.
    async fn probe(&mut self) -> Result<Canary, Stop> {
        let canary = self.ask().await;
        if canary.verdict != Verdict::Degenerate {
            return Ok(canary);
        }
        self.report.tripped = true;
        self.report.elapsed_sec = seconds(self.started.elapsed());
        self.report.in_flight = self.load.in_flight();
        self.report.trigger_canary = Some(canary.clone());
        Err(Stop::Tripped(canary))
    }

    async fn ask(&mut self) -> Canary {
        let canary = self.prober.ask().await;
        if canary.problem == Some(Problem::Down) && self.prober.was_right() {
            self.report.went_down_sec.get_or_insert(seconds(self.started.elapsed()));
        }
        let counts = &mut self.report.canaries;
        let (count, name) = match canary.verdict {
            Verdict::Healthy => (&mut counts.healthy, "healthy"),
            Verdict::Degenerate => (&mut counts.degenerate, "DEGENERATE"),
            Verdict::Inconclusive => (&mut counts.inconclusive, "inconclusive"),
        };
        *count += 1;
        let before = self.report.last_canary.replace(canary.clone());
        let is_news =
            before.is_none_or(|before| (before.verdict, before.problem) != (canary.verdict, canary.problem));
        if is_news || self.report.tripped {
            note(format_args!("[{}] canary {name}, {canary}", clock(self.started.elapsed())));
        }
        canary
    }

    async fn confirm(&mut self, trigger: &Canary) -> String {
        note("tripped: the load is stopped; confirming");
        let mut repeats = 0;
        for _ in 0..CONFIRMATIONS {
            sleep(self.follow_up()).await;
            let canary = self.ask().await;
            repeats += usize::from(canary.verdict == Verdict::Degenerate);
            self.report.confirm_canaries.push(canary);
            self.report.confirmed_persistent = repeats >= PERSISTENT_AT;
        }
        let kind = if self.report.confirmed_persistent { "persistent" } else { "not shown to persist" };
        format!("{kind} ({repeats} of {CONFIRMATIONS} confirmations); {trigger}")
    }

    /// Without a trip, a server is clean only if it stayed up, took load and was right afterwards.
    fn conclude(&self, last: &Canary) -> (Outcome, String) {
        let (load, canaries) = (self.load.tally(), &self.report.canaries);
        if !self.prober.was_right() {
            return (Outcome::Untested, format!("no canary was conclusive; the last was {last}"));
        }
        if last.verdict != Verdict::Healthy {
            return (
                Outcome::Untested,
                format!("the server stopped answering the canary; the last was {last}"),
            );
        }
        if let Some(at) = self.report.went_down_sec {
            return (
                Outcome::Untested,
                format!("the server went down after {at} s, and a restart hides corruption"),
            );
        }
        if load.answered == 0 {
            let cause = load.last_error.map(|error| format!("; the last error was {error:?}"));
            return (Outcome::Untested, format!("no load request was answered{}", cause.unwrap_or_default()));
        }
        if load.corruption_errors > 0 {
            note(format_args!(
                "warning: corruption errors that no canary repeated: {}; see load.suspects in the report",
                load.corruption_errors
            ));
        }
        let reason = format!(
            "load requests: {} answered, {} failed; canaries: {} healthy, {} inconclusive",
            load.answered, load.failed, canaries.healthy, canaries.inconclusive
        );
        (Outcome::Clean, reason)
    }

    fn follow_up(&self) -> Duration {
        self.args.canary_interval.min(FOLLOW_UP)
    }
}

async fn show_progress(load: Arc<Load>, started: Instant, duration: Duration) -> Infallible {
    loop {
        sleep(PROGRESS_INTERVAL).await;
        let (tally, elapsed) = (load.tally(), started.elapsed());
        note(format_args!(
            "[{}] {} left; load: {} sent, {} answered ({} suspicious), {} failed",
            clock(elapsed),
            clock(duration.saturating_sub(elapsed)),
            tally.sent,
            tally.answered,
            tally.suspicious,
            tally.failed
        ));
    }
}

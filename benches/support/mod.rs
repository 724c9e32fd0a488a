//! Times a case beside its baseline, in alternation, so that their ratio survives a noisy machine.
#![allow(dead_code, reason = "each benchmark uses its own part")]

mod read;
pub mod recorded;
pub mod rounds;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::Criterion;
use logitguard::SamplingParams;
use rounds::median;

/// Rows that a case rotates through, so that none stays in the nearest caches.
pub const ROWS: usize = 16;
/// The vocabulary of Qwen.
pub const WIDTH: usize = 151_936;

pub fn top_k() -> SamplingParams {
    SamplingParams::new().with_temperature(0.8).with_top_k(50).with_top_p(0.9)
}

pub fn main_cases() -> [(&'static str, SamplingParams); 4] {
    [
        ("greedy", SamplingParams::greedy()),
        ("top_k", top_k()),
        ("temperature", SamplingParams::new()),
        ("top_p", SamplingParams::new().with_top_p(0.95)),
    ]
}

/// Reads the bytes once, in one stream.
pub fn bare_read(bytes: &[u8]) {
    black_box(read::read::<1>(bytes));
}

/// Criterion, and a table of ratios that is printed at the end.
pub struct Comparison {
    criterion: Criterion,
    table: Vec<String>,
}

impl Comparison {
    pub fn new() -> Self {
        let criterion = Criterion::default()
            .warm_up_time(Duration::from_millis(200))
            .measurement_time(Duration::from_secs(1))
            .sample_size(20);
        Self { criterion: criterion.configure_from_args(), table: Vec::new() }
    }

    /// Both closures take the index of a row. One iteration is a round of all [`ROWS`].
    pub fn run(
        &mut self,
        name: &str,
        mut case: impl FnMut(usize),
        against: &str,
        mut baseline: impl FnMut(usize),
    ) {
        self.run_rounds(
            name,
            ROWS,
            || (0..ROWS).for_each(&mut case),
            against,
            || (0..ROWS).for_each(&mut baseline),
        );
    }

    /// Each closure does a round of `rows` rows.
    pub fn run_rounds(
        &mut self,
        name: &str,
        rows: usize,
        mut case: impl FnMut(),
        against: &str,
        mut baseline: impl FnMut(),
    ) {
        let mut rounds = Vec::new();
        self.criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|iterations| {
                let start = rounds.len();
                rounds.extend((0..iterations).map(|_| (round(&mut baseline), round(&mut case))));
                rounds[start..].iter().map(|&(_, case)| case).sum()
            });
        });
        if rounds.len() > 1 {
            let micros = |time: Duration| time.as_secs_f64() * 1e6 / rows as f64;
            let ours = median(rounds.iter().map(|&(_, case)| micros(case)));
            let theirs = median(rounds.iter().map(|&(baseline, _)| micros(baseline)));
            let ratio = median(rounds.iter().map(|&(baseline, case)| case.div_duration_f64(baseline)));
            self.table.push(format!("| {name} | {ours:.1} | {against} | {theirs:.1} | {ratio:.3} |"));
        }
    }

    pub fn print(self) {
        if !self.table.is_empty() {
            println!(
                "| Case | us a row | Baseline | us a row | Ratio |\n|---|---|---|---|---|\n{}",
                self.table.join("\n")
            );
        }
    }
}

/// Times the second of two rounds, so that neither side pays for what the other left in the caches.
fn round(work: &mut impl FnMut()) -> Duration {
    work();
    let start = Instant::now();
    work();
    start.elapsed()
}

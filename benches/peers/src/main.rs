//! The Rust side of `scripts/bench-peers`: it writes the rows, or times one sampler on one case.

#[path = "../../../tests/common/mod.rs"]
mod common;
#[path = "../../support/read.rs"]
mod read;
mod rounds;
mod samplers;

use std::error::Error;
use std::fs;
use std::time::Duration;

use logitguard::SamplingParams;
use rounds::Rounds;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "expected `rows FILE WIDTH` or `logitguard|candle FILE WIDTH [NAME=VALUE]...`";

fn write_rows(path: &str, width: usize) -> Result<()> {
    let rows = (0..common::REAL_ROWS).flat_map(|row| common::real_row_of_width(row, width));
    Ok(fs::write(path, rows.flat_map(f32::to_ne_bytes).collect::<Vec<_>>())?)
}

fn read_rows(path: &str, width: usize) -> Result<Vec<Vec<f32>>> {
    let values: Vec<_> = fs::read(path)?.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect();
    Ok(values.chunks_exact(width).map(Vec::from).collect())
}

/// Blocks of our rounds alternate with blocks of each way to read, so that all meet the same machine.
/// A read is slow just after other work, which would flatter us, so every block has its own warm-up.
fn time_logitguard(rows: &[Vec<f32>], params: SamplingParams) -> Result<Value> {
    const BLOCKS: usize = 16;
    const WARM_UP: Duration = Duration::from_millis(5);

    let mut step = samplers::logitguard(rows, params)?;
    let mut ours = Rounds::new(rows.len());
    let mut reads = read::WAYS.map(|read| (read, Rounds::new(rows.len())));
    for _ in 0..BLOCKS {
        ours.record(WARM_UP, Duration::from_millis(30), &mut step);
        for (read, rounds) in &mut reads {
            rounds.record(WARM_UP, Duration::from_millis(5), |row| read(bytemuck::cast_slice(&rows[row])));
        }
    }
    let read_us = reads.into_iter().map(|(_, rounds)| rounds.median_micros()).reduce(f64::min);
    let tokens: Vec<_> = (0..rows.len()).map(step).collect();
    Ok(json!({ "us": ours.median_micros(), "read_us": read_us, "tokens": tokens }))
}

fn time_candle(rows: &[Vec<f32>], params: SamplingParams) -> Result<Value> {
    let mut step = samplers::candle(rows, params)?;
    let mut rounds = Rounds::new(rows.len());
    rounds.record(Duration::from_millis(50), Duration::from_millis(500), &mut step);
    let tokens: Vec<_> = (0..rows.len()).map(step).collect();
    Ok(json!({ "us": rounds.median_micros(), "tokens": tokens }))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rows", path, width] => write_rows(path, width.parse()?),
        [sampler @ ("logitguard" | "candle"), path, width, ref pairs @ ..] => {
            let mut params = json!({});
            for pair in pairs {
                let (name, value) = pair.split_once('=').ok_or(USAGE)?;
                params[name] = value.parse()?;
            }
            let time = if sampler == "candle" { time_candle } else { time_logitguard };
            println!("{}", time(&read_rows(path, width.parse()?)?, serde_json::from_value(params)?)?);
            Ok(())
        }
        _ => Err(USAGE.into()),
    }
}

//! The Rust side of `scripts/bench-peers`: it times one sampler on one case, or writes the rows for llama.cpp.

#[path = "../../support/read.rs"]
mod read;
#[path = "../../support/recorded.rs"]
mod recorded;
#[path = "../../support/rounds.rs"]
mod rounds;

use std::error::Error;

use candle_core::{Device, Tensor};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use logitguard::SamplingParams;
use recorded::Recorded;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "expected `rows RECORDING FILE` or `logitguard|candle RECORDING [NAME=VALUE]...`";

/// From the index of a row to a token. The tensors are made beforehand, as a model would hand them over.
fn candle(rows: &[Vec<f32>], params: &SamplingParams) -> Result<impl FnMut(usize) -> u32> {
    let (temperature, k, p) =
        (f64::from(params.temperature()), params.top_k() as usize, f64::from(params.top_p()));
    let sampling = match (k > 0, p < 1.0) {
        _ if temperature == 0.0 => Sampling::ArgMax,
        (false, false) => Sampling::All { temperature },
        (true, false) => Sampling::TopK { k, temperature },
        (false, true) => Sampling::TopP { p, temperature },
        (true, true) => Sampling::TopKThenTopP { k, p, temperature },
    };
    let mut processor = LogitsProcessor::from_sampling(1, sampling);
    let tensors = rows.iter().map(|row| Tensor::new(&row[..], &Device::Cpu));
    let tensors = tensors.collect::<candle_core::Result<Vec<_>>>()?;
    Ok(move |row: usize| processor.sample(&tensors[row]).unwrap())
}

fn time(rows: &[Vec<f32>], mut step: impl FnMut(usize) -> u32) -> Value {
    let timing = rounds::time_rows(rows, &mut step);
    let tokens = Vec::from_iter((0..rows.len()).map(step));
    json!({ "us": timing.mean, "worst_us": timing.worst, "read_us": timing.read, "tokens": tokens })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rows", recording, path] => {
            let rows = Recorded::read(recording.as_ref())?.rows;
            std::fs::write(path, bytemuck::cast_slice(&rows.concat()))?;
            println!("{}", rows[0].len());
        }
        [sampler @ ("logitguard" | "candle"), recording, ref pairs @ ..] => {
            let mut params = json!({});
            for pair in pairs {
                let (name, value) = pair.split_once('=').ok_or(USAGE)?;
                params[name] = value.parse().unwrap_or_else(|_| value.into());
            }
            let (recorded, params) = (Recorded::read(recording.as_ref())?, serde_json::from_value(params)?);
            let timing = match sampler {
                "candle" => time(&recorded.rows, candle(&recorded.rows, &params)?),
                _ => time(&recorded.rows, recorded.stepper(params)?),
            };
            println!("{timing}");
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

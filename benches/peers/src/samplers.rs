//! Each sampler as a closure from the index of a row to a token.

use candle_core::{Device, Tensor};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use logitguard::{Logits, RequestState, Sampler, SamplerConfig, SamplingParams, Step};

use crate::Result;

const SEED: u64 = 1;

/// The whole public call, in the default configuration: guard on, one thread.
pub fn logitguard(rows: &[Vec<f32>], params: SamplingParams) -> Result<impl FnMut(usize) -> u32> {
    let width = rows.first().ok_or("there are no rows")?.len();
    let mut sampler = Sampler::cpu(SamplerConfig::new(width))?;
    let slots = [sampler.resume(&RequestState::new(params.with_seed(SEED), &[0]))?];
    let mut steps = 0usize;
    Ok(move |row: usize| {
        let ticket = sampler.submit(Logits::new(&rows[row], width).unwrap(), Step::new(&slots)).unwrap();
        let token = sampler.wait(ticket).unwrap().next().unwrap().tokens().unwrap()[0];
        steps += 1;
        // The history stays short, however long the benchmark runs.
        if steps.is_multiple_of(256) {
            sampler.truncate(slots[0], 0).unwrap();
        }
        token
    })
}

/// The tensors are made beforehand, as a model would hand them over.
pub fn candle(rows: &[Vec<f32>], params: SamplingParams) -> Result<impl FnMut(usize) -> u32> {
    let (temperature, k, p) =
        (f64::from(params.temperature()), params.top_k() as usize, f64::from(params.top_p()));
    let sampling = match (k > 0, p < 1.0) {
        _ if temperature == 0.0 => Sampling::ArgMax,
        (false, false) => Sampling::All { temperature },
        (true, false) => Sampling::TopK { k, temperature },
        (false, true) => Sampling::TopP { p, temperature },
        (true, true) => Sampling::TopKThenTopP { k, p, temperature },
    };
    let mut processor = LogitsProcessor::from_sampling(SEED, sampling);
    let tensors = rows.iter().map(|row| Tensor::new(&row[..], &Device::Cpu));
    let tensors = tensors.collect::<candle_core::Result<Vec<_>>>()?;
    Ok(move |row: usize| processor.sample(&tensors[row]).unwrap())
}

//! What audits and canaries cost the bundled model, on two threads: `cargo bench --features models --bench audits`.

use std::time::{Duration, Instant};

use logitguard::engine::{Engine, EngineConfig, Request};
use logitguard::health::HealthConfig;
use logitguard::models::{Checkpoint, Llama};
use logitguard::{BoxError, SamplingParams};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const BATCH: u32 = 14;

fn engine(health: Option<HealthConfig>) -> Result<Engine<Llama>, BoxError> {
    Ok(Engine::new(Checkpoint::open(MODEL)?.load_model(2)?, EngineConfig::new().with_health(health))?)
}

fn request(number: u32) -> Request {
    let prompt = Vec::from_iter((0..64).map(|index| 100 + (64 * number + index) * 31 % 40_000));
    Request::new(prompt, SamplingParams::greedy().with_ignore_eos(true).with_max_tokens(128))
}

/// The median, over rounds, of a verified request's time over an unverified one's.
fn verifying() -> Result<f64, BoxError> {
    let (mut engine, mut ratios) = (engine(None)?, Vec::new());
    let mut time = |request| -> Result<Duration, BoxError> {
        let (start, handle) = (Instant::now(), engine.submit(request)?);
        engine.wait(&handle)?;
        Ok(start.elapsed())
    };
    for round in 0..5 {
        ratios.push(time(request(round).with_verify(true))?.div_duration_f64(time(request(round))?));
    }
    ratios.sort_by(f64::total_cmp);
    Ok(ratios[ratios.len() / 2])
}

/// Two engines with the same full batch take their steps in turn, so that both meet the same machine. Returns the time
/// that the canaries add in each period, as a share of that period.
fn canaries() -> Result<f64, BoxError> {
    const PERIODS: u64 = 8;
    // Shorter than the default, which would only add steps without a canary.
    let health = HealthConfig::new().with_canary_period(Duration::from_secs(2));
    let (mut engines, mut times) = ([engine(Some(health))?, engine(None)?], [Duration::ZERO; 2]);
    while engines[0].stats().decoding_canaries_passed < PERIODS {
        for (engine, time) in engines.iter_mut().zip(&mut times) {
            (engine.open_requests() as u32..BATCH)
                .try_for_each(|number| engine.submit(request(number)).map(drop))?;
            let start = Instant::now();
            engine.step();
            *time += start.elapsed();
        }
    }
    let added = (times[0].as_secs_f64() - times[1].as_secs_f64()) / PERIODS as f64;
    Ok(added / HealthConfig::new().canary_period().as_secs_f64())
}

fn main() -> Result<(), BoxError> {
    println!("| Verifying a prompt of 64 and an answer of 128 adds | {:.1}% |", 100.0 * (verifying()? - 1.0));
    println!("| Both canaries take, of an engine with {BATCH} requests | {:.1}% |", 100.0 * canaries()?);
    Ok(())
}

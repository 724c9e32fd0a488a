//! Warm-up, the canary, the verdict, statistics and prompt logprobs, on every backend.

#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "models")]
mod finite;
mod monitor;
mod prompt_logprobs;
#[cfg(feature = "cuda")]
mod refuted;
#[cfg(feature = "cuda")]
mod refuted_runs;
#[cfg(feature = "cuda")]
mod sabotage;
mod statistics;
#[cfg(feature = "models")]
mod tiny_model;
mod verdicts;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use common::{BACKENDS, Rng};
use logitguard::engine::{Engine, EngineConfig, Request, RequestError, RequestHandle};
use logitguard::health::HealthConfig;
use logitguard::inject::Inject;
use logitguard::model::{Batch, Model, ModelSpec};
use logitguard::{
    Backend, BoxError, DegenerateTokens, Logits, Sampler, SamplerConfig, SamplingParams, TokenId,
};

const VOCAB: usize = 50;
const PAD: TokenId = 7;
/// No test waits this long.
const NEVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mood {
    #[default]
    Well,
    /// Adds this to every other logit.
    Skewed(f32),
    Erring,
    Panicking,
}

/// Its logits follow from a token and its position. Its mood can be changed from outside.
#[derive(Default)]
struct Toy {
    mood: Rc<Cell<Mood>>,
    batch_invariant: bool,
    logits: Vec<f32>,
}

fn toy_row(token: TokenId, position: usize) -> Vec<f32> {
    let mut rng = Rng(u64::from(token) << 32 | position as u64);
    (0..VOCAB).map(|_| 4.0 * rng.unit()).collect()
}

impl Model for Toy {
    fn spec(&self) -> ModelSpec {
        let declared = DegenerateTokens::new([PAD]).unwrap();
        ModelSpec::new(VOCAB, 200).with_degenerate_tokens(declared).with_batch_invariant(self.batch_invariant)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        self.logits.clear();
        for sequence in batch.sequences() {
            let inputs = sequence.token_ids().iter().zip(sequence.positions());
            let wanted = inputs.skip(sequence.token_ids().len() - sequence.logit_rows());
            self.logits.extend(wanted.flat_map(|(&token, position)| toy_row(token, position)));
        }
        match self.mood.get() {
            Mood::Well => {}
            Mood::Skewed(skew) => self.logits.iter_mut().step_by(2).for_each(|logit| *logit += skew),
            Mood::Erring => return Err("out of memory".into()),
            Mood::Panicking => panic!("the model broke"),
        }
        Ok(Logits::new(&self.logits, VOCAB)?)
    }
}

/// Canaries run only when a fault or the test calls for one.
fn config() -> EngineConfig {
    EngineConfig::new().with_health(HealthConfig::new().with_canary_period(NEVER).with_canary_gap(NEVER))
}

/// Every backend, with overlap off and on.
fn settings() -> impl Iterator<Item = (Backend, EngineConfig)> {
    let both = |&backend: &Backend| [false, true].map(|overlap| (backend, config().with_overlap(overlap)));
    BACKENDS
        .iter()
        .flat_map(both)
        .inspect(|(backend, config)| println!("on {backend:?}, overlap {}", config.overlap()))
}

fn engine<M: Model>(
    model: M,
    (backend, config): (Backend, EngineConfig),
    adjust: impl FnOnce(SamplerConfig) -> SamplerConfig,
) -> logitguard::Result<Engine<M>> {
    let sampler = Sampler::new(backend, adjust(model.spec().sampler_config()))?;
    Engine::with_sampler(model, sampler, config)
}

fn injected(fault: &str) -> Inject<Toy> {
    Inject::new(Toy::default(), fault.parse().unwrap()).unwrap()
}

fn request(seed: u32, max_tokens: usize) -> Request {
    Request::new(
        [1 + seed % 40, 2, 3],
        SamplingParams::new().with_seed(u64::from(seed)).with_max_tokens(max_tokens),
    )
}

fn drain<M: Model>(engine: &mut Engine<M>) {
    for _ in 0..10_000 {
        if !engine.has_work() {
            return;
        }
        engine.step();
    }
    panic!("the engine never rests");
}

/// `ok`, or the code of the request's error.
fn code(handle: &RequestHandle) -> &'static str {
    handle.result().expect("no caller is left hanging").err().as_ref().map_or("ok", RequestError::code)
}

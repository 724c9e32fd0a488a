//! Corrupts a model's logits on purpose, to rehearse failures.
//!
//! `Counting` is the example in [`model`](crate::model).
//!
//! ```
//! # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
//! # use toy::Counting;
//! use logitguard::SamplingParams;
//! use logitguard::engine::{Engine, EngineConfig, Request};
//! use logitguard::inject::Inject;
//!
//! let model = Inject::new(Counting::default(), "nan@2".parse()?)?;
//! let mut engine = Engine::new(model, EngineConfig::new())?;
//! let handle = engine.submit(Request::new([0], SamplingParams::greedy()))?;
//! assert_eq!(engine.wait(&handle).unwrap_err().code(), "nan_logits");
//! # Ok::<(), logitguard::Error>(())
//! ```

use std::str::FromStr;

use super::model::{Batch, KvLayout, Model, ModelSpec};
use crate::base::{BoxError, Error, Result, TokenId, check_ids};
use crate::logits::Logits;

/// What to corrupt, and when: `KIND@N` or `KIND@N+`.
///
/// `KIND@N` hits the first sampled row of the Nth step, counted from 1 among the steps that sample
/// after warm-up, and so never the canary. `KIND@N+` hits every row from then on; `@0+` includes
/// warm-up. The kinds:
///
/// | Kind | The row |
/// |---|---|
/// | `nan` | is all NaN |
/// | `inf` | has one +inf |
/// | `stuck=ID` | is won by that token |
/// | `drift` | has a fixed offset of up to ±0.25 for each id, and stays finite |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Injection {
    kind: Kind,
    step: u64,
    persists: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Nan,
    Inf,
    Stuck(TokenId),
    Drift,
}

impl FromStr for Injection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (kind, when) = text.split_once('@')?;
            let kind = match kind {
                "nan" => Kind::Nan,
                "inf" => Kind::Inf,
                "drift" => Kind::Drift,
                _ => Kind::Stuck(kind.strip_prefix("stuck=").and_then(digits)?),
            };
            let (step, persists) = when.strip_suffix('+').map_or((when, false), |step| (step, true));
            let step = digits(step).filter(|&step| step > 0 || persists)?;
            Some(Self { kind, step, persists })
        };
        let expected = "KIND@N (from 1) or KIND@N+ (from 0), where KIND is nan, inf, stuck=ID or drift";
        parse().ok_or_else(|| Error::invalid("injection", format_args!("{text:?}"), expected))
    }
}

/// `parse` alone takes a leading `+`, and would read `nan@+3`, a slip for `nan@3+`, as `nan@3`.
fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

impl Kind {
    fn corrupt(self, row: &mut [f32]) {
        match self {
            Self::Nan => row.fill(f32::NAN),
            Self::Inf => row[0] = f32::INFINITY,
            Self::Stuck(id) => row[id as usize] = row.iter().copied().fold(0.0, f32::max) + 1e4,
            Self::Drift => {
                for (id, logit) in (0u32..).zip(row) {
                    *logit += (id.wrapping_mul(0x9E37_79B9) >> 24) as f32 / 512.0 - 0.25;
                }
            }
        }
    }
}

/// A model whose logits an [`Injection`] corrupts. They must be in host memory.
///
/// It never [takes device tokens](Model::takes_device_tokens), so that the row which it hits is always
/// one of a running request.
#[derive(Debug)]
pub struct Inject<M> {
    model: M,
    injection: Injection,
    vocab_size: usize,
    steps: u64,
    corrupted: Vec<f32>,
}

impl<M: Model> Inject<M> {
    /// Wraps `model`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the vocabulary is empty, or a stuck token lies past it.
    pub fn new(model: M, injection: Injection) -> Result<Self> {
        let vocab_size = model.spec().vocab_size();
        let id = if let Kind::Stuck(id) = injection.kind { id } else { 0 };
        check_ids("injection", [&id], vocab_size)?;
        Ok(Self { model, injection, vocab_size, steps: 0, corrupted: Vec::new() })
    }
}

impl<M: Model> Model for Inject<M> {
    fn spec(&self) -> ModelSpec {
        self.model.spec()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        self.model.allocate_kv(layout)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        let Injection { kind, step, persists } = self.injection;
        let (logits, rows) = (self.model.forward(batch)?, batch.logit_rows());
        let sampled = batch.first_sampled_row().filter(|_| !batch.is_warm_up());
        self.steps += u64::from(sampled.is_some());
        let hit = match sampled {
            _ if persists && self.steps >= step => 0..rows,
            Some(row) if self.steps == step => row..row + 1,
            _ => 0..0,
        };
        if hit.is_empty() {
            return Ok(logits);
        }
        logits.check(rows, self.vocab_size)?;
        self.corrupted.clear();
        for row in 0..rows {
            self.corrupted.extend(logits.on_host()?.row(row, self.vocab_size).values());
        }
        let hit = &mut self.corrupted[hit.start * self.vocab_size..hit.end * self.vocab_size];
        hit.chunks_exact_mut(self.vocab_size).for_each(|row| kind.corrupt(row));
        Ok(Logits::new(&self.corrupted, self.vocab_size)?)
    }
}

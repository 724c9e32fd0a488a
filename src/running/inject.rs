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

use std::collections::HashMap;
use std::ops::Range;
use std::str::FromStr;

use super::model::{Batch, KvLayout, Model, ModelSpec, Sequence};
use crate::base::{BoxError, Error, Result, TokenId, check_ids};
use crate::logits::Logits;

/// What to corrupt, and when: `KIND@N` or `KIND@N+`.
///
/// `KIND@N` hits the first sampled row of the Nth step, counted from 1 among the steps that sample
/// after warm-up, and so never a canary or an audit. If that step has no row that the kind can hit, it waits for one.
/// `KIND@N+` hits every such row from then on; `@0+` includes warm-up. The kinds:
///
/// | Kind | The row |
/// |---|---|
/// | `nan` | is all NaN |
/// | `inf` | has one +inf |
/// | `stuck=ID` | is won by that token |
/// | `drift` | has a fixed offset of up to ±0.25 for each id, and stays finite |
/// | `zero` | is all zeros |
/// | `hole` | has zeros in one eighth |
/// | `stale` | is that of the position before. It spares a loop on one token, where a repeat is no fault |
/// | `swap` | changes places with the row of another sequence |
/// | `kv` | is computed after other tokens have been written to its sequence's first KV block |
/// | `decode-drift` | has a fixed offset of up to ±4 for each id, unless it is part of a prefill |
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
    Zero,
    Hole,
    Stale,
    Swap,
    Kv,
    DecodeDrift,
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
                "zero" => Kind::Zero,
                "hole" => Kind::Hole,
                "stale" => Kind::Stale,
                "swap" => Kind::Swap,
                "kv" => Kind::Kv,
                "decode-drift" => Kind::DecodeDrift,
                _ => Kind::Stuck(kind.strip_prefix("stuck=").and_then(digits)?),
            };
            let (step, persists) = when.strip_suffix('+').map_or((when, false), |step| (step, true));
            let step = digits(step).filter(|&step| step > 0 || persists)?;
            Some(Self { kind, step, persists })
        };
        let expected = "KIND@N (from 1) or KIND@N+ (from 0), where KIND is nan, inf, stuck=ID, drift, \
            zero, hole, stale, swap, kv or decode-drift";
        parse().ok_or_else(|| Error::invalid("injection", format_args!("{text:?}"), expected))
    }
}

/// `parse` alone takes a leading `+`, and would read `nan@+3`, a slip for `nan@3+`, as `nan@3`.
fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn drift(row: &mut [f32], most: f32) {
    for (id, logit) in (0u32..).zip(row) {
        *logit += most * ((id.wrapping_mul(0x9E37_79B9) >> 24) as f32 / 128.0 - 1.0);
    }
}

/// A sequence that is hit, and which of the batch's rows.
type Victim<'a> = (Sequence<'a>, Range<usize>);

/// A KV block, and a position in it.
type Place = (u32, usize);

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
    /// Whether an injection for one step has struck.
    is_spent: bool,
    block_size: usize,
    /// For `stale`: the token and the row at each place for which the last step gave one.
    last_rows: HashMap<Place, (TokenId, Vec<f32>)>,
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
        let (last_rows, corrupted) = Default::default();
        Ok(Self {
            model,
            injection,
            vocab_size,
            steps: 0,
            is_spent: false,
            block_size: 1,
            last_rows,
            corrupted,
        })
    }

    fn place(&self, sequence: Sequence<'_>, position: usize) -> Option<Place> {
        Some((*sequence.blocks().get(position / self.block_size)?, position))
    }

    /// The row that the last step gave `sequence`, if that followed another token than this step's one row does.
    fn stale_row(&self, sequence: Sequence<'_>) -> Option<&[f32]> {
        let (token, row) =
            self.last_rows.get(&self.place(sequence, sequence.positions().start.checked_sub(1)?)?)?;
        (is_decoding(sequence) && *token != sequence.token_ids()[0]).then_some(row)
    }

    fn victims<'a>(&self, batch: &'a Batch) -> Vec<Victim<'a>> {
        let Injection { kind, step, persists } = self.injection;
        if self.steps < step || !persists && (self.is_spent || batch.is_warm_up()) {
            return Vec::new();
        }
        let victims = with_rows(batch).filter_map(|(sequence, rows)| {
            let first_sampled = rows.end - sequence.sampled_rows();
            let rows = if persists { rows } else { first_sampled..rows.end.min(first_sampled + 1) };
            let can_be_hit = match kind {
                Kind::Stale => self.stale_row(sequence).is_some(),
                Kind::Kv => sequence.positions().start > 0,
                Kind::DecodeDrift => is_decoding(sequence),
                Kind::Nan
                | Kind::Inf
                | Kind::Stuck(_)
                | Kind::Drift
                | Kind::Zero
                | Kind::Hole
                | Kind::Swap => true,
            };
            (can_be_hit && !rows.is_empty()).then_some((sequence, rows))
        });
        let at_once = if kind == Kind::Swap { 2 } else { 1 };
        let mut victims = Vec::from_iter(victims.take(if persists { usize::MAX } else { at_once }));
        victims.truncate(victims.len() / at_once * at_once);
        victims
    }

    /// Runs other tokens in the first KV block of `sequence`, as a stray transfer would leave it.
    fn overwrite_block(&mut self, sequence: Sequence<'_>) -> Result<(), BoxError> {
        let positions = 0..sequence.positions().start.min(self.block_size) as u64;
        let tokens =
            Vec::from_iter(positions.map(|at| ((self.steps + 31 * at) % self.vocab_size as u64) as TokenId));
        let mut batch = Batch::new();
        batch.push(&tokens, 0, sequence.blocks(), 0)?;
        self.model.forward(&batch).map(drop)
    }

    fn corrupt(&mut self, victims: &[Victim<'_>]) {
        let (width, mut logits) = (self.vocab_size, std::mem::take(&mut self.corrupted));
        for (index, (sequence, rows)) in victims.iter().enumerate() {
            let (earlier, own) = logits[..rows.end * width].split_at_mut(rows.start * width);
            let each = own.chunks_exact_mut(width);
            match self.injection.kind {
                Kind::Nan => own.fill(f32::NAN),
                Kind::Inf => each.for_each(|row| row[0] = f32::INFINITY),
                Kind::Stuck(id) => {
                    each.for_each(|row| row[id as usize] = row.iter().copied().fold(0.0, f32::max) + 1e4)
                }
                Kind::Drift => each.for_each(|row| drift(row, 0.25)),
                Kind::DecodeDrift => each.for_each(|row| drift(row, 4.0)),
                Kind::Zero => own.fill(0.0),
                Kind::Hole => each.for_each(|row| row[width / 2..][..width.div_ceil(8)].fill(0.0)),
                Kind::Stale => {
                    self.stale_row(*sequence).into_iter().for_each(|row| own[..width].copy_from_slice(row))
                }
                Kind::Swap if index % 2 == 1 => {
                    own[..width].swap_with_slice(&mut earlier[victims[index - 1].1.start * width..][..width]);
                }
                Kind::Swap | Kind::Kv => {}
            }
        }
        self.corrupted = logits;
    }

    fn remember_rows(&mut self, batch: &Batch) {
        let mut kept = HashMap::new();
        for (sequence, rows) in with_rows(batch) {
            for (row, (position, &token)) in
                rows.rev().zip(sequence.positions().zip(sequence.token_ids()).rev())
            {
                let values = self.corrupted[row * self.vocab_size..][..self.vocab_size].to_vec();
                kept.extend(self.place(sequence, position).map(|place| (place, (token, values))));
            }
        }
        self.last_rows = kept;
    }
}

/// Each sequence of a batch, with its rows of logits.
fn with_rows(batch: &Batch) -> impl Iterator<Item = Victim<'_>> {
    batch.sequences().scan(0, |end, sequence| {
        *end += sequence.logit_rows();
        Some((sequence, *end - sequence.logit_rows()..*end))
    })
}

/// Whether a sequence goes on with one token and any drafts.
fn is_decoding(sequence: Sequence<'_>) -> bool {
    let tokens = sequence.token_ids().len();
    sequence.positions().start > 0
        && sequence.logit_rows() == tokens
        && tokens == sequence.sampled_rows().max(1)
}

impl<M: Model> Model for Inject<M> {
    fn spec(&self) -> ModelSpec {
        self.model.spec()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        self.block_size = layout.block_size();
        self.model.allocate_kv(layout)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        let (Injection { kind, persists, .. }, rows) = (self.injection, batch.logit_rows());
        self.steps += u64::from(!batch.is_warm_up() && batch.sequences().any(|it| it.sampled_rows() > 0));
        let remembers = kind == Kind::Stale && (persists || !self.is_spent);
        let victims = self.victims(batch);
        self.is_spent |= !victims.is_empty();
        if kind == Kind::Kv {
            victims.iter().try_for_each(|&(sequence, _)| self.overwrite_block(sequence))?;
        }
        if victims.is_empty() && !remembers {
            return self.model.forward(batch);
        }
        let logits = self.model.forward(batch)?;
        logits.check(rows, self.vocab_size)?;
        self.corrupted.clear();
        for row in 0..rows {
            self.corrupted.extend(logits.on_host()?.row(row, self.vocab_size).values());
        }
        self.corrupt(&victims);
        if remembers {
            self.remember_rows(batch);
        }
        Ok(Logits::new(&self.corrupted, self.vocab_size)?)
    }
}

//! The audit: a sequence is computed again, and each of its rows must agree with the witness that was kept of it.
//!
//! That shows what no row shows by itself: a wrong KV block, a row that went to another request, or a decoding
//! kernel that has drifted from the prefill's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Runner;
use crate::backend::incident::Incident;
use crate::backend::witness::Witness;
use crate::base::{Error, Result, TokenId};
use crate::rules::end::Fault;
use crate::rules::state::RequestState;
use crate::running::model::Model;
use crate::running::stats::Stats;
use crate::sampling::sampler::Score;

/// A sequence, and the witnesses of its last tokens. Clones share their memory.
///
/// Prefill its [`positions`](Self::positions) with [`Schedule::push_audit`](super::Schedule::push_audit), in one
/// chunk or in several. It has passed once every chunk has. It needs no slot.
///
/// ```
/// # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
/// # use logitguard::model::{KvLayout, Model};
/// # use logitguard::{Sampler, SamplingParams};
/// use logitguard::runner::{Audit, Chunk, Runner, Schedule};
///
/// # let model = toy::Counting::default();
/// # let sampler = Sampler::cpu(model.spec().sampler_config())?;
/// let mut runner = Runner::new(model, sampler, KvLayout::new(2, 16)?)?;
/// let slot = runner.sampler_mut().admit(&SamplingParams::greedy(), &[0, 1])?;
/// let mut witnesses = Vec::new();
/// for positions in [0..2, 2..3] {
///     let mut schedule = Schedule::new();
///     schedule.push(Chunk::new(slot, positions, &[0]));
///     let ticket = runner.submit(&schedule)?;
///     witnesses.extend(runner.wait(ticket)?.requests()[0].outcome().unwrap().witnesses());
/// }
///
/// let audit = Audit::new(runner.sampler_mut().release(slot)?, witnesses)?;
/// let mut schedule = Schedule::new();
/// schedule.push_audit(&audit, audit.positions(), &[1]);
/// let ticket = runner.submit(&schedule)?;
/// assert_eq!(runner.wait(ticket)?.audits(), [Ok(())]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Audit(Arc<Record>);

#[derive(Debug)]
struct Record {
    state: RequestState,
    witnesses: Vec<Witness>,
    /// Whether a chunk has failed since the first one. Later chunks, which may be under way by then, are no news.
    has_failed: AtomicBool,
}

impl Audit {
    /// `witnesses` are those of the last tokens of `state`, in order: of its output, and before those of any prompt
    /// tokens that were scored.
    ///
    /// # Errors
    /// [`Error::Shape`] if there is no witness, or one for the first token, which no row gave.
    pub fn new(state: RequestState, witnesses: Vec<Witness>) -> Result<Self> {
        let tokens = state.tokens().len();
        if !(1..tokens).contains(&witnesses.len()) {
            let expected = format_args!("at least 1, and fewer than the {tokens} tokens of the history");
            return Err(Error::shape("witnesses", witnesses.len(), expected));
        }
        Ok(Self(Arc::new(Record { state, witnesses, has_failed: false.into() })))
    }

    /// The positions to run: all but the last token's.
    pub fn positions(&self) -> Range<usize> {
        0..self.tokens().len() - 1
    }

    /// The first position whose row is compared. Earlier ones need no logits.
    pub fn first_compared(&self) -> usize {
        self.positions().end - self.0.witnesses.len()
    }

    pub(super) fn tokens(&self) -> &[TokenId] {
        self.0.state.tokens()
    }
}

/// Some positions of an audit, as part of one step.
#[derive(Clone, Debug)]
pub(super) struct AuditChunk {
    pub audit: Audit,
    pub positions: Range<usize>,
}

impl AuditChunk {
    /// The positions of the tokens that its rows are scored against.
    pub fn compared(&self) -> Range<usize> {
        self.audit.first_compared().max(self.positions.start).min(self.positions.end) + 1
            ..self.positions.end + 1
    }

    pub fn is_last(&self) -> bool {
        self.positions.end == self.audit.positions().end
    }

    /// Takes its scores from the front of `scores`. A corrupt row fails it under either NaN policy.
    pub fn judge(&self, scores: &mut impl Iterator<Item = Score>, tolerance: f32) -> Result<(), Fault> {
        let verdicts = self.compared().zip(scores).map(|(position, score)| {
            score.corruption().map_or(score.logprobs(), Err)?;
            let kept = &self.audit.0.witnesses[position - 1 - self.audit.first_compared()];
            let agrees = score.witness().is_some_and(|again| again.agrees(kept, tolerance));
            agrees.then_some(()).ok_or(Fault::AuditMismatch { position })
        });
        // The scores after a failure must be taken too.
        verdicts.fold(Ok(()), Result::and)
    }
}

impl<M: Model> Runner<M> {
    /// Passes the verdict on a chunk on to the statistics, the monitor and the incident handler.
    pub(super) fn note_audit(&mut self, chunk: &AuditChunk, verdict: Result<(), Fault>, stats: &mut Stats) {
        let has_failed = &chunk.audit.0.has_failed;
        if chunk.positions.start > 0 && has_failed.load(Ordering::Relaxed) {
            return;
        }
        has_failed.store(verdict.is_err(), Ordering::Relaxed);
        stats.audits_passed += u64::from(verdict.is_ok() && chunk.is_last());
        let Err(fault) = verdict else { return };
        stats.audits_failed += 1;
        self.report_trouble(fault, true);
        if let (Fault::AuditMismatch { position }, Some(_)) = (fault, &self.on_incident) {
            let mut state = chunk.audit.0.state.clone();
            state.tokens.truncate(position.max(state.prompt_len));
            state.end = None;
            self.hand_over(&Incident::of_audit(fault, state, self.sampler.config()));
        }
    }
}

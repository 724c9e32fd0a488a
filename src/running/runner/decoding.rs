//! The decoding canary: a fixed sequence whose last tokens are decoded one to a step, among live traffic.
//!
//! It is an [audit](super::audit) the other way round: a prefill gives the witnesses, and decoding must agree with
//! them. There is a short sequence and a long one, and each decodes across the border of two KV blocks. One is
//! due whenever the [scoring canary](super::watch) has passed.

use super::audit::{Audit, AuditChunk};
use super::watch::{CANARY_ROWS, Watch, explain};
use super::{Runner, Schedule};
use crate::base::{BoxError, Error, Result, TokenId, check_range};
use crate::rules::end::Fault;
use crate::rules::params::SamplingParams;
use crate::rules::state::RequestState;
use crate::running::health::{CanaryResult, Health};
use crate::running::model::Model;
use crate::running::stats::Stats;

/// About where the short and the long sequence decode.
const DEPTHS: [usize; 2] = [16, 256];
/// Under load and while all is well, one canary in so many is long.
const LONG_EVERY: u32 = 4;
/// The most tokens of prefill that it adds to a step.
const CHUNK: usize = 64;

pub(super) struct DecodingCanary {
    /// The short one, then the long one.
    sequences: [Audit; 2],
    run: Option<Run>,
    /// Runs so far. Each is known by its number, since its steps may be read after it has been given up.
    runs: u32,
    /// Whether the next must be long.
    pub thorough: bool,
}

/// A canary that is due or under way.
struct Run {
    audit: Audit,
    /// The blocks that it has written to. Empty until it starts.
    blocks: Vec<u32>,
    /// The first position that no step has been given.
    next: usize,
}

impl DecodingCanary {
    /// Makes one due, unless one is under way.
    pub fn call(&mut self, is_idle: bool) {
        if self.run.is_none() {
            let is_long =
                std::mem::take(&mut self.thorough) || is_idle || self.runs.is_multiple_of(LONG_EVERY);
            self.start(self.sequences[usize::from(is_long)].clone());
        }
    }

    fn start(&mut self, audit: Audit) {
        (self.run, self.runs) = (Some(Run { audit, blocks: Vec::new(), next: 0 }), self.runs.wrapping_add(1));
    }

    /// Ends any run without a verdict.
    pub fn give_up(&mut self, stats: &mut Stats) {
        stats.decoding_canaries_inconclusive += u64::from(self.run.take().is_some());
    }

    /// Its part of a step that lends it `blocks` and has room for `tokens`, and the number of its run. A short one stands in for a long one
    /// that does not fit, if it `may_shorten`.
    fn next_chunk(
        &mut self,
        (blocks, tokens): (&[u32], usize),
        block_size: usize,
        may_shorten: bool,
        stats: &mut Stats,
    ) -> Option<(u32, AuditChunk)> {
        let run = self.run.as_mut()?;
        let fits = |audit: &Audit| audit.positions().end <= blocks.len() * block_size;
        if run.next == 0 && may_shorten && !fits(&run.audit) {
            run.audit = self.sequences[0].clone();
        }
        if !fits(&run.audit) || !blocks.starts_with(&run.blocks) {
            self.give_up(stats);
            return None;
        }
        let prefill = run.audit.first_compared().saturating_sub(run.next);
        let end = run.audit.positions().end.min(run.next + prefill.clamp(1, CHUNK).min(tokens));
        run.blocks = blocks[..end.div_ceil(block_size)].to_vec();
        let positions = std::mem::replace(&mut run.next, end)..end;
        (!positions.is_empty()).then(|| (self.runs, AuditChunk { audit: run.audit.clone(), positions }))
    }
}

impl<M: Model> Runner<M> {
    /// Gives a [watched](Self::watched) runner a second canary, which decodes token by token and reaches past position
    /// 256. It catches a model that is right in prefill and wrong in decoding.
    ///
    /// Call this before any request holds a KV block: it records the canary in the first blocks of the cache, in steps
    /// of up to `max_tokens` tokens. From then on, see [`canary_blocks`](Self::canary_blocks).
    ///
    /// # Errors
    /// [`Error::Usage`] if the runner is not watched, or has such a canary; [`Error::Invalid`] if `max_tokens` is 0;
    /// [`Error::WarmUp`] if anything faults.
    pub fn record_decoding_canary(&mut self, max_tokens: usize) -> Result<()> {
        check_range("max_tokens", max_tokens, 1..=usize::MAX)?;
        let Some(Watch { canary: Some(canary), decoding: None, .. }) = &self.watch else {
            return Err(Error::Usage("a decoding canary needs a watched runner, and is recorded once"));
        };
        // Tokens that the model is known to take well.
        let (pattern, block_size) = (canary.input().to_vec(), self.kv.block_size());
        let most = self.kv.tokens().min(self.sampler.config().max_seq_len() - 1);
        let unreported = self.unreported;
        self.inputs.batch.set_warm_up(true);
        let sequences = DEPTHS.map(|depth| {
            let border = Some(depth.next_multiple_of(block_size)).filter(|&it| it <= 2 * DEPTHS[1]);
            let length = most.min(border.unwrap_or(depth) + CANARY_ROWS / 2);
            self.record(&Vec::from_iter(pattern.iter().copied().cycle().take(length + 1)), max_tokens)
        });
        self.inputs.batch.set_warm_up(false);
        self.unreported = unreported;
        let [short, long] = sequences.map(|it| it.map_err(|cause| Error::WarmUp(cause.to_string())));
        let canary = DecodingCanary { sequences: [short?, long?], run: None, runs: 0, thorough: false };
        if let Some(watch) = &mut self.watch {
            watch.decoding = Some(canary);
        }
        Ok(())
    }

    /// Prefills `tokens`, and keeps the witnesses of the last few.
    fn record(&mut self, tokens: &[TokenId], max_tokens: usize) -> Result<Audit, BoxError> {
        let (end, mut witnesses) = (tokens.len() - 1, Vec::new());
        let blocks = Vec::from_iter(0..end.div_ceil(self.kv.block_size()) as u32);
        for start in (0..end).step_by(max_tokens) {
            let stop = end.min(start.saturating_add(max_tokens));
            let scored = &tokens[end.saturating_sub(CANARY_ROWS).clamp(start, stop) + 1..=stop];
            for score in self.score_alone(&tokens[start..stop], start, &blocks, scored)? {
                score.corruption().map_or(score.logprobs(), Err).map_err(explain)?;
                witnesses.extend(score.witness());
            }
        }
        Ok(Audit::new(RequestState::new(SamplingParams::greedy(), tokens), witnesses)?)
    }

    /// The KV blocks that the decoding canary wants now: 0 unless it is due or under way. Set that many aside, or as
    /// many as are free, and [lend](Schedule::lend_to_canary) them to each step until this is 0 again.
    pub fn canary_blocks(&self) -> usize {
        let run = self.watch.as_ref().and_then(|watch| watch.decoding.as_ref()?.run.as_ref());
        let run = run.filter(|_| !matches!(self.health(), Health::Unhealthy(_)));
        run.map_or(0, |run| run.audit.positions().end.div_ceil(self.kv.block_size()))
    }

    /// Adds the decoding canary to the step that is being built, if it is under way.
    pub(super) fn push_decoding_canary(&mut self, schedule: &Schedule) -> Result<Option<(u32, AuditChunk)>> {
        let (blocks, tokens) = schedule.lent_to_canary();
        let lent = (blocks, if self.inputs.rows() < self.max_rows() { tokens } else { 0 });
        let Some(Watch { monitor, decoding: Some(canary), .. }) = &mut self.watch else { return Ok(None) };
        let may_shorten = !monitor.doubts_decoding();
        let next = canary.next_chunk(lent, self.kv.block_size(), may_shorten, &mut self.unreported);
        if let Some((_, chunk)) = &next {
            self.inputs.push_audit(chunk, blocks, self.sampler.config(), self.kv)?;
        }
        Ok(next)
    }

    /// For a step that failed or was never read, which may have left the canary's blocks half written.
    pub(crate) fn give_up_decoding_canary(&mut self) {
        if let Some(Watch { decoding: Some(canary), .. }) = &mut self.watch {
            canary.give_up(&mut self.unreported);
        }
    }

    /// Takes in the verdict on one step of run `number`.
    pub(super) fn note_decoding_canary(
        &mut self,
        (number, chunk): (u32, AuditChunk),
        verdict: Result<(), Fault>,
        stats: &mut Stats,
    ) {
        let Some(Watch { monitor, decoding: Some(canary), .. }) = &mut self.watch else { return };
        if number != canary.runs || verdict.is_ok() && !chunk.is_last() || canary.run.take().is_none() {
            return;
        }
        stats.decoding_canaries_passed += u64::from(verdict.is_ok());
        stats.decoding_canaries_failed += u64::from(verdict.is_err());
        monitor.report_decoding_canary(&match verdict {
            Ok(()) => CanaryResult::Passed,
            Err(Fault::AuditMismatch { position }) => CanaryResult::Failed(format!(
                "at position {position} of the canary, decoding disagrees with prefill"
            )),
            Err(fault) => CanaryResult::Failed(format!("while the canary was decoded, {fault}")),
        });
        if monitor.doubts_decoding() && !matches!(monitor.health(), Health::Unhealthy(_)) {
            canary.start(chunk.audit);
        }
    }
}

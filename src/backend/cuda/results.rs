//! Reads a step's packed results into the host's copy of a request.
//!
//! The host applies the stop rules to each token again, and the device must have come to the same
//! end. A device that disagrees, or reports what cannot be, fails the request, and nothing of that
//! result is kept.

use super::layout::{WITNESS_WORDS, output_words, words};
use crate::backend::details::Details;
use crate::backend::logprobs::Logprobs;
use crate::backend::row::{Judged, Outputs, Verdict};
use crate::backend::row_checks::Flaw;
use crate::backend::step::SpanResult;
use crate::backend::witness::Witness;
use crate::base::TokenId;
use crate::cuda::sys;
use crate::rules::config::SamplerConfig;
use crate::rules::end::{End, Fault, Finish};
use crate::rules::request::{Fingerprint, Request};
use crate::rules::wanted::Wanted;

/// An end as the kernels name it, and the index of its stop word.
pub(super) fn end_code(end: Option<End>) -> (u32, u32) {
    let code = match end {
        None => sys::LOGITGUARD_RUNNING,
        Some(End::Finish(Finish::StopWord(index))) => return (sys::LOGITGUARD_END_STOP_WORD, index as u32),
        Some(End::Finish(Finish::Eos)) => sys::LOGITGUARD_END_EOS,
        Some(End::Finish(Finish::StopToken(_) | Finish::StopString(_))) => sys::LOGITGUARD_END_STOP_TOKEN,
        Some(End::Finish(Finish::Repetition)) => sys::LOGITGUARD_END_REPETITION,
        Some(End::Finish(Finish::Length)) => sys::LOGITGUARD_END_LENGTH,
        Some(End::Fault(Fault::DegenerateRun { .. })) => sys::LOGITGUARD_END_DEGENERATE_RUN,
        Some(End::Fault(
            Fault::NanLogits { .. }
            | Fault::InfLogits
            | Fault::NoCandidates
            | Fault::FlatLogits
            | Fault::DeadLogits
            | Fault::StaleLogits
            | Fault::AuditMismatch { .. },
        )) => sys::LOGITGUARD_END_BAD_ROW,
        Some(End::Fault(Fault::Device | Fault::Internal)) => sys::LOGITGUARD_END_BROKEN_INVARIANT,
        Some(End::Fault(Fault::BadEdit)) => sys::LOGITGUARD_END_BAD_EDIT,
        Some(End::Fault(Fault::TooManyKept { .. })) => sys::LOGITGUARD_END_TOO_MANY_KEPT,
    };
    (code, 0)
}

fn read<T: bytemuck::Pod>(packed: &[u32]) -> T {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&packed[..words::<T>()]))
}

/// The stamp of the step that wrote a span's `packed` result.
pub(super) fn stamp(packed: &[u32]) -> u32 {
    read::<sys::logitguard_span_result>(packed).step
}

/// The number that stamps the results of the step after `last`, which is 0 for a new sampler.
///
/// Memory that no kernel wrote holds older results, perhaps of another sampler. So each sampler starts
/// somewhere else, and stamps lie in `2^30..2^31`, where no id, count or logprob does.
pub(super) fn next_stamp(last: u32) -> u32 {
    const LEAST: u32 = 1 << 30;
    let next = if last == 0 { (crate::base::unique() as u32).wrapping_mul(0x9E37_79B9) } else { last + 1 };
    LEAST + next % LEAST
}

impl SpanResult {
    /// Discards what the device reported. `end` is the request's, which fails unless it has ended.
    pub(super) fn refute(&mut self, end: &mut Option<End>) {
        self.reset(0, &Wanted::default());
        (self.device_fault, self.failed_unjudged) = (true, end.is_none());
        self.end = Some(*end.get_or_insert(End::Fault(Fault::Device)));
    }
}

/// Applies the `packed` result of a request with `rows` rows, which have witnesses if they were `probed`.
pub(super) fn apply(
    packed: &[u32],
    rows: usize,
    probed: bool,
    request: &mut Request,
    config: &SamplerConfig,
    result: &mut SpanResult,
) {
    result.reset(rows, &Wanted::new(&request.state.params, config));
    let (state, span) = (&request.state, read::<sys::logitguard_span_result>(packed));
    let (generated, nan_count, corrupted, end) =
        (state.output().len(), state.nan_count, state.corrupted, state.end);
    let holds_up = match end {
        None => apply_rows(packed, rows, probed, request, config, result),
        // The device's copy of such a request may run on, which tells nothing new.
        Some(End::Fault(Fault::Device)) => true,
        Some(_) => span.judged == 0 && span.end == end_code(end).0,
    };
    result.end = request.state.end;
    if !holds_up {
        request.truncate(generated, config);
        (request.state.nan_count, request.state.corrupted, request.state.end) = (nan_count, corrupted, end);
        result.refute(&mut request.state.end);
    }
}

/// Returns whether the device's account holds up.
fn apply_rows(
    packed: &[u32],
    rows: usize,
    probed: bool,
    request: &mut Request,
    config: &SamplerConfig,
    result: &mut SpanResult,
) -> bool {
    let span: sys::logitguard_span_result = read(packed);
    if span.length_before as usize != request.state.tokens.len()
        || !(1..=rows).contains(&(span.judged as usize))
    {
        return false;
    }
    let row_words =
        words::<sys::logitguard_row_result>() + output_words(&Wanted::new(&request.state.params, config));
    let packed_rows = packed[words::<sys::logitguard_span_result>()..].chunks_exact(row_words);
    let mut witnesses = witnesses(packed, rows, probed);
    for packed in packed_rows.take(span.judged as usize) {
        if request.state.end.is_some() {
            return false;
        }
        let wanted = Wanted::new(&request.state.params, config);
        let Some(judged) =
            read_row(packed, span.end, witnesses.next(), config, &wanted, result.next_outputs())
        else {
            return false;
        };
        if request.forced(config).zip(judged.token.ok()).is_some_and(|(forced, token)| forced != token) {
            return false;
        }
        result.record_row(request, config, judged);
    }
    end_code(request.state.end) == (span.end, span.stop_word)
}

/// Applies the `packed` result of a row that was scored with `top` pairs.
pub(super) fn apply_score(
    packed: &[u32],
    top: usize,
    probed: bool,
    config: &SamplerConfig,
    result: &mut SpanResult,
) {
    let wanted = Wanted::score(top);
    result.reset(1, &wanted);
    let span: sys::logitguard_span_result = read(packed);
    let row = &packed[words::<sys::logitguard_span_result>()..];
    match read_row(row, span.end, witnesses(packed, 1, probed).next(), config, &wanted, result.next_outputs())
    {
        Some(judged) if span.judged == 1 && span.end == end_code(judged.token.err().map(End::Fault)).0 => {
            result.record_score(judged);
        }
        _ => result.refute(&mut None),
    }
}

/// Which of its step's incidents a request's `packed` result names, and whether the step had processed rows.
pub(super) fn incident(packed: &[u32]) -> Option<(usize, bool)> {
    let span: sys::logitguard_span_result = read(packed);
    (span.incident < sys::LOGITGUARD_INCIDENTS).then_some((span.incident as usize, span.has_processed != 0))
}

/// The witnesses at the end of a `packed` result with `rows` rows, if they were `probed`.
fn witnesses(packed: &[u32], rows: usize, probed: bool) -> impl Iterator<Item = sys::logitguard_witness> {
    packed[packed.len() - usize::from(probed) * rows * WITNESS_WORDS..].chunks_exact(WITNESS_WORDS).map(read)
}

/// Reads one row of a result whose `end` is given, unless the row holds what cannot be.
fn read_row(
    packed: &[u32],
    end: u32,
    witness: Option<sys::logitguard_witness>,
    config: &SamplerConfig,
    wanted: &Wanted<'_>,
    out: Outputs<'_>,
) -> Option<Judged> {
    let (row, vocab_size) = (read::<sys::logitguard_row_result>(packed), config.vocab_size());
    let (witness, flaw) = witness.map_or(Some((None, None)), |it| read_witness(&it, config))?;
    let (nan_count, has_inf) = (row.verdict.nan_count as usize, row.verdict.has_inf != 0);
    let verdict = Verdict { nan_count, has_inf, flaw: None }.with_flaw(flaw);
    if verdict.nan_count > vocab_size {
        return None;
    }
    let token = match (verdict.enforce(config.nan_policy()), row.token) {
        (Err(fault), _) => Err(fault),
        (Ok(()), sys::LOGITGUARD_NONE) => Err(match end {
            sys::LOGITGUARD_END_BAD_ROW => Fault::NoCandidates,
            sys::LOGITGUARD_END_BAD_EDIT => Fault::BadEdit,
            sys::LOGITGUARD_END_TOO_MANY_KEPT => Fault::TooManyKept { max_kept: wanted.kept? },
            _ => return None,
        }),
        (Ok(()), token) if (token as usize) < vocab_size => Ok(token),
        (Ok(()), _) => return None,
    };
    let (pairs, details) =
        packed[words::<sys::logitguard_row_result>()..].split_at(2 * wanted.top.unwrap_or(0));
    if let Ok(token) = token {
        if wanted.top.is_some() {
            read_logprobs(&row, pairs, vocab_size, out.logprobs)?;
        }
        if wanted.has_details() {
            read_details(details, token, wanted, vocab_size, out.details)?;
        }
    }
    Some(Judged {
        verdict,
        token,
        fingerprint: witness.map(|it| it.fingerprint).unwrap_or_default(),
        witness: witness.filter(|_| token.is_ok()),
    })
}

/// `None` if it cannot be.
fn read_witness(
    found: &sys::logitguard_witness,
    config: &SamplerConfig,
) -> Option<(Option<Witness>, Option<Flaw>)> {
    let flaw = match (found.flaw, config.row_checks()) {
        (sys::LOGITGUARD_SOUND, _) => None,
        (sys::LOGITGUARD_FLAT, true) => Some(Flaw::Flat),
        (sys::LOGITGUARD_DEAD, true) => Some(Flaw::Dead),
        (sys::LOGITGUARD_STALE, true) => Some(Flaw::Stale),
        _ => return None,
    };
    let fingerprint = Fingerprint(u64::from(found.fingerprint.high) << 32 | u64::from(found.fingerprint.low));
    Some((Some(Witness { fingerprint, logit: found.logit, probe_sum: found.probe_sum }), flaw))
}

/// `None` if they cannot be.
fn read_logprobs(
    row: &sys::logitguard_row_result,
    pairs: &[u32],
    vocab_size: usize,
    out: &mut Logprobs,
) -> Option<()> {
    let pairs = pairs.as_chunks().0.get(..row.top_count as usize)?;
    (out.logprob, out.rank) = (row.logprob, row.rank as usize);
    out.top.extend(pairs.iter().map(|&[id, bits]| (id, f32::from_bits(bits))));
    let possible = out.logprob.is_finite()
        && (1..=vocab_size).contains(&out.rank)
        && out.top.iter().all(|&(id, logprob)| (id as usize) < vocab_size && logprob.is_finite());
    possible.then_some(())
}

/// `None` if they cannot be.
fn read_details(
    packed: &[u32],
    token: TokenId,
    wanted: &Wanted<'_>,
    vocab_size: usize,
    out: &mut Details,
) -> Option<()> {
    let head: sys::logitguard_details = read(packed);
    let (logprobs, kept) = packed[words::<sys::logitguard_details>()..].split_at(wanted.token_ids.len());
    out.entropy = wanted.entropy.then_some(head.entropy);
    let pairs = wanted.token_ids.iter().zip(logprobs).map(|(&id, &bits)| (id, f32::from_bits(bits)));
    out.token_logprobs.extend(pairs.filter(|(_, logprob)| !logprob.is_nan()));
    let mut possible = out.entropy.is_none_or(|entropy| entropy.is_finite() && entropy >= 0.0)
        && out.token_logprobs.iter().all(|(_, logprob)| logprob.is_finite());
    if wanted.kept.is_some() {
        out.kept.extend_from_slice(kept.get(..head.kept as usize)?);
        possible &= out.kept.is_sorted_by(|a, b| a < b)
            && out.kept.binary_search(&token).is_ok()
            && out.kept.last() < Some(&(vocab_size as TokenId));
    }
    possible.then_some(())
}

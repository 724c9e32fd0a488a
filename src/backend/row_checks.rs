//! The checks for rows that are corrupt but finite: flat, dead or stale. `csrc/row_checks.cuh` is the device's copy.
//!
//! They need no pass over the row. A flat or dead row shows in its [`Probes`], and only then are more values read, to
//! be sure. A stale row has the fingerprint of the one before it.

use super::row::{Judged, Sampled};
use super::step::CheckedStep;
use super::witness::{PROBES, Probes};
use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::config::SamplerConfig;
use crate::rules::end::Fault;
use crate::rules::request::{Fingerprint, Request};

/// A dead row has a run of zeros over one part in so many of the vocabulary.
const DEAD_PARTS: usize = 16;

/// What the checks find in a row. One that has several has the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    Flat,
    Dead,
    Stale,
}

impl From<Flaw> for Fault {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Flat => Self::FlatLogits,
            Flaw::Dead => Self::DeadLogits,
            Flaw::Stale => Self::StaleLogits,
        }
    }
}

/// Adds the checks and the witness to what was `sampled` from a raw `row`. A scored row has no `request`.
pub(super) fn judge(
    (mut verdict, token): Sampled,
    row: Row<'_>,
    request: Option<&Request>,
    step: &CheckedStep,
    config: &SamplerConfig,
) -> Judged {
    if !step.probes(config) {
        return Judged { verdict, token, fingerprint: Fingerprint::default(), witness: None };
    }
    let probes = Probes::of(row);
    if applies(config) {
        verdict = verdict.with_flaw(check(row, &probes, token.ok(), request, config));
    }
    let token = verdict.enforce(config.nan_policy()).and(token);
    let witness =
        token.ok().filter(|_| step.wants_witnesses).map(|token| probes.witness(row.get(token as usize)));
    Judged { verdict, token, fingerprint: probes.fingerprint, witness }
}

pub(super) fn applies(config: &SamplerConfig) -> bool {
    config.row_checks() && config.vocab_size() >= PROBES
}

/// The zeros that make a row dead.
pub(super) fn dead_run(vocab_size: usize) -> usize {
    vocab_size.div_ceil(DEAD_PARTS)
}

/// The first of `places` for as long as they hold zeros, less those whose ids are declared. Place 0 has the id `first`.
pub(super) fn zeros_among(
    row: Row<'_>,
    places: impl Iterator<Item = usize>,
    first: usize,
    config: &SamplerConfig,
) -> impl Iterator<Item = usize> {
    let counts =
        move |place: &usize| config.zero_token_ids().binary_search(&((first + place) as TokenId)).is_err();
    places.take_while(move |&place| row.get(place) == 0.0).filter(counts)
}

fn check(
    row: Row<'_>,
    probes: &Probes,
    token: Option<TokenId>,
    request: Option<&Request>,
    config: &SamplerConfig,
) -> Option<Flaw> {
    if is_flat(row, probes, token) {
        Some(Flaw::Flat)
    } else if is_dead(row, probes, config) {
        Some(Flaw::Dead)
    } else {
        request.is_some_and(|request| is_stale(probes, request)).then_some(Flaw::Stale)
    }
}

fn is_flat(row: Row<'_>, probes: &Probes, token: Option<TokenId>) -> bool {
    let level = probes.values[0];
    // Where an engine has masked nearly all of a row, the token's logit spares the last test.
    level.is_finite()
        && probes.values.iter().all(|&value| value == level)
        && token.is_none_or(|token| row.get(token as usize) == level)
        && row.values().all(|value| value == level)
}

fn is_dead(row: Row<'_>, probes: &Probes, config: &SamplerConfig) -> bool {
    // Such a run holds at least this many probes.
    const IN_RUN: usize = PROBES / DEAD_PARTS;
    if !probes.values.iter().fold(false, |found, &value| found | (value == 0.0)) {
        return false;
    }
    let id = |probe| Probes::id(probe, row.len());
    probes.values.windows(IN_RUN).enumerate().any(|(first, values)| {
        let mut run = zeros_among(row, (0..id(first)).rev(), 0, config).chain(zeros_among(
            row,
            id(first)..row.len(),
            0,
            config,
        ));
        values.iter().all(|&value| value == 0.0)
            && zeros_among(row, (first..first + IN_RUN).map(id), 0, config).next().is_some()
            && run.nth(dead_run(row.len()) - 1).is_some()
    })
}

pub(super) fn is_stale(probes: &Probes, request: &Request) -> bool {
    // In a loop on one token, a sound model may well repeat its row.
    probes.fingerprint.is_telling()
        && probes.fingerprint == request.last_fingerprint
        && !matches!(request.state.tokens[..], [.., before, last] if before == last)
}

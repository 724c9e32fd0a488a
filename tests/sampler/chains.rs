//! `top_n_sigma`, `typical_p`, XTC and the order of filters, against answers that are known without a sampler.

use logitguard::FilterName::*;
use logitguard::{Backend, Logits, Query, SamplerConfig, SamplingParams, TokenId};

use crate::support::{NEVER, first, list_kept, listed, listing, samplers};

fn new() -> SamplingParams {
    SamplingParams::new()
}

fn xtc(threshold: f32) -> SamplingParams {
    new().with_xtc_probability(1.0).with_xtc_threshold(threshold)
}

/// The row whose probabilities are in proportion to `weights`.
fn odds(weights: &[f32]) -> Vec<f32> {
    weights.iter().map(|weight| weight.ln()).collect()
}

/// `kept` is in the order of the ranking.
#[track_caller]
fn assert_keeps(params: SamplingParams, row: &[f32], kept: impl IntoIterator<Item = TokenId>) {
    let (params, kept) = (list_kept(params.with_return_kept(true), row.len()), Vec::from_iter(kept));
    for mut sampler in samplers(listing(row.len()).with_max_kept(row.len())) {
        let outcome = first(&mut sampler, &params, row);
        assert_eq!(listed(&outcome), kept);
        assert_eq!(outcome.details()[0].kept().unwrap().len(), kept.len());
        assert_eq!(kept[outcome.logprobs()[0].rank() - 1], outcome.tokens().unwrap()[0]);
    }
}

#[test]
fn the_deviation_leaves_out_masks_and_what_earlier_filters_dropped() {
    // The deviation of these is 2.
    let row = [9.0, 7.0, 5.0, 5.0, 4.0, 4.0, 4.0, 2.0];
    assert_keeps(new().with_top_n_sigma(1.0), &row, 0..2);
    assert_keeps(new().with_top_n_sigma(0.99).with_temperature(50.0), &row, 0..1);
    assert_keeps(new().with_top_n_sigma(2.0), &[&row[..], &[NEVER, -1e9, -1e4, f32::MIN]].concat(), 0..4);
    assert_keeps(new().with_top_n_sigma(1.5).with_top_k(2), &row, 0..2);
    assert_keeps(new().with_top_n_sigma(1.5).with_top_k(2).with_samplers([TopK, TopNSigma]), &row, 0..1);
    assert_keeps(new().with_top_n_sigma(1.0), &[3.0; 100], 0..100);
}

#[test]
fn typical_p_grows_outward_from_the_entropy_and_can_drop_the_best() {
    // The entropy is that of a probability of 0.158.
    let row = odds(&[0.3, 0.15, 0.15, 0.1, 0.1, 0.1, 0.1]);
    assert_keeps(new().with_typical_p(0.0), &row, [1]);
    assert_keeps(new().with_typical_p(0.45), &row, 1..5);
    assert_keeps(new().with_typical_p(0.8), &row, 0..7);
    // Here the nearest tokens lie above the centre, so the higher id comes first.
    let row = odds(&[0.3, 0.3, 0.3, 0.1]);
    assert_keeps(new().with_typical_p(0.1), &row, [2]);
    assert_keeps(new().with_typical_p(0.5), &row, [1, 2]);
    assert_keeps(new().with_typical_p(0.5), &[0.0; 20_000], 0..10_000);
}

#[test]
fn xtc_drops_all_but_the_last_of_the_top_choices() {
    let row = odds(&[0.4, 0.3, 0.2, 0.1]);
    assert_keeps(xtc(0.15), &row, 2..4);
    assert_keeps(xtc(0.35), &row, 0..4);
    assert_keeps(xtc(0.6), &row, 0..4);
    assert_keeps(xtc(0.0), &row, [3]);
    assert_keeps(xtc(0.5), &[1.0, 1.0], [1]);
    // Of what top_k leaves, the second has 3/7.
    assert_keeps(xtc(0.35).with_top_k(2), &row, [1]);
    assert_keeps(xtc(1e-5), &[0.0; 20_000], [19_999]);
}

#[test]
fn a_filter_sees_the_temperature_only_from_behind_it() {
    let (row, cold) = (odds(&[0.4, 0.3, 0.2, 0.1]), new().with_temperature(0.1));
    assert_keeps(cold.clone().with_top_p(0.8), &row, [0]);
    assert_keeps(cold.clone().with_top_p(0.8).with_samplers([Penalties, Dry, TopP, Temperature]), &row, 0..3);
    assert_keeps(cold.clone().with_min_p(0.6).with_samplers([MinP, Temperature]), &row, 0..2);
    assert_keeps(cold.with_top_k(1).with_samplers([Temperature]), &row, 0..4);
    assert_keeps(xtc(0.15).with_temperature(0.0), &row, [0]);
    assert_keeps(xtc(0.15).with_temperature(0.0).with_samplers([Xtc, Temperature]), &row, [2]);
}

#[test]
fn the_coin_of_xtc_is_fair_and_independent_of_the_draw() {
    const DRAWS: usize = 40_000;
    let (row, params) = (odds(&[0.5, 0.3, 0.1, 0.1]), xtc(0.2).with_xtc_probability(0.25).with_seed(1));
    let mut sampler = logitguard::Sampler::new(Backend::Cpu, SamplerConfig::new(4)).unwrap();
    let mut counts = [0; 4];
    for position in 0..DRAWS {
        let outcome = sampler.sample(Logits::new(&row, 4).unwrap(), Query::new(&params, &[], position));
        counts[outcome.unwrap().tokens().unwrap()[0] as usize] += 1;
    }
    for (count, expected) in counts.into_iter().zip([0.375, 0.375, 0.125, 0.125]) {
        assert!((f64::from(count) / DRAWS as f64 - expected).abs() < 0.01, "{counts:?}");
    }
}

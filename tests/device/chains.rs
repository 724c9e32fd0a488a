//! The paths of a chain of filters, and of thinking, against the CPU.

use logitguard::FilterName::*;
use logitguard::{
    LoopAction, RepetitionDetection, SamplerConfig, SamplingParams, ThinkingMarkers, ThinkingParams,
};

use crate::common::cuda::Device;
use crate::common::{Rng, RowKind};
use crate::scenes::with_chain;
use crate::support::{list_kept, one_hot};
use crate::{Twins, real_rows};

fn seeded() -> SamplingParams {
    SamplingParams::new().with_seed(5)
}

fn xtc(threshold: f32) -> SamplingParams {
    seeded().with_xtc_probability(1.0).with_xtc_threshold(threshold)
}

#[test]
fn small_grid_takes_each_link_on_a_row_and_on_a_list() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(1301));
    let all =
        xtc(0.01).with_top_n_sigma(4.0).with_typical_p(0.9).with_top_k(50).with_top_p(0.99).with_min_p(1e-4);
    let chains = [
        seeded().with_top_n_sigma(2.0),
        seeded().with_typical_p(0.9).with_logprobs(2),
        xtc(0.01),
        list_kept(seeded().with_top_n_sigma(3.0).with_top_k(50).with_top_p(0.9), 3),
        seeded().with_top_k(600).with_typical_p(0.999).with_temperature(9.0),
        list_kept(all.clone().with_samplers([Xtc, TopP, TopK, TypicalP, TopNSigma, MinP]), 3),
        all.with_return_kept(true),
    ];
    let pairs = chains.map(|params| twins.admit(&params, &[]));
    assert!(twins.step(&real_rows(3, 7, 1301), &pairs, &[]).iter().all(|seen| seen.tokens.len() == 1));
}

/// Several blocks share such a row, and no list holds what a flat one keeps.
#[test]
fn wide_rows_of_every_kind_give_the_cpus_bits_under_random_chains() {
    const WIDTH: usize = 33_001;
    let Some(device) = Device::open() else { return };
    let (mut twins, rng) = (Twins::new(device, SamplerConfig::new(WIDTH)), &mut Rng(1));
    for kind in RowKind::ALL {
        let params = [seeded().with_typical_p(0.9), list_kept(with_chain(seeded().with_top_p(0.99), rng), 2)];
        let pairs = params.map(|params| twins.admit(&params, &[]));
        twins.step(&kind.row(WIDTH, rng.word()).repeat(2), &pairs, &[]);
    }
}

/// The device reuses XTC's sums for the draw, unless the point falls too near to a token's edge.
#[test]
fn draws_after_xtc_alone_give_the_cpus_tokens_among_many_light_ones() {
    const WIDTH: usize = 20_000;
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH));
    let pairs = Vec::from_iter((0..8).map(|seed| twins.admit(&xtc(1e-4).with_seed(seed), &[])));
    for best in [9.0, 11.0, 17.0] {
        let mut row = Vec::from_iter((0..WIDTH).map(|id| (id % 7) as f32 / 7.0));
        (row[5], row[7000]) = (best, 8.0);
        assert!(twins.step(&row.repeat(8), &pairs, &[]).iter().all(|seen| seen.tokens != [5]));
    }
}

#[test]
fn small_grid_a_block_opens_loops_and_is_closed_inside_one_span() {
    let Some(device) = Device::open() else { return };
    let markers = ThinkingMarkers::new([8], [9]).with_forced_end([7, 9]);
    let mut twins = Twins::new(device, SamplerConfig::new(300).with_thinking_markers(markers));
    let rule = RepetitionDetection::new(1..=2, 2).with_action(LoopAction::EndThinking);
    let inside = ThinkingParams::new().with_temperature(0.0);
    for params in [seeded().with_repetition_detection(rule), seeded().with_thinking_token_budget(2)] {
        let pair = twins.admit(&params.with_thinking_params(inside.clone()).with_logprobs(1), &[]);
        let tokens = [8, 1, 1, 7, 9, 2];
        assert_eq!(
            twins.step(&one_hot(&[8, 1, 1, 1, 1, 2], 300), &[pair; 6], &tokens[..5])[0].tokens,
            tokens
        );
    }
    let params =
        seeded().with_thinking_token_budget(1).with_presence_penalty(1.0).with_thinking_params(inside);
    let pair = twins.admit(&params.with_logprobs(1), &[8]);
    for _ in 0..2 {
        twins.step(&real_rows(0, 1, 300), &[pair], &[]);
    }
    twins.release(pair);
}

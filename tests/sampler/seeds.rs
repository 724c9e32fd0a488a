//! A seed fixes the tokens: across pauses, samplers and releases of this crate.

use logitguard::{DrawMethod, RequestState, SamplerConfig, SamplingParams};

use crate::common::{REAL_WIDTH, real_row};
use crate::support::{generate, samplers};

const FLAT: [f32; 1024] = [0.0; 1024];

/// On a flat row of 1,024 the token is the top ten bits of the random word, so these answers come
/// from Philox4x32-10 alone. They were worked out with a separate implementation of it.
#[test]
fn seed_child_and_position_select_the_documented_random_word() {
    for mut sampler in samplers(SamplerConfig::new(FLAT.len())) {
        for (seed, child, tokens) in [
            (0, 0, [901, 370, 327, 425]),
            (7, 0, [768, 814, 8, 256]),
            (7, 1, [175, 870, 677, 485]),
            (7 << 32, 0, [380, 578, 695, 743]),
            (u64::MAX, 1023, [69, 421, 421, 419]),
        ] {
            let state = RequestState::new(SamplingParams::new().with_seed(seed), &[9, 9]);
            let slot = sampler.resume(&state.with_child_index(child)).unwrap();
            assert_eq!(generate(&mut sampler, slot, &FLAT, 4), tokens, "seed {seed}, child {child}");
        }
    }
}

/// Recorded from the reference backend. A change here changes what users' seeds give.
#[test]
fn seeds_give_their_pinned_tokens_on_a_real_row() {
    let hot = SamplingParams::new().with_temperature(2.0).with_seed(2024);
    for mut sampler in samplers(SamplerConfig::new(REAL_WIDTH)) {
        let tokens = [
            hot.clone(),
            hot.clone().with_top_p(0.9),
            hot.clone().with_top_k(50).with_min_p(0.001).with_frequency_penalty(1.5),
        ]
        .map(|params| {
            let slot = sampler.admit(&params, &[]).unwrap();
            generate(&mut sampler, slot, real_row(3), 6)
        });
        assert_eq!(
            tokens,
            [[690, 797, 338, 837, 827, 837], [588, 702, 335, 800, 702, 837], [351, 702, 282, 702, 588, 702]]
        );
    }
}

/// The tokens of child 0 and of child 3, worked out in f64 by a separate implementation of
/// docs/sampling.md. Most values of the row occur three times, so the filters cut through ties.
#[test]
fn seeds_give_their_pinned_tokens_through_every_filter_penalty_and_mask() {
    let row: Vec<f32> = (0..3000).map(|id| (id * 7919 % 1009) as f32 / 64.0 - 8.0).collect();
    let two_best = [765, 1774];
    let seeded = || SamplingParams::new().with_seed(2024);
    let cases = [
        (
            seeded().with_temperature(0.0).with_presence_penalty(1.0),
            [765, 1774, 2783, 521, 1530],
            [765, 1774, 2783, 521, 1530],
        ),
        (seeded(), [798, 1306, 139, 1445, 1319], [713, 2328, 2394, 416, 2157]),
        (seeded().with_temperature(0.25), [798, 1319, 119, 1451, 1319], [719, 2328, 2394, 409, 2150]),
        (seeded().with_top_k(10), [521, 1286, 33, 1286, 1286], [521, 2295, 2539, 277, 2295]),
        (
            seeded().with_temperature(8.0).with_top_k(2000),
            [802, 1307, 147, 1445, 1326],
            [713, 2323, 2397, 419, 2166],
        ),
        (seeded().with_top_p(0.1), [765, 1319, 277, 1530, 1319], [765, 2328, 2328, 310, 2295]),
        (
            seeded().with_temperature(8.0).with_top_p(0.9),
            [805, 1307, 147, 1446, 1326],
            [713, 2323, 2397, 420, 2166],
        ),
        (seeded().with_min_p(0.5), [798, 1306, 119, 1418, 1319], [686, 2328, 2381, 409, 2150]),
        (
            seeded().with_min_p(0.5).with_top_k(100).with_top_p(0.5),
            [765, 1319, 99, 1385, 1319],
            [620, 2328, 2361, 376, 2084],
        ),
        (
            seeded().with_top_k(4).with_repetition_penalty(1.5),
            [1530, 521, 277, 2295, 1286],
            [521, 2783, 2539, 277, 1530],
        ),
        (
            seeded().with_top_k(4).with_frequency_penalty(-0.5),
            [765, 765, 521, 765, 765],
            [521, 1774, 1774, 521, 1774],
        ),
        (seeded().with_logit_bias([(0, 20.0)]), [7, 686, 0, 864, 719], [0, 2071, 2177, 0, 1848]),
        (seeded().with_allowed_token_ids(100..200), [132, 146, 106, 152, 152], [132, 185, 185, 119, 172]),
        (
            seeded().with_top_k(4).with_bad_words([[2783]]),
            [765, 765, 521, 765, 765],
            [521, 1774, 1774, 521, 1530],
        ),
    ];
    for mut sampler in samplers(SamplerConfig::new(row.len())) {
        for (params, first, fourth) in &cases {
            let parent = sampler.admit(params, &two_best).unwrap();
            let child = sampler.fork(parent, 3).unwrap();
            assert_eq!(generate(&mut sampler, parent, &row, 5), first, "{params:?}");
            assert_eq!(generate(&mut sampler, child, &row, 5), fourth, "child 3 of {params:?}");
        }
    }
}

/// Worked out in the same way, for seed 2024 and for child 3 of the last seed.
#[test]
fn seeds_give_their_pinned_tokens_under_the_gumbel_draw() {
    let row: Vec<f32> = (0..3000).map(|id| (id * 7919 % 1009) as f32 / 64.0 - 8.0).collect();
    let gumbel = || SamplingParams::new().with_draw(DrawMethod::Gumbel);
    let cases = [
        (gumbel(), [[2572, 1128, 1042, 1748, 1992], [818, 1860, 1596, 2315, 647]]),
        (gumbel().with_temperature(0.25), [[2572, 1128, 1042, 1273, 1992], [818, 1418, 1596, 1286, 1418]]),
        (gumbel().with_top_k(10), [[1286, 277, 521, 1530, 1530], [1774, 765, 765, 1286, 1774]]),
        (gumbel().with_top_p(0.1), [[2572, 2328, 1042, 1530, 2816], [1774, 1807, 765, 1286, 1774]]),
        (
            gumbel().with_temperature(8.0).with_top_p(0.9),
            [[361, 1128, 1421, 446, 411], [818, 1526, 1936, 932, 647]],
        ),
        (gumbel().with_allowed_token_ids(100..200), [[139, 172, 185, 146, 113], [146, 165, 139, 165, 106]]),
    ];
    for mut sampler in samplers(SamplerConfig::new(row.len())) {
        for (params, expected) in &cases {
            let tokens = [(2024, 0), (u64::MAX, 3)].map(|(seed, child)| {
                let state = RequestState::new(params.clone().with_seed(seed), &[]).with_child_index(child);
                let slot = sampler.resume(&state).unwrap();
                generate(&mut sampler, slot, &row, 5)
            });
            assert_eq!(tokens, *expected, "{params:?}");
        }
    }
}

#[test]
fn a_request_without_a_seed_goes_on_the_same_after_a_move_to_any_sampler() {
    let params = SamplingParams::new().with_frequency_penalty(2.0).with_repetition_penalty(1.5);
    let config = SamplerConfig::new(FLAT.len());
    for mut sampler in samplers(config.clone()) {
        let slot = sampler.admit(&params, &[1, 2]).unwrap();
        generate(&mut sampler, slot, &FLAT, 20);
        let paused = sampler.state(slot).unwrap().clone();
        let expected = generate(&mut sampler, slot, &FLAT, 20);
        for mut other in samplers(config.clone()) {
            let slot = other.resume(&paused).unwrap();
            assert_eq!(generate(&mut other, slot, &FLAT, 20), expected);
        }
    }
}

#[test]
fn requests_without_a_seed_draw_apart() {
    for mut sampler in samplers(SamplerConfig::new(FLAT.len())) {
        let [a, b] = [(); 2].map(|()| sampler.admit(&SamplingParams::new(), &[]).unwrap());
        assert_ne!(generate(&mut sampler, a, &FLAT, 8), generate(&mut sampler, b, &FLAT, 8));
    }
}

#[test]
fn a_rollback_draws_the_same_tokens_again() {
    let params = SamplingParams::new().with_seed(4).with_presence_penalty(-2.0);
    for mut sampler in samplers(SamplerConfig::new(FLAT.len())) {
        let slot = sampler.admit(&params, &[]).unwrap();
        let tokens = generate(&mut sampler, slot, &FLAT, 40);
        sampler.truncate(slot, 5).unwrap();
        assert_eq!(generate(&mut sampler, slot, &FLAT, 35), tokens[5..]);
    }
}

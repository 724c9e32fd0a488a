//! Chi-square tests of the draws against a softmax in `f64`. Seeds are fixed, so none is flaky.
//!
//! They take too many draws for the emulator. CUDA is held to the host bit for bit instead.

use logitguard::{Backend, DrawMethod, Sampler, SamplerConfig, SamplingParams, TokenId};

use crate::common::{REAL_WIDTH, Rng, RowKind, real_row};
use crate::support::{DRAWS, NEVER, first, generate, run_one};

const WIDTH: usize = 150;
const COUNT: usize = 20_000;
/// In standard deviations. A true distribution passes it in all but 3 runs of 100,000.
const LIMIT: f64 = 4.0;

fn samplers(config: SamplerConfig) -> [Sampler; 2] {
    [Backend::Reference, Backend::Cpu].map(|backend| Sampler::new(backend, config.clone()).unwrap())
}

fn row() -> Vec<f32> {
    let mut rng = Rng(11);
    (0..WIDTH).map(|_| 6.0 * rng.unit()).collect()
}

fn probabilities(row: &[f32], params: &SamplingParams) -> Vec<f64> {
    let max = f64::from(row.iter().copied().fold(NEVER, f32::max));
    let weight = |id: usize| ((f64::from(row[id]) - max) / f64::from(params.temperature())).exp();
    let total = |ids: &[usize]| ids.iter().map(|&id| weight(id)).sum::<f64>();
    let mut kept: Vec<usize> = (0..row.len()).collect();
    kept.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
    let least = weight(kept[0]) * f64::from(params.min_p());
    kept.retain(|&id| weight(id) >= least);
    if params.top_k() > 0 {
        kept.truncate(params.top_k() as usize);
    }
    let need = total(&kept) * f64::from(params.top_p());
    let mut sum = 0.0;
    kept.retain(|&id| {
        let is_needed = sum < need;
        sum += weight(id);
        is_needed
    });
    let (mut probabilities, total) = (vec![0.0; row.len()], total(&kept));
    for id in kept {
        probabilities[id] = weight(id) / total;
    }
    probabilities
}

/// Pearson's statistic as a normal deviate (Wilson and Hilferty). Rare tokens share a bin.
fn deviation(draws: &[TokenId], probabilities: &[f64]) -> f64 {
    let mut counts = vec![0.0; probabilities.len()];
    draws.iter().for_each(|&token| counts[token as usize] += 1.0);
    let mut bins = vec![(0.0, 0.0)];
    for (count, probability) in counts.into_iter().zip(probabilities) {
        assert!(*probability > 0.0 || count == 0.0, "a dropped token was drawn");
        match probability * draws.len() as f64 {
            expected @ ..5.0 => bins[0] = (bins[0].0 + count, bins[0].1 + expected),
            expected => bins.push((count, expected)),
        }
    }
    bins.retain(|&(_, expected)| expected > 0.0);
    let statistic: f64 = bins.iter().map(|(count, expected)| (count - expected).powi(2) / expected).sum();
    let freedom = (bins.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    ((statistic / freedom).cbrt() - (1.0 - variance)) / variance.sqrt()
}

fn assert_draws_fit(draw: impl Fn(&mut Sampler, &SamplingParams, &[f32]) -> Vec<TokenId>) {
    let row = row();
    for (mut sampler, method) in
        DRAWS.into_iter().flat_map(|draw| samplers(SamplerConfig::new(WIDTH)).map(|it| (it, draw)))
    {
        let plain = SamplingParams::new().with_seed(5).with_draw(method);
        for params in [
            plain.clone(),
            plain.clone().with_temperature(0.5),
            plain.clone().with_top_k(20),
            plain.clone().with_temperature(2.0).with_top_p(0.8),
            plain.clone().with_temperature(1.5).with_min_p(0.1).with_top_k(70).with_top_p(0.9),
        ] {
            let deviation = deviation(&draw(&mut sampler, &params, &row), &probabilities(&row, &params));
            // Too good a fit is as wrong as too poor a one: the draws would not be independent.
            assert!(deviation.abs() < LIMIT, "{deviation} for {params:?}");
        }
    }
}

fn over_positions(sampler: &mut Sampler, params: &SamplingParams, row: &[f32]) -> Vec<TokenId> {
    let slot = sampler.admit(params, &[]).unwrap();
    generate(sampler, slot, row, COUNT)
}

#[test]
fn draws_over_positions_follow_the_softmax() {
    assert_draws_fit(over_positions);
}

#[test]
fn draws_over_consecutive_seeds_follow_the_softmax() {
    assert_draws_fit(|sampler, params, row| {
        let draw = |seed| first(sampler, &params.clone().with_seed(seed), row).tokens().unwrap()[0];
        (0..COUNT as u64).map(draw).collect()
    });
}

#[test]
fn draws_over_the_children_of_one_seed_follow_the_softmax() {
    assert_draws_fit(|sampler, params, row| {
        let parent = sampler.admit(params, &[]).unwrap();
        let draw = |index| {
            let child = sampler.fork(parent, index).unwrap();
            let token = run_one(sampler, child, row, None).tokens().unwrap()[0];
            sampler.release(child).unwrap();
            token
        };
        (0..COUNT as u32).map(draw).collect()
    });
}

#[track_caller]
fn assert_gumbel_fits(row: &[f32], params: SamplingParams) {
    let params = params.with_seed(6).with_draw(DrawMethod::Gumbel);
    let draws = over_positions(&mut Sampler::cpu(SamplerConfig::new(row.len())).unwrap(), &params, row);
    let deviation = deviation(&draws, &probabilities(row, &params));
    assert!(deviation.abs() < LIMIT, "{deviation} for {params:?}");
}

#[test]
fn gumbel_draws_follow_the_softmax_of_real_and_hard_rows() {
    let new = SamplingParams::new;
    for index in [0, 3] {
        assert_gumbel_fits(real_row(index), new().with_temperature(1.5));
        assert_gumbel_fits(real_row(index), new().with_temperature(2.0).with_top_p(0.9));
    }
    for kind in [RowKind::Constant, RowKind::TenValued, RowKind::Clustered, RowKind::MostlyNegativeInfinity] {
        let row = kind.row(700, 3).into_iter().enumerate();
        // Some tokens in every row are masked, and some are not.
        let row = Vec::from_iter(row.map(|(id, value)| [NEVER, value.max(0.0), value][(id % 9).min(2)]));
        for params in [new(), new().with_temperature(1e6), new().with_top_p(0.333)] {
            assert_gumbel_fits(&row, params);
        }
    }
}

/// Added to these logits in one float, the noise would be rounded away.
#[test]
fn tied_tokens_split_evenly_at_the_lowest_temperature() {
    for value in [-100.0, 3e38f32] {
        let mut row = vec![value - value.abs() / 100.0; 300];
        (row[7], row[8], row[250]) = (value, value, value);
        assert_gumbel_fits(&row, SamplingParams::new().with_temperature(1e-6));
    }
}

/// An exponential of 0, or a coarse one, would let these tokens win far too often.
#[test]
fn a_long_tail_wins_no_more_than_its_share() {
    let mut sampler = Sampler::cpu(SamplerConfig::new(REAL_WIDTH)).unwrap();
    let params = SamplingParams::new().with_seed(6).with_draw(DrawMethod::Gumbel);
    for (depth, expected) in [(16.0, 80..=145), (40.0, 0..=0)] {
        let mut row = vec![-depth; REAL_WIDTH];
        row[0] = 0.0;
        let tail =
            over_positions(&mut sampler, &params, &row).into_iter().filter(|&token| token != 0).count();
        assert!(expected.contains(&tail), "{tail} at {depth}");
    }
}

#[test]
fn the_test_rejects_a_temperature_that_is_a_tenth_too_high() {
    let (row, params) = (row(), SamplingParams::new().with_seed(5));
    for mut sampler in samplers(SamplerConfig::new(WIDTH)) {
        let draws = over_positions(&mut sampler, &params.clone().with_temperature(1.1), &row);
        assert!(deviation(&draws, &probabilities(&row, &params)) > LIMIT);
    }
}

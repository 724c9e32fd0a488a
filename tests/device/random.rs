//! Seeded mixes of rows, parameters, masks and drafts, against the CPU.

use logitguard::half::{bf16, f16};
use logitguard::{Element, LogprobsMode, NanPolicy, SamplingParams};

use crate::Twins;
use crate::common::cuda::Device;
use crate::common::{Rng, RowKind};
use crate::scenes::{with_chain, with_repeats};
use crate::support::listing;

const CASES: u64 = 180;

fn random_params(rng: &mut Rng, width: usize) -> SamplingParams {
    let mut params = SamplingParams::new()
        .with_seed(rng.word())
        .with_temperature(rng.pick(&[0.0, 1e-6, 0.01, 0.7, 1.0, 1.0, 1.5, 30.0, 1e6]))
        .with_top_k(rng.pick(&[0, 0, 0, 0, 0, 2, 50, 128, 129, 1000, 5000]))
        .with_top_p(rng.pick(&[1.0, 1.0, 1e-9, 0.3, 0.9, 0.95, 0.9999, 1f32.next_down()]))
        .with_min_p(rng.pick(&[0.0, 0.0, 0.0, 1e-20, 0.02, 1.0]))
        .with_min_tokens(rng.pick(&[0, 0, 2]));
    if rng.one_in(2) {
        params = params
            .with_repetition_penalty(rng.pick(&[1.0, 0.8, 1.0001, 1.3]))
            .with_frequency_penalty(rng.pick(&[0.0, -1.5, 0.01]))
            .with_presence_penalty(rng.pick(&[0.0, -2.0, 0.5]))
            .with_logit_bias([(rng.below(width) as u32, rng.pick(&[-100.0, 0.001, 100.0]))]);
    }
    if rng.one_in(4) {
        params = params.with_bad_words([1, 2].map(|size| vec![rng.below(width.min(3)) as u32; size]));
    }
    if rng.one_in(8) {
        params = params.with_allowed_token_ids((0..width as u32).step_by(rng.pick(&[2, 300])));
    }
    if rng.one_in(3) {
        params = with_chain(params, rng);
    }
    if rng.one_in(5) {
        params = with_repeats(params, &[0, width as u32 / 2], rng);
    }
    match rng.below(3) {
        0 => params,
        mode => params
            .with_logprobs(width.min(rng.pick(&[0, 1, 5, 20, 128, 300])))
            .with_logprobs_mode(if mode == 1 { LogprobsMode::Raw } else { LogprobsMode::Processed }),
    }
}

/// Returns how many tokens the case gave.
fn check<T: Element + bytemuck::Pod>(device: Device, rng: &mut Rng, narrow: fn(f32) -> T) -> usize {
    let width = rng.pick(&[1, 7, 63, 700, 2045, 4099, 9000, 9000, 20_011, 70_001]);
    let config = listing(width).with_max_rows(4).with_eos_token_ids([0]).with_nan_policy(NanPolicy::Observe);
    let mut twins = Twins::new(device, config);
    let prompt: Vec<_> = (0..rng.pick(&[0, 20, 3000])).map(|_| rng.below(width) as u32).collect();
    let params = random_params(rng, width);
    let (pair, kind) = (twins.admit(&params, &prompt), rng.pick(&RowKind::ALL));
    println!("{kind:?} {:?} of {width}: {params:?}", T::DTYPE);
    let mut tokens = 0;
    for span in [1, rng.pick(&[1, 2, 4])] {
        // The same row again and again makes tokens repeat.
        let mut row = kind.row(width, rng.word());
        if rng.one_in(5) {
            row[rng.below(width)] = rng.pick(&[f32::NAN, f32::INFINITY]);
        }
        let rows = row.into_iter().map(narrow).collect::<Vec<_>>().repeat(span);
        let words = if rng.one_in(4) { span * width.div_ceil(32) } else { 0 };
        let masks: Vec<_> = (0..words).map(|_| rng.word() as u32).collect();
        let mut drafts = twins.true_drafts(pair, &rows, span, &masks);
        if span > 1 && rng.one_in(4) {
            drafts[rng.below(span - 1)] = rng.pick(&[1, u32::MAX]);
        }
        tokens += twins.masked_step(&rows, &vec![pair; span], &drafts, &masks)[0].tokens.len();
    }
    twins.release(pair);
    tokens
}

#[test]
fn random_steps_give_the_cpus_bits() {
    let Some(device) = Device::open() else { return };
    let case = |seed| match (seed % 3, &mut Rng(seed)) {
        (0, rng) => check(device.clone(), rng, f32::from),
        (1, rng) => check(device.clone(), rng, bf16::from_f32),
        (_, rng) => check(device.clone(), rng, f16::from_f32),
    };
    assert!((0..CASES).map(case).sum::<usize>() > 2 * CASES as usize);
}

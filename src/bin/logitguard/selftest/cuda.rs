//! The checks that only a device has.

use std::ops::Range;

use logitguard::topk::{TopK, TopKParams};
use logitguard::{Dtype, GrammarMasks, Sampler};

use super::driver::{Buffer, Device};
use super::rows::{DTYPES, Kind};
use super::sampling::{Shape, speculative};
use super::scenario::{Scenario, Transcript, from_host};
use super::{Check, Checked, Subject, no_faults, topk};

pub const CHECKS: &[Check] = &[
    ("misaligned device memory", misaligned),
    ("drafts and masks in device memory", device_inputs),
    ("a captured graph", graph),
    ("repeated runs", repeated),
];

/// Plays a scenario of one step whose logits are in `buffer`, and compares it with `expected`.
fn sample(scenario: &Scenario, sampler: &mut Sampler, buffer: &Buffer, expected: &Transcript) -> Checked {
    let actual = scenario.play(sampler, 1, |sampler, inputs, step| {
        buffer.with_logits(&inputs.matrix, |logits| sampler.submit(logits, step))
    })?;
    scenario.compare(expected, &actual)
}

/// Samples one step and selects its top `k`, `runs` times at each of `offsets`: the elements by which
/// the logits are shifted in device memory.
fn sample_and_select(shape: Shape, k: usize, offsets: Range<usize>, runs: usize) -> Checked {
    let (device, scenario) = (Device::open()?, shape.scenario(&Kind::CLEAN, 0));
    let (matrix, params) = (&scenario.steps[0].matrix, TopKParams::new(k).with_values(true));
    let (expected, picks) = (scenario.expected()?, topk::expected(matrix, None, &params)?);
    let mut sampler = Sampler::cuda(scenario.sized_config(), &device.stream)?;
    let (mut selector, mut rows) = (TopK::cuda(&device.stream)?, 0);
    for offset in offsets {
        let buffer = device.upload(&matrix.bytes, offset * shape.dtype.size())?;
        for _ in 0..runs {
            rows += sample(&scenario, &mut sampler, &buffer, &expected)?;
            let actual =
                buffer.with_logits(matrix, |logits| selector.select(logits, None, &params).cloned())?;
            rows += topk::compare(&picks, &actual, matrix, &params)?;
        }
    }
    no_faults(&selector.counters()?)?;
    Ok(rows)
}

fn misaligned(subject: &Subject) -> Checked {
    // The full run starts a row at every place in a 16-byte load.
    let (width, batch, offsets) = subject.size((1501, 2, 1..2), (20_011, 7, 0..8));
    let check = |dtype| sample_and_select(Shape { width, dtype, batch, steps: 1 }, 50, offsets.clone(), 1);
    DTYPES.into_iter().map(check).sum()
}

fn device_inputs(subject: &Subject) -> Checked {
    let (width, batch, steps) = subject.size((301, 3, 1), (9001, 17, 4));
    let (device, scenario) =
        (Device::open()?, speculative(Shape { width, dtype: Dtype::F32, batch, steps })?);
    let mut sampler = Sampler::cuda(scenario.sized_config(), &device.stream)?;
    let actual = scenario.play(&mut sampler, 1, |sampler, inputs, step| {
        let drafts = device.upload(bytemuck::cast_slice(&inputs.drafts), 4)?;
        let masks = device.upload(bytemuck::cast_slice(&inputs.masks), 4)?;
        let (drafts, masks) = (drafts.slice(), masks.slice());
        let masks = GrammarMasks::from_device(&masks, inputs.mask_stride());
        from_host(sampler, inputs, step.with_device_drafts(&drafts).with_masks(masks))
    })?;
    scenario.compare(&scenario.expected()?, &actual)
}

/// One graph, captured before any request exists, serves two sets of them with two steps in flight.
fn graph(subject: &Subject) -> Checked {
    let (width, batch, steps) = subject.size((301, 2, 3), (32_001, 17, 6));
    let mut scenario = speculative(Shape { width, dtype: Dtype::Bf16, batch, steps })?;
    let device = Device::open()?;
    let mut sampler = Sampler::cuda(scenario.sized_config(), &device.stream)?;
    let buffer = device.upload(&scenario.steps[0].matrix.bytes, 0)?;
    let graph =
        device.capture(|| buffer.with_logits(&scenario.steps[0].matrix, |logits| sampler.launch(logits)))?;
    let mut rows = 0;
    for _ in 0..2 {
        let actual = scenario.play(&mut sampler, 2, |sampler, inputs, step| {
            buffer.write(&inputs.matrix.bytes)?;
            sampler.prepare(step)?;
            graph.launch()?;
            Ok(sampler.collect()?)
        })?;
        rows += scenario.compare(&scenario.expected()?, &actual)?;
        scenario.requests.reverse();
    }
    Ok(rows)
}

/// A data race may show only now and then, so the same work is done many times over.
fn repeated(subject: &Subject) -> Checked {
    let (width, batch, runs) = subject.size((9001, 3, 2), (50_257, 119, 200));
    let shape = Shape { width, dtype: Dtype::Bf16, batch, steps: 1 };
    let mut rows = sample_and_select(shape, 512, 0..1, runs)?;

    // In a small step, many blocks add to each row's weights, and a request's rows finish in any order.
    let (device, scenario) = (Device::open()?, speculative(Shape { batch: batch.min(6), ..shape })?);
    let mut sampler = Sampler::cuda(scenario.sized_config(), &device.stream)?;
    let (buffer, expected) = (device.upload(&scenario.steps[0].matrix.bytes, 0)?, scenario.expected()?);
    for _ in 0..runs {
        rows += sample(&scenario, &mut sampler, &buffer, &expected)?;
    }
    Ok(rows)
}

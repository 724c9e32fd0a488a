//! Edits in device memory, processed rows and details, in the caller's graph and on the kernels' rare paths.

use std::collections::VecDeque;

use logitguard::half::f16;
use logitguard::{
    Edit, End, Error, Fault, Logits, LogprobsMode, Sampler, SamplerConfig, SamplingParams, Slot, Step, Ticket,
};

use crate::common::Rng;
use crate::common::cuda::{Buffer, Device};
use crate::scenes::Scene;
use crate::support::NEVER;
use crate::{Pair, Twins, real_rows, seen, submit};

struct DeviceEdits(Buffer<u32>, Buffer<u32>, Buffer<f32>);

impl DeviceEdits {
    fn new(device: &Device, edits: &[Edit]) -> Self {
        Self(
            device.upload(&Vec::from_iter(edits.iter().map(|edit| edit.row() as u32))),
            device.upload(&Vec::from_iter(edits.iter().map(Edit::token))),
            device.upload(&Vec::from_iter(edits.iter().map(Edit::delta))),
        )
    }

    fn submit(&self, sampler: &mut Sampler, logits: &Buffer<f32>, slots: &[Slot]) -> Ticket {
        let (rows, tokens, deltas) = (self.0.slice(), self.1.slice(), self.2.slice());
        submit(sampler, logits, slots.len(), Step::new(slots).with_device_edits(&rows, &tokens, &deltas))
    }
}

/// A step with edits in device memory, against the CPU with the same ones.
fn assert_edited_step(twins: &mut Twins, rows: &[f32], pairs: &[Pair], edits: &[Edit]) {
    let (on_device, on_cpu): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    let logits = Logits::new(rows, rows.len() / pairs.len()).unwrap();
    let expected = twins.cpu.submit(logits, Step::new(&on_cpu).with_edits(edits)).unwrap();
    let (uploaded, edits) = (twins.device.upload_misaligned(rows, 3), DeviceEdits::new(&twins.device, edits));
    let ticket = edits.submit(&mut twins.cuda, &uploaded, &on_device);
    assert_eq!(seen(&mut twins.cuda, ticket), seen(&mut twins.cpu, expected));
}

#[test]
fn one_graph_serves_edits_processed_rows_and_drafts_with_two_steps_in_flight() {
    let Some(device) = Device::open() else { return };
    for seed in 0..12 {
        let mut scene = Scene::new(seed);
        let (width, mut in_flight) = (scene.width, VecDeque::new());
        let mut twins = Twins::new(device.clone(), SamplerConfig::new(width).with_max_slots(4));
        let (raw, processed) = (device.alloc::<f16>(4 * width), device.alloc::<f32>(4 * width));
        let graph = device.capture(|| {
            let (raw, processed) = (raw.slice(), processed.slice());
            let rows = [Logits::from_device(&raw, 4, width), Logits::from_device(&processed, 4, width)];
            let [raw, processed] = rows.map(Result::unwrap);
            twins.cuda.launch_processed(raw, processed).unwrap();
        });
        let [a, b] = [(); 2].map(|()| twins.admit(&scene.params(), &scene.tokens(30)));
        for _ in 0..4 {
            let (halves, rows) =
                (Vec::from_iter(scene.rows(4).into_iter().map(f16::from_f32)), scene.rows(4));
            let (drafts, mut edits) = ([scene.token()], scene.edits(4));
            edits.push(Edit::new(2, drafts[0], 30.0));
            let owners = [Some(a.1), None, Some(b.1), Some(b.1)];
            let step = Step::sparse(&owners).with_drafts(&drafts).with_edits(&edits);
            let logits = (Logits::new(&halves, width).unwrap(), Logits::new(&rows, width).unwrap());
            let expected = twins.cpu.submit_processed(logits.0, logits.1, step).unwrap();

            raw.write(0, &halves);
            processed.write(0, &rows);
            let (owners, edits) =
                ([Some(a.0), None, Some(b.0), Some(b.0)], DeviceEdits::new(&device, &edits));
            let (rows, tokens, deltas) = (edits.0.slice(), edits.1.slice(), edits.2.slice());
            let step = Step::sparse(&owners).with_drafts(&drafts).with_device_edits(&rows, &tokens, &deltas);
            twins.cuda.prepare(step).unwrap();
            // A second launch must change nothing.
            (0..2).for_each(|_| graph.launch());
            in_flight.push_back((twins.cuda.collect().unwrap(), seen(&mut twins.cpu, expected)));
            if in_flight.len() == 2 {
                let (ticket, expected) = in_flight.pop_front().unwrap();
                assert_eq!(seen(&mut twins.cuda, ticket), expected, "seed {seed}");
            }
        }
        [a, b].into_iter().for_each(|pair| twins.release(pair));
    }
}

#[test]
fn a_bad_edit_fails_its_request_and_one_of_no_row_fails_them_all() {
    let Some(device) = Device::open() else { return };
    let mut sampler = Sampler::cuda(SamplerConfig::new(9), &device.stream).unwrap();
    let logits = device.upload(&real_rows(0, 2, 9));
    let bad = Some(End::Fault(Fault::BadEdit));
    for (edit, ends) in [
        (Edit::new(1, 9, 0.0), [None, bad]),
        (Edit::new(0, u32::MAX, 0.0), [bad, None]),
        (Edit::new(1, 0, f32::NAN), [None, bad]),
        (Edit::new(1, 0, f32::INFINITY), [None, bad]),
        (Edit::new(2, 0, 0.0), [bad, bad]),
    ] {
        let slots = [(); 2].map(|()| sampler.admit(&SamplingParams::new(), &[]).unwrap());
        let edits = DeviceEdits::new(&device, &[Edit::new(0, 1, 1.0), edit, Edit::new(1, 1, NEVER)]);
        let ticket = edits.submit(&mut sampler, &logits, &slots);
        let outcomes = seen(&mut sampler, ticket).into_iter().map(|it| (it.end, it.tokens.len()));
        assert_eq!(Vec::from_iter(outcomes), ends.map(|end| (end, usize::from(end.is_none()))));
    }

    let slots = [sampler.admit(&SamplingParams::new(), &[]).unwrap()];
    let (one, two, deltas) = (device.upload(&[0u32]), device.upload(&[0u32; 2]), device.upload(&[0.0f32]));
    let (one, two, deltas) = (one.slice(), two.slice(), deltas.slice());
    let uneven = sampler.prepare(Step::new(&slots).with_device_edits(&one, &two, &deltas));
    assert!(matches!(uneven, Err(Error::Shape { .. })));
    let mut cpu = Sampler::cpu(SamplerConfig::new(9)).unwrap();
    let slots = [cpu.admit(&SamplingParams::new(), &[]).unwrap()];
    assert!(matches!(
        cpu.prepare(Step::new(&slots).with_device_edits(&one, &one, &deltas)),
        Err(Error::Usage(_))
    ));
}

#[test]
fn an_incident_keeps_its_device_edits_although_later_steps_have_run() {
    let Some(device) = Device::open() else { return };
    let mut sampler =
        Sampler::cuda(SamplerConfig::new(2).with_keep_faulted_rows(true), &device.stream).unwrap();
    let logits = device.upload(&[0.0f32; 4]);
    let slots = [(); 2].map(|()| sampler.admit(&SamplingParams::new(), &[]).unwrap());
    let bans = [Edit::new(1, 1, NEVER), Edit::new(0, 1, 2.0), Edit::new(1, 0, NEVER)];
    let [first, _later] = [&bans[..], &[Edit::new(0, 0, 1.0); 9]]
        .map(|edits| DeviceEdits::new(&device, edits).submit(&mut sampler, &logits, &slots));
    let outcome = sampler.wait(first).unwrap().nth(1).unwrap();
    assert_eq!(
        Vec::from_iter(outcome.incident().unwrap().edits()),
        [0, 1].map(|token| Edit::new(0, token, NEVER))
    );
}

fn asking_for_all(seed: u64, width: usize) -> SamplingParams {
    let params = SamplingParams::new().with_seed(seed).with_return_entropy(true).with_return_kept(true);
    let mode = [LogprobsMode::Processed, LogprobsMode::Raw][seed as usize % 2];
    params
        .with_logprobs(2)
        .with_logprobs_mode(mode)
        .with_logprob_token_ids((0..300).map(|at| (width - 1 - at * 7 % width) as u32))
}

/// The first row has too many edits to sort in shared memory.
#[test]
fn small_grid_edits_are_ordered_and_come_after_the_penalties_of_their_token() {
    let Some(device) = Device::open() else { return };
    let (mut twins, mut rng) = (Twins::new(device, SamplerConfig::new(300).with_max_slots(2)), Rng(1));
    let prompt = Vec::from_iter(0..200);
    let pairs = [0, 2].map(|seed| {
        twins.admit(&asking_for_all(seed, 300).with_top_k(250).with_repetition_penalty(1.5), &prompt)
    });
    let edit = |_| Edit::new(usize::from(rng.one_in(9)), rng.below(300) as u32, rng.unit() - 0.5);
    assert_edited_step(&mut twins, &real_rows(0, 2, 300), &pairs, &Vec::from_iter((0..2500).map(edit)));
}

#[test]
fn small_grid_details_follow_each_kind_of_draw_in_both_passes() {
    const WIDTH: usize = 2500;
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH).with_max_slots(1));
    let rows = [real_rows(0, 1, WIDTH), real_rows(1, 1, WIDTH)];
    let [raw, processed] = rows.each_ref().map(|row| Logits::new(row, WIDTH).unwrap());
    for (seed, top_k) in [(0, 100), (1, 0)] {
        let pair = twins.admit(&asking_for_all(seed, WIDTH).with_temperature(3.0).with_top_k(top_k), &[]);
        twins.step(&rows[0], &[pair], &[]);
        let expected = twins.cpu.submit_processed(raw, processed, &[pair.1]).unwrap();
        let ticket = twins.cuda.submit_processed(raw, processed, &[pair.0]).unwrap();
        assert_eq!(seen(&mut twins.cuda, ticket), seen(&mut twins.cpu, expected));
        twins.release(pair);
    }
}

#[test]
fn details_and_edits_cross_the_windows_of_a_wide_row() {
    const WIDTH: usize = 270_001;
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH).with_max_slots(2).with_max_kept(WIDTH));
    let pairs =
        [(0, 0), (1, 20)].map(|(seed, k)| twins.admit(&asking_for_all(seed, WIDTH).with_top_k(k), &[]));
    let edges = [0, 262_140, 262_144, 264_189, 264_192, WIDTH as u32 - 1];
    let edits = Vec::from_iter((0..2).flat_map(|row| edges.map(|token| Edit::new(row, token, 40.0))));
    assert_edited_step(&mut twins, &real_rows(0, 2, WIDTH), &pairs, &edits);
}

//! The kernel of sharded steps, on inputs in device memory. tests/sampler/shards.rs holds it to the unsharded bits.

use logitguard::cuda::{DeviceCommunicator, DeviceSlice, DeviceSliceMut, Stream};
use logitguard::shards::{Communicator, Threads, even_shard};
use logitguard::{
    BoxError, DrawMethod, Error, GrammarMasks, Logits, Sampler, SamplerConfig, SamplingParams, Step,
    ThinkingMarkers, ThinkingParams,
};

use crate::common::cuda::Device;
use crate::{real_rows, seen};

const WIDTH: usize = 700;

/// A lone rank, whose exchange is a copy that can be captured.
struct Alone;

impl DeviceCommunicator for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn ranks(&self) -> usize {
        1
    }

    #[allow(unsafe_code)]
    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError> {
        // SAFETY: the two are equally long, and outlive the work on the stream.
        unsafe {
            cudarc::driver::result::memcpy_dtod_async(
                all.as_raw(),
                own.as_raw(),
                own.len(),
                stream.as_raw().cast(),
            )
        }
        .unwrap();
        Ok(())
    }
}

fn config() -> SamplerConfig {
    SamplerConfig::new(WIDTH)
        .with_max_slots(8)
        .with_max_rows(8)
        .with_row_checks(true)
        .with_thinking_markers(ThinkingMarkers::new([1], [2]))
}

#[test]
fn each_way_of_a_sharded_row_gives_the_cpus_bits_on_a_small_grid() {
    let Some(device) = Device::open() else { return };
    let params = SamplingParams::new().with_seed(2).with_logprobs(2);
    for params in [
        params
            .clone()
            .with_top_k(64)
            .with_repetition_penalty(1.5)
            .with_logit_bias((0..WIDTH as u32).step_by(3).map(|id| (id, 2.0))),
        params.clone().with_thinking_params(ThinkingParams::new().with_top_k(3)),
        params.clone().with_return_entropy(true),
        params.with_draw(DrawMethod::Gumbel),
    ] {
        let samplers =
            [Sampler::cpu(config()), Sampler::cuda_sharded(config(), &device.stream, 0..WIDTH, Alone)];
        let [expected, actual] = samplers.map(|sampler| {
            let (mut sampler, rows) = (sampler.unwrap(), real_rows(0, 2, WIDTH));
            let slots = [sampler.admit(&params, &[1, 5]).unwrap(); 2];
            let ticket = sampler
                .submit(Logits::new(&rows, WIDTH).unwrap(), Step::new(&slots).with_drafts(&[6]))
                .unwrap();
            seen(&mut sampler, ticket)
        });
        assert_eq!(expected, actual);
    }
}

#[test]
fn a_shard_of_two_windows_is_masked_in_both_on_a_small_grid() {
    const WIDE: usize = 4128 * 64 + 500;
    let Some(device) = Device::open() else { return };
    let (config, last) = (SamplerConfig::new(WIDE).with_max_slots(1).with_max_rows(1), WIDE as u32 - 2);
    let mut row = vec![0.0f32; WIDE];
    (row[4], row[WIDE - 2], row[WIDE - 1]) = (3.0, 1.0, 2.0);
    let mut sampler = Sampler::cuda_sharded(config, &device.stream, 0..WIDE, Alone).unwrap();
    let slot = sampler.admit(&SamplingParams::greedy().with_allowed_token_ids([5, last]), &[]).unwrap();
    let ticket = sampler.submit(Logits::new(&row, WIDE).unwrap(), &[slot]).unwrap();
    assert_eq!(sampler.wait(ticket).unwrap().next().unwrap().tokens(), Ok(&[last][..]));
}

#[test]
fn a_graph_serves_every_step_of_its_plan_without_a_wait_and_no_other_step() {
    let Some(device) = Device::open() else { return };
    let (mut cpu, rows) = (Sampler::cpu(config()).unwrap(), real_rows(0, 2, WIDTH));
    let (mut sampler, buffer) =
        (Sampler::cuda_sharded(config(), &device.stream, 0..WIDTH, Alone).unwrap(), device.upload(&rows));
    let (params, mut graphs) = (SamplingParams::new().with_seed(3), std::collections::HashMap::new());
    let (top_k, top_p) = (params.clone().with_top_k(9), params.clone().with_top_p(0.9));
    for pair in [
        [&top_k, &top_k],
        [&top_k, &top_p],
        [&params, &top_k],
        [&top_p, &top_k],
        [&top_p, &top_p],
        [&top_k, &top_k],
    ] {
        let twins = pair.map(|params| cpu.admit(params, &[]).unwrap());
        let ticket = cpu.submit(Logits::new(&rows, WIDTH).unwrap(), &twins).unwrap();
        let (expected, slots) =
            (seen(&mut cpu, ticket), pair.map(|params| sampler.admit(params, &[]).unwrap()));
        sampler.prepare(&slots).unwrap();
        let plan = sampler.exchange_plan().unwrap();
        graphs
            .iter()
            .filter(|(other, _)| **other != plan)
            .for_each(|(_, graph): (_, &crate::common::cuda::Graph)| graph.launch());
        let ticket = sampler.collect().unwrap();
        assert!(matches!(sampler.wait(ticket), Err(Error::Usage(_))), "another plan's graph ran the step");

        sampler.prepare(&slots).unwrap();
        let launch = || sampler.launch(Logits::from_device(&buffer.slice(), 2, WIDTH).unwrap()).unwrap();
        let graph = graphs.entry(plan).or_insert_with(|| device.capture(launch));
        (0..2).for_each(|_| graph.launch());
        let ticket = sampler.collect().unwrap();
        assert_eq!(seen(&mut sampler, ticket), expected);
        for (slot, twin) in slots.into_iter().zip(twins) {
            assert_eq!(sampler.release(slot).unwrap(), cpu.release(twin).unwrap());
        }
    }
    assert_eq!(graphs.len(), 4);
}

/// Ranks that are threads, on streams of their own.
struct Staged(Threads);

impl Staged {
    #[allow(unsafe_code)]
    fn exchange(&mut self, own: &DeviceSlice<'_, u8>, stream: &Stream) -> Result<Vec<u8>, BoxError> {
        let (mut sent, mut received) = (vec![0u8; own.len()], vec![0; own.len() * self.0.ranks()]);
        // SAFETY: the sizes agree, and the wait ends the copy.
        unsafe { cudarc::driver::result::memcpy_dtoh_async(&mut sent, own.as_raw(), stream.as_raw().cast()) }
            .unwrap();
        stream.synchronize()?;
        self.0.all_gather(&sent, &mut received).map(|()| received)
    }
}

impl DeviceCommunicator for Staged {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    #[allow(unsafe_code)]
    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError> {
        let received = self.exchange(own, stream)?;
        // SAFETY: the sizes agree, and the wait ends the copy.
        unsafe { cudarc::driver::result::memcpy_htod_async(all.as_raw(), &received, stream.as_raw().cast()) }
            .unwrap();
        Ok(stream.synchronize()?)
    }
}

#[test]
fn ranks_whose_drafts_masks_or_edits_in_device_memory_differ_get_an_error() {
    let Some(_) = Device::open() else { return };
    let work = |threads: Threads| {
        let (device, rank) = (Device::open().unwrap(), threads.rank());
        let ids = even_shard(WIDTH, rank, 2);
        let mut sampler =
            Sampler::cuda_sharded(config(), &device.stream, ids.clone(), Staged(threads)).unwrap();
        let slots = [sampler.admit(&SamplingParams::new().with_top_p(0.9), &[]).unwrap(); 2];
        let rows = real_rows(rank, 2, ids.len());
        for what in 0..5 {
            let odd = |case| u32::from(rank == 1 && what == case);
            let (drafts, masks) = (device.upload(&[odd(0)]), device.upload(&[!odd(1); 2 * 22]));
            let (edited, tokens, deltas) = (
                device.upload(&[1, 1 - odd(3)][..1 + odd(3) as usize]),
                device.upload(&[odd(2), 0][..1 + odd(3) as usize]),
                device.upload(&[0.5, f32::NAN][..1 + odd(3) as usize]),
            );
            let (drafts, masks, edited, tokens, deltas) =
                (drafts.slice(), masks.slice(), edited.slice(), tokens.slice(), deltas.slice());
            let step = Step::new(&slots)
                .with_device_drafts(&drafts)
                .with_masks(GrammarMasks::from_device(&masks, 22));
            let step = step.with_device_edits(&edited, &tokens, &deltas);
            let result =
                sampler.submit(Logits::new(&rows, ids.len()).unwrap(), step).and_then(|it| sampler.wait(it));
            assert_eq!(matches!(result, Err(Error::Ranks(_))), what < 4, "{what}: {result:?}");
            assert_eq!(sampler.state(slots[0]).unwrap().output().is_empty(), what < 4);
        }
    };
    std::thread::scope(|scope| {
        Threads::group(2).into_iter().for_each(|threads| _ = scope.spawn(|| work(threads)))
    });
}

/// At the exchange of this number it sends, but receives nothing and gives no error, as when NCCL is aborted.
struct Aborted(Staged, usize);

impl DeviceCommunicator for Aborted {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError> {
        self.1 = self.1.wrapping_sub(1);
        if self.1 == 0 { self.0.exchange(own, stream).map(drop) } else { self.0.all_gather(own, all, stream) }
    }
}

#[test]
fn an_exchange_that_leaves_old_bytes_on_one_rank_gives_no_rank_a_token_made_of_them() {
    let Some(_) = Device::open() else { return };
    let work = |threads: Threads, exchange: usize| {
        let (device, rank) = (Device::open().unwrap(), threads.rank());
        // There is one exchange at the start, and there are four in the first step.
        let (ids, aborted) = (even_shard(WIDTH, rank, 2), Aborted(Staged(threads), rank * (6 + exchange)));
        let mut sampler = Sampler::cuda_sharded(config(), &device.stream, ids.clone(), aborted).unwrap();
        let params = SamplingParams::new().with_seed(1).with_logprobs(1);
        let slots = [&params, &params.clone().with_top_p(0.9)].map(|it| sampler.admit(it, &[]).unwrap());
        for step in 0..2 {
            let rows = real_rows(2 * step, 2, ids.len());
            let result = sampler
                .submit(Logits::new(&rows, ids.len()).unwrap(), &slots)
                .and_then(|it| sampler.wait(it));
            // After the last exchange, rank 0 has all that it needs.
            let fails = step == 1 && (rank == 1 || exchange < 3);
            assert_eq!(matches!(result, Err(Error::Ranks(_))), fails, "{exchange}: {result:?}");
            let generated = slots.map(|slot| sampler.state(slot).unwrap().output().len());
            assert_eq!(generated, [step + usize::from(!fails); 2]);
        }
    };
    for exchange in 0..4 {
        std::thread::scope(|scope| {
            Threads::group(2).into_iter().for_each(|threads| _ = scope.spawn(move || work(threads, exchange)))
        });
    }
}

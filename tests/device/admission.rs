//! Once the buffers have grown to fit the traffic, requests come and go without a wait or an allocation.

use std::collections::VecDeque;

use logitguard::{
    End, Finish, GrammarMasks, Logits, Sampler, SamplerConfig, SamplingParams, Step, StopWord, Ticket,
};

use crate::common::Rng;
use crate::common::cuda::{Buffer, Device, Emulator, announce};
use crate::support::Seen;
use crate::{Pair, Twins, mixed_params, real_rows, seen, submit};

const WIDTH: usize = 200;
const SLOTS: usize = 48;
const ROWS: usize = 4;
const COSTS: [&str; 3] = ["syncs", "allocations", "mapped_bytes"];

/// Requests of all sizes that come and go in bursts, around two steps in flight.
struct Traffic {
    twins: Twins,
    emulator: Emulator,
    rng: Rng,
    rows: Vec<f32>,
    logits: Buffer<f32>,
    /// The requests that no unread step names.
    idle: Vec<Pair>,
    in_flight: VecDeque<(Ticket, Vec<Seen>, Vec<Pair>)>,
    admitted: usize,
}

impl Traffic {
    fn new(device: Device, emulator: Emulator) -> Self {
        let rows = real_rows(0, ROWS, WIDTH);
        Self {
            logits: device.upload(&rows),
            twins: Twins::new(device, SamplerConfig::new(WIDTH).with_max_slots(SLOTS).with_max_rows(ROWS)),
            emulator,
            rng: Rng(5),
            rows,
            idle: Vec::new(),
            in_flight: VecDeque::new(),
            admitted: 0,
        }
    }

    fn take_idle(&mut self) -> Pair {
        self.idle.swap_remove(self.rng.below(self.idle.len()))
    }

    fn admit(&mut self) {
        let longest = 16 << self.rng.below(12);
        let prompt: Vec<_> = (0..self.rng.below(longest)).map(|_| self.rng.below(WIDTH) as u32).collect();
        self.idle.push(self.twins.admit(&mixed_params(self.rng.word()), &prompt));
        self.admitted += 1;
    }

    /// Forks, resumes, appends to or truncates a request.
    fn edit(&mut self) {
        let (cuda, cpu) = self.take_idle();
        let choice = self.rng.below(4);
        let edit = |sampler: &mut Sampler, slot| match choice {
            0 => {
                let child = sampler.fork(slot, 1).unwrap();
                sampler.release(slot).map(|_| child)
            }
            1 => sampler.release(slot).and_then(|state| sampler.resume(&state)),
            2 => sampler.append(slot, &[8, 9]).map(|_| slot),
            _ => sampler.truncate(slot, 0).map(|_| slot),
        };
        self.idle.push((edit(&mut self.twins.cuda, cuda).unwrap(), edit(&mut self.twins.cpu, cpu).unwrap()));
    }

    fn submit(&mut self) {
        let pairs: Vec<_> = (0..ROWS).map(|_| self.take_idle()).collect();
        let (on_device, on_cpu): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let expected = self.twins.cpu.submit(Logits::new(&self.rows, WIDTH).unwrap(), &on_cpu).unwrap();
        let ticket = submit(&mut self.twins.cuda, &self.logits, ROWS, &on_device);
        self.in_flight.push_back((ticket, seen(&mut self.twins.cpu, expected), pairs));
    }

    /// One step and the comings and goings before it. Returns the costs of all but the step's `wait`.
    fn round(&mut self, burst_odds: usize) -> [u64; 3] {
        let costs = self.emulator.counts_during(COSTS, || {
            let burst = if self.rng.one_in(burst_odds) { SLOTS } else { 3 };
            for _ in 0..self.rng.below(burst).min(self.idle.len()) {
                let pair = self.take_idle();
                self.twins.release(pair);
            }
            // One slot stays free for a fork.
            (1..self.twins.cuda.free_slots()).for_each(|_| self.admit());
            self.edit();
            self.submit();
        });
        if self.in_flight.len() > 2 {
            let (ticket, expected, pairs) = self.in_flight.pop_front().unwrap();
            assert_eq!(seen(&mut self.twins.cuda, ticket), expected);
            self.idle.extend(pairs);
        }
        costs
    }
}

#[test]
fn in_steady_state_requests_come_and_go_without_a_wait_or_an_allocation() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut traffic = Traffic::new(device, emulator);
    // Memory grows to fit the busiest time so far, so that comes first: a burst before every step.
    let warm_up: Vec<_> = (0..60).map(|_| traffic.round(1)).collect();
    assert!(warm_up.iter().all(|&[syncs, ..]| syncs == 0), "growing must not wait: {warm_up:?}");
    let before = traffic.admitted;
    for round in 0..300 {
        assert_eq!(traffic.round(5), [0; 3], "round {round}");
    }
    let (admitted, growths) = (traffic.admitted - before, warm_up.iter().map(|costs| costs[1]).sum::<u64>());
    announce(&format!("{growths} allocations to warm up, then none in {admitted} admissions"));
    assert!(admitted > 1000 && growths < 20);
}

#[test]
fn a_release_waits_only_for_the_tokens_that_it_must_return() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut sampler = Sampler::cuda(SamplerConfig::new(WIDTH), &device.stream).unwrap();
    let [ended, running] =
        [1, 9].map(|max| sampler.admit(&SamplingParams::new().with_max_tokens(max), &[]).unwrap());
    let logits = device.upload(&real_rows(0, 2, WIDTH));
    let [first, _second] = [(); 2].map(|()| submit(&mut sampler, &logits, 2, &[ended, running]));
    assert_eq!(seen(&mut sampler, first).len(), 2);
    for (slot, tokens, syncs) in [(ended, 1, 0), (running, 2, 1)] {
        let release = || assert_eq!(sampler.release(slot).unwrap().output().len(), tokens);
        assert_eq!(emulator.counts_during(COSTS, release), [syncs, 0, 0]);
    }
}

#[test]
fn a_discard_never_waits_and_the_steps_in_flight_keep_their_outcomes() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut twins = Twins::new(device.clone(), SamplerConfig::new(WIDTH).with_max_slots(1));
    let (on_device, on_cpu) = twins.admit(&mixed_params(1), &[3]);
    let rows = [real_rows(0, 1, WIDTH), vec![f32::NAN; WIDTH]];
    let logits = rows.each_ref().map(|row| device.upload(row));
    let tickets = logits.each_ref().map(|row| submit(&mut twins.cuda, row, 1, &[on_device]));
    let expected = rows.each_ref().map(|row| twins.cpu.submit(Logits::new(row, WIDTH).unwrap(), &[on_cpu]));
    assert_eq!(emulator.counts_during(COSTS, || twins.cuda.discard(on_device).unwrap()), [0; 3]);
    twins.cpu.discard(on_cpu).unwrap();
    assert!(twins.cuda.discard(on_device).is_err() && twins.cuda.state(on_device).is_err());

    // The next request takes the slot and the memory while those steps are still queued.
    let next = twins.admit(&mixed_params(2), &[4]);
    twins.step(&rows[0], &[next], &[]);
    for ((ticket, expected), nans) in tickets.into_iter().zip(expected).zip([0, WIDTH]) {
        let outcomes = seen(&mut twins.cuda, ticket);
        assert_eq!((outcomes[0].nan_count, outcomes), (nans, seen(&mut twins.cpu, expected.unwrap())));
    }
    twins.release(next);
}

#[test]
fn kept_memory_is_bounded_when_prompts_keep_growing_and_the_stream_never_runs() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let live = || ["live_device_bytes", "live_pinned_bytes"].map(|name| emulator.count(name));
    let before = live();
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH).with_max_slots(2).with_max_rows(1));
    let [device_at_first, pinned_at_first] = live();
    let prompt: Vec<u32> = (0..1 << 20).map(|index| index % 199).collect();
    // In all, 256 MiB go up.
    for length in (0..prompt.len()).step_by(1 << 13) {
        let slot = twins.cuda.admit(&SamplingParams::greedy(), &prompt[..length]).unwrap();
        twins.cuda.release(slot).unwrap();
    }
    let [on_device, pinned] = live();
    assert!(on_device - device_at_first <= 5 * size_of_val(&prompt[..]) as u64, "{on_device}");
    assert!(pinned - pinned_at_first < 128 << 20, "{pinned}");
    let pair = twins.admit(&mixed_params(1), &prompt);
    assert_eq!(twins.step(&real_rows(0, 1, WIDTH), &[pair], &[])[0].tokens.len(), 1);
    drop(twins);
    assert_eq!(live(), before);
}

#[test]
fn forks_share_their_words_on_the_device_until_the_last_one_goes() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH).with_max_slots(64).with_max_rows(1));
    let rows = real_rows(0, 1, WIDTH);
    let best = (0..WIDTH).max_by(|&a, &b| rows[a].total_cmp(&rows[b])).unwrap() as u32;
    let before = emulator.count("live_device_bytes");
    let greedy = SamplingParams::greedy().with_seed(0);
    // Each round's lists take 4 MiB, and replace the last round's.
    for round in 0..8 {
        let words = (0..1023).map(|_| vec![round; 1024]).chain([vec![best]]).map(StopWord::spanning);
        let parent = twins.admit(&greedy.clone().with_stop_words(words), &[]);
        let fork =
            |child| (twins.cuda.fork(parent.0, child).unwrap(), twins.cpu.fork(parent.1, child).unwrap());
        let mut forks = Vec::from_iter((1..64).map(fork));
        let last = forks.pop().unwrap();
        forks.into_iter().chain([parent]).for_each(|pair| twins.release(pair));
        // This would take the lists' memory, had it been freed.
        let other = twins.admit(&greedy.clone().with_bad_words(vec![vec![0; 1024]; 1024]), &[]);
        assert_eq!(twins.step(&rows, &[last], &[])[0].end, Some(End::Finish(Finish::StopWord(1023))));
        [last, other].into_iter().for_each(|pair| twins.release(pair));
    }
    let grown = emulator.count("live_device_bytes") - before;
    assert!(grown < 16 << 20, "{grown}");
}

#[test]
fn a_sampler_with_many_slots_grows_to_the_memory_query_as_they_fill() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let config = SamplerConfig::new(WIDTH).with_max_slots(48_000).with_max_rows(1);
    let promised = Sampler::device_memory(&config).unwrap() as u64;
    let before = emulator.count("live_device_bytes");
    let mut sampler = Sampler::cuda(config, &device.stream).unwrap();
    assert!(emulator.count("live_device_bytes") - before < 65 << 20 && promised > 65 << 20);
    let params = SamplingParams::new().with_repetition_penalty(1.1).with_max_tokens(64);
    (0..48_000).for_each(|_| _ = sampler.admit(&params, &[]).unwrap());
    assert!((emulator.count("live_device_bytes") - before).abs_diff(promised) < 16);
}

#[test]
fn growing_the_buffers_for_masks_and_logprobs_does_not_wait() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let config = SamplerConfig::new(WIDTH).with_max_rows(1).with_max_logprobs(WIDTH);
    let mut sampler = Sampler::cuda(config, &device.stream).unwrap();
    let slot = sampler.admit(&SamplingParams::new().with_logprobs(WIDTH), &[]).unwrap();
    let logits = device.upload(&real_rows(0, 1, WIDTH));
    let (slots, mut tickets) = ([slot], Vec::new());
    let step = Step::new(&slots).with_masks(GrammarMasks::new(&[u32::MAX; 7], 7));
    let three_steps = || tickets.extend([(); 3].map(|()| submit(&mut sampler, &logits, 1, step)));
    let [syncs, allocations, _] = emulator.counts_during(COSTS, three_steps);
    assert!(syncs == 0 && allocations > 0, "{syncs} waits, {allocations} allocations");
    for ticket in tickets {
        assert_eq!(seen(&mut sampler, ticket)[0].tokens.len(), 1);
    }
}

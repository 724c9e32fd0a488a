//! Missing and refuted results of a device, under the runner and the engine.

use logitguard::engine::{Engine, Event, Request};
use logitguard::health::{Health, HealthConfig};
use logitguard::model::{KvLayout, Model};
use logitguard::runner::{Chunk, RunOutput, Runner, Schedule};
use logitguard::text::Vocabulary;
use logitguard::{Backend, End, Error, Fault, Sampler, SamplingParams, Slot};

use crate::common::cuda::Device;
use crate::sabotage::{corrupt, dropping, word};
use crate::{NEVER, Toy, VOCAB, code, config, drain, engine, request};

/// The words of a result with one row and no pairs of logprobs.
const RESULT: usize = word::HEAD + word::ROW + word::WITNESS;

fn runner(device: &Device) -> Runner<Toy> {
    let model = Toy::default();
    let sampler = Sampler::cuda(model.spec().sampler_config(), &device.stream).unwrap();
    let health = HealthConfig::new().with_canary_period(NEVER);
    Runner::watched(model, sampler, KvLayout::new(2, 16).unwrap(), health).unwrap()
}

fn admit(runner: &mut Runner<Toy>, prompt: &[u32]) -> Slot {
    runner.sampler_mut().admit(&SamplingParams::greedy(), prompt).unwrap()
}

fn run(runner: &mut Runner<Toy>, chunks: &[Chunk<'_>]) -> logitguard::Result<RunOutput> {
    let mut schedule = Schedule::new();
    chunks.iter().for_each(|chunk| schedule.push(chunk.clone()));
    let ticket = runner.submit(&schedule)?;
    runner.wait(ticket)
}

fn is_suspect(health: &Health) -> bool {
    matches!(health, Health::Suspect(_))
}

#[test]
fn a_refuted_request_makes_the_runner_suspect_until_a_canary_passes() {
    let Some((device, _)) = Device::emulated() else { return };
    for (hit, word) in [(0, word::STAMP), (1, word::STAMP), (1, word::LENGTH), (0, word::JUDGED)] {
        let mut runner = runner(&device);
        let slots = [(); 2].map(|()| admit(&mut runner, &[1]));
        let chunks = |at| [Chunk::new(slots[0], at..at + 1, &[0]), Chunk::new(slots[1], at..at + 1, &[1])];
        corrupt(hit * RESULT + word, 1);
        let output = run(&mut runner, &chunks(0)).unwrap();
        assert_eq!(output.requests()[hit].end(), Some(End::Fault(Fault::Device)));
        let stats = output.stats();
        assert_eq!((stats.device_faults, stats.failed_requests, stats.generated_tokens), (1, 1, 1));
        assert!(is_suspect(runner.health()));

        let stats = run(&mut runner, &chunks(1)).unwrap().stats();
        assert_eq!((stats.device_faults, stats.failed_requests, stats.canaries_passed), (0, 0, 1));
        assert_eq!(*runner.health(), Health::Healthy);
    }
}

#[test]
fn so_does_a_refuted_row_of_a_prompt_or_of_the_canary() {
    let Some((device, _)) = Device::emulated() else { return };
    for word in [word::STAMP, word::TOKEN] {
        let mut runner = runner(&device);
        let slot = admit(&mut runner, &[1, 2, 3]);
        corrupt(2 * RESULT + word, 1 << 20);
        let output = run(&mut runner, &[Chunk::new(slot, 0..3, &[0]).with_prompt_logprobs(0, 0)]).unwrap();
        assert_eq!(output.requests()[0].prompt_scores()[1].logprobs(), Err(Fault::Device));
        assert_eq!((output.stats().device_faults, output.stats().rows), (1, 2));
        assert!(is_suspect(runner.health()));

        runner.reset_health().unwrap();
        runner.demand_canary();
        corrupt(5 * RESULT + word, 1 << 20);
        assert_eq!(run(&mut runner, &[]).unwrap().stats().canaries_failed, 1);
        assert!(is_suspect(runner.health()));
    }
}

#[test]
fn a_lost_step_is_counted_with_the_runners_next_output() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut runner = runner(&device);
    let mut schedule = Schedule::new();
    schedule.push(Chunk::new(admit(&mut runner, &[1]), 0..1, &[0]));
    let ticket = runner.submit(&schedule).unwrap();
    emulator.fail_next("cuEventSynchronize");
    assert!(matches!(runner.wait(ticket), Err(Error::Device { .. })));
    assert!(is_suspect(runner.health()));
    runner.reset_health().unwrap();
    for count in [1, 0] {
        let stats = run(&mut runner, &[]).unwrap().stats();
        assert_eq!((stats.device_faults, stats.failed_requests), (count, count));
    }
}

fn engines() -> impl Iterator<Item = Engine<Toy>> {
    let pieces = std::sync::Arc::new(Vocabulary::new(["x"; VOCAB]));
    let config = move |overlap| config().with_overlap(overlap).with_vocabulary(pieces.clone());
    [false, true]
        .map(config)
        .into_iter()
        .map(|it| engine(Toy::default(), (Backend::Cuda, it), |it| it).unwrap())
}

/// Steps until a request fails, and returns the events of that step.
fn until_failure(engine: &mut Engine<Toy>) -> Vec<Event> {
    let failing = |events: &Vec<Event>| events.iter().any(|event| matches!(event, Event::Failed(..)));
    (0..3).map(|_| engine.step()).find(failing).expect("a request fails")
}

#[test]
fn a_refuted_request_makes_the_engine_suspect_and_its_neighbour_goes_on() {
    let Some(_) = Device::emulated() else { return };
    for word in [word::STAMP, word::LENGTH, word::JUDGED, word::END] {
        for mut engine in engines() {
            // Any token completes the stop string, so a refuted one would make an answer.
            let stopping = Request::new([1], SamplingParams::greedy()).with_stop(["x"]);
            let handles = [request(0, 9), stopping].map(|it| engine.submit(it).unwrap());
            corrupt(RESULT + word, 1);
            let events = until_failure(&mut engine);
            assert!(
                !events.iter().any(|it| matches!(it, Event::Delta(delta) if delta.id == handles[1].id()))
            );
            assert!(is_suspect(engine.health()));
            drain(&mut engine);
            assert_eq!(handles.each_ref().map(code), ["ok", "device_fault"]);
            let stats = engine.stats();
            assert_eq!((stats.device_faults, stats.failed_requests, stats.generated_tokens), (1, 1, 9));
            assert_eq!((engine.health(), stats.canaries_passed), (&Health::Healthy, 1));
        }
    }
}

#[test]
fn a_call_that_the_device_fails_is_a_device_fault_of_the_engine() {
    let Some((_, emulator)) = Device::emulated() else { return };
    for call in ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuEventSynchronize"] {
        for mut engine in engines() {
            let handle = engine.submit(request(0, 9)).unwrap();
            emulator.fail_next(call);
            until_failure(&mut engine);
            assert_eq!((code(&handle), engine.stats().device_faults), ("device_fault", 1), "{call}");
            // A canary may have run behind the failure already.
            assert!(is_suspect(engine.health()) || engine.stats().canaries_passed == 1, "{call}");
        }
    }
}

#[test]
fn a_device_that_stops_working_in_silence_turns_the_engine_unhealthy() {
    let Some(_) = Device::emulated() else { return };
    for what in [c"launches", c"readbacks"] {
        for mut engine in engines() {
            let handle = engine.submit(request(0, 9)).unwrap();
            engine.step();
            dropping(what, || drain(&mut engine));
            assert_eq!(code(&handle), "device_fault");
            assert!(matches!(engine.health(), Health::Unhealthy(_)), "{what:?}");
            assert!(matches!(dropping(what, || engine.reset_health()), Err(Error::WarmUp(_))));
            engine.reset_health().unwrap();
        }
    }
}

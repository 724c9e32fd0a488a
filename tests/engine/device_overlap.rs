//! A model that takes token ids from device memory, under the engine's overlap.

use std::time::Duration;

use logitguard::engine::{Engine, EngineConfig, LogitsProcessor, Request};
use logitguard::health::{Health, HealthConfig};
use logitguard::model::Model;
use logitguard::{Sampler, SamplingParams};

use crate::common::cuda::Device;
use crate::device_models::{Habit, ReadingBack, Stamping};
use crate::drive::{Driver, assert_same, config, greedy, solo};
use crate::invariance::requests;
use crate::scripted::{A, B, C, Row, Scripted};

fn engine<M: Model>(model: M, device: &Device, config: EngineConfig) -> Engine<M> {
    let sampler = Sampler::cuda(model.spec().sampler_config(), &device.stream).unwrap();
    Engine::with_sampler(model, sampler, config.with_overlap(true)).unwrap()
}

#[test]
fn chunking_pauses_drafts_grammars_and_faults_change_no_answer() {
    let Some(device) = Device::open() else { return };
    let model = || Scripted::new().with_rows(&[C, C], [Row::Token(A), Row::Token(B), Row::Nan(A, 2)]);
    let requests = |grammar| requests(grammar).into_iter().chain([greedy(&[C, C], 9)]);
    for (grammar, drafts, tight) in [(false, 0, false), (false, 3, true), (true, 0, true), (true, 3, false)] {
        let config = match tight {
            true => config().with_max_batch_tokens(7).with_kv_tokens(56),
            false => config(),
        };
        let reading = ReadingBack::new(model(), &device);
        let mut driver = Driver::of(engine(reading, &device, config.with_draft_tokens(drafts)));
        let handles: Vec<_> = requests(grammar).map(|it| driver.submit(it)).collect();
        for (handle, request) in handles.iter().zip(requests(grammar)) {
            assert_same(&driver.answer(handle), &solo(model(), request), (grammar, drafts, tight));
        }
        let stats = driver.engine.stats();
        assert_eq!((stats.pauses > 0, stats.drafts_accepted > 0), (tight, drafts > 0));
        assert_eq!((stats.failed_requests, stats.device_faults), (1, 0));
        assert!(driver.engine.runner().model().replaced > 20);
    }
}

#[test]
fn processors_get_the_tokens_and_the_rows_that_only_the_device_had() {
    let Some(device) = Device::open() else { return };
    let sparse = LogitsProcessor::sparse(|history, edits| {
        edits.extend(history.tokens().last().map(|&last| (last, f32::NEG_INFINITY)));
        Ok(())
    });
    let dense = LogitsProcessor::dense(|history, row| {
        row.rotate_left(history.output().len() % 3);
        Ok(())
    });
    let requests = || {
        let params = SamplingParams::new().with_seed(2).with_max_tokens(12).with_logprobs(1);
        let request = || Request::new([4, 5, 4, 5], params.clone());
        [request().with_processor(sparse.clone()), request(), request().with_processor(dense.clone())]
    };
    for drafts in [0, 3] {
        let config = config().with_draft_tokens(drafts).with_max_batch_tokens(64);
        let mut driver =
            Driver::of(engine(Stamping::on_device(&device, Habit::Fills), &device, config.clone()));
        for (handle, request) in requests().map(|it| driver.submit(it)).iter().zip(requests()) {
            let expected = Driver::new(Stamping::on_host(), config.clone()).run(request);
            assert!(expected.is_ok());
            assert_same(&driver.answer(handle), &expected, drafts);
        }
    }
}

#[test]
fn a_step_waits_only_after_it_has_queued_the_next_with_its_canary() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let health = HealthConfig::new().with_canary_period(Duration::ZERO);
    let config = EngineConfig::new().with_health(health);
    let request = |seed| {
        Request::new([3, 4], SamplingParams::new().with_seed(seed).with_ignore_eos(true).with_max_tokens(9))
    };
    let mut cpu = Engine::new(Stamping::on_host(), config.clone()).unwrap();
    let mut cuda = engine(Stamping::on_device(&device, Habit::Fills), &device, config);
    let handles = [1, 2, 3].map(|seed| [&mut cuda, &mut cpu].map(|it| it.submit(request(seed)).unwrap()));
    cuda.step();
    for _ in 1..9 {
        cuda.step();
        assert_eq!(cuda.runner().model().last_batch.token_ids()[..3], [0; 3], "the host has no token yet");
    }
    for [here, there] in &handles {
        assert_eq!(cuda.wait(here).unwrap(), cpu.wait(there).unwrap());
    }
    assert_eq!((cuda.health(), cuda.stats().canaries_passed), (&Health::Healthy, 9));

    let mut cuda =
        engine(Stamping::on_device(&device, Habit::Fills), &device, EngineConfig::new().with_health(None));
    let _handle = cuda.submit(request(1)).unwrap();
    cuda.step();
    assert_eq!(emulator.counts_during(["syncs"], || (1..9).for_each(|_| _ = cuda.step())), [8]);
}

#[test]
fn a_cancel_during_a_capture_frees_its_slot_at_the_next_step() {
    let Some(device) = Device::open() else { return };
    let mut engine = engine(Scripted::new(), &device, config());
    let free = |engine: &Engine<Scripted>| engine.runner().sampler().free_slots();
    let (all, handle) = (free(&engine), engine.submit(greedy(&[A, B], 9)).unwrap());
    engine.step();
    assert_eq!(free(&engine), all - 1);
    device.capture(|| assert!(engine.cancel(handle.id())));
    engine.step();
    assert_eq!(free(&engine), all);
}

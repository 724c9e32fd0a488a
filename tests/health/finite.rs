//! Audits and the decoding canary, on a tiny model with a real KV cache.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use logitguard::engine::{Completion, Engine, EngineConfig, Event, Request, RequestError};
use logitguard::health::{Health, HealthConfig};
use logitguard::inject::Inject;
use logitguard::model::{Batch, KvLayout, Model, ModelSpec};
use logitguard::models::{Checkpoint, Llama};
use logitguard::runner::{Audit, Chunk, Runner, Schedule};
use logitguard::{Backend, BoxError, Error, Fault, Logits, RequestState, Sampler, SamplingParams};

use crate::common::{Rng, data_path};
use crate::{Mood, Toy, VOCAB, config, drain, engine, settings};

fn tiny() -> Llama {
    Checkpoint::open(data_path("tiny-models/qwen3")).unwrap().load_model(1).unwrap()
}

fn request(seed: u32) -> Request {
    let params = SamplingParams::new().with_seed(u64::from(seed)).with_max_tokens(12).with_ignore_eos(true);
    Request::new(Vec::from_iter((0..18 + seed).map(|at| 3 + (seed + at) % 5)), params)
}

fn answers(engine: &mut Engine<impl Model>) -> [Result<Completion, RequestError>; 3] {
    let handles = [0, 1, 2].map(|seed| engine.submit(request(seed)).unwrap());
    drain(engine);
    assert_eq!(engine.free_blocks(), engine.runner().kv_layout().blocks());
    handles.map(|handle| handle.result().unwrap().cloned())
}

#[test]
fn under_each_injection_a_request_fails_or_equals_its_clean_run() {
    let clean = answers(&mut Engine::new(tiny(), config()).unwrap());
    let kinds = [
        ("zero", "flat_logits", 1),
        ("hole", "dead_logits", 1),
        ("stale", "stale_logits", 1),
        ("swap", "audit_mismatch", 2),
        ("kv", "audit_mismatch", 1),
        ("decode-drift", "audit_mismatch", 1),
    ];
    for ((backend, config), drafts) in settings().zip([0, 2, 0, 2, 2, 0]) {
        // The emulator takes milliseconds for each row.
        let moments = if backend == Backend::Cuda { &["4"][..] } else { &["1", "4", "1+", "4+"] };
        for ((kind, code, victims), when) in
            kinds.iter().flat_map(|kind| moments.iter().map(move |when| (kind, when)))
        {
            let config = config.clone().with_draft_tokens(drafts).with_verify(*code == "audit_mismatch");
            let model = Inject::new(tiny(), format!("{kind}@{when}").parse().unwrap()).unwrap();
            let mut engine = engine(model, (backend, config), |it| it.with_row_checks(true)).unwrap();
            let answers = answers(&mut engine);
            assert!(
                answers.iter().zip(&clean).all(|(it, clean)| it.is_err() || it == clean),
                "{kind}@{when}"
            );
            let codes = Vec::from_iter(answers.iter().filter_map(|it| Some(it.as_ref().err()?.code())));
            match when.ends_with('+') {
                true => assert!(codes.contains(code), "{kind}@{when}: {codes:?}"),
                false => assert_eq!(
                    (codes, engine.health()),
                    (vec![*code; *victims], &Health::Healthy),
                    "{kind}@{when}"
                ),
            }
        }
    }
}

#[test]
fn a_thousand_audits_with_drafts_pauses_and_overlap_pass_and_change_no_answer() {
    let config = EngineConfig::new().with_health(HealthConfig::new().with_canary_period(Duration::ZERO));
    let config = config.with_max_batch_tokens(48).with_kv_tokens(160).with_draft_tokens(2).with_overlap(true);
    let [plain, verified] = [false, true].map(|verify| {
        let (mut engine, mut rng) =
            (engine(tiny(), (Backend::Cpu, config.clone()), |it| it.with_row_checks(true)).unwrap(), Rng(1));
        let handles = Vec::from_iter((0..700).map(|seed| {
            let prompt = Vec::from_iter((0..=rng.below(40)).map(|_| 3 + rng.below(6) as u32));
            let params = SamplingParams::new().with_seed(seed).with_temperature(rng.pick(&[0.0, 1.0]));
            let request =
                Request::new(prompt, params.with_max_tokens(1 + rng.below(30))).with_n(1 + seed as usize % 2);
            engine
                .submit(request.with_prompt_logprobs(rng.one_in(5).then_some(0)).with_verify(verify))
                .unwrap()
        }));
        let answers = Vec::from_iter(handles.iter().map(|handle| engine.wait(handle).unwrap().clone()));
        let stats = engine.stats();
        assert_eq!((stats.audits_passed, stats.audits_failed), (if verify { 1050 } else { 0 }, 0));
        assert_eq!((stats.canaries_failed, stats.decoding_canaries_failed), (0, 0));
        assert!(stats.pauses > 0 && stats.drafts_accepted > 0, "{stats:?}");
        answers
    });
    assert_eq!(plain, verified);
}

#[test]
fn a_mismatch_names_its_position_raises_suspicion_leaves_an_incident_and_withholds_the_finish() {
    let model = Inject::new(tiny(), "decode-drift@5".parse().unwrap()).unwrap();
    let mut engine = engine(model, (Backend::Cpu, config()), |it| it.with_keep_faulted_rows(true)).unwrap();
    let (sender, incidents) = mpsc::channel();
    engine.on_incident(move |incident| sender.send(incident.clone()).unwrap()).unwrap();
    let (handle, mut streamed) = (engine.submit(request(0).with_verify(true)).unwrap(), 0);
    while handle.result().is_none() {
        for event in engine.step() {
            let Event::Delta(delta) = event else { continue };
            assert_eq!(delta.finish, None);
            streamed += delta.token_ids.len();
        }
    }
    let fault = Fault::AuditMismatch { position: 18 + 4 };
    assert_eq!((handle.result().unwrap().err(), streamed), (Some(fault.into()), 11));
    assert_eq!(*engine.health(), Health::Suspect(fault.to_string()));
    assert_eq!(
        Vec::from_iter(incidents.try_iter().map(|it| (it.fault(), it.state().output().len()))),
        [(fault, 4)]
    );
}

#[test]
fn background_audits_cover_their_share_and_fail_no_request() {
    let model = Inject::new(tiny(), "kv@3".parse().unwrap()).unwrap();
    let mut engine = Engine::new(model, config().with_verify_share(0.25)).unwrap();
    // The one that is hit is the fourth, and so the first to be picked.
    (0..3)
        .for_each(|seed| _ = engine.submit(request(seed)).map(|handle| engine.cancel(handle.id())).unwrap());
    let handles = Vec::from_iter((0..9).map(|seed| engine.submit(request(seed)).unwrap()));
    assert!(handles.iter().all(|handle| engine.wait(handle).is_ok()));
    assert_eq!(engine.open_audits(), 3);
    drain(&mut engine);
    assert_eq!(
        (engine.stats().audits_passed, engine.stats().audits_failed, engine.stats().canaries_passed),
        (2, 1, 1)
    );
    assert!(matches!(Engine::new(tiny(), config().with_verify_share(f32::NAN)), Err(Error::Invalid { .. })));
}

#[test]
fn a_cancel_or_a_failed_step_during_an_audit_frees_its_blocks() {
    for expected in ["cancelled", "model_error"] {
        let toy = Toy::default();
        let mood = toy.mood.clone();
        let mut engine = Engine::new(toy, config().with_max_batch_tokens(4)).unwrap();
        let handle = engine.submit(request(0).with_verify(true)).unwrap();
        while engine.open_audits() == 0 {
            engine.step();
        }
        engine.step();
        match expected {
            "cancelled" => assert!(engine.cancel(handle.id())),
            _ => mood.set(Mood::Erring),
        }
        drain(&mut engine);
        assert_eq!(
            (crate::code(&handle), engine.free_blocks()),
            (expected, engine.runner().kv_layout().blocks())
        );
    }
}

/// Once it is told to, it is wrong in decoding past position 200, and nowhere else.
struct FarDrift {
    toy: Toy,
    is_on: Rc<Cell<bool>>,
    logits: Vec<f32>,
}

impl Model for FarDrift {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(VOCAB, 4096).with_batch_invariant(true)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        let (logits, mut rows) = (self.toy.forward(batch)?, 0..);
        self.logits.clear();
        for sequence in batch.sequences() {
            let drifts =
                self.is_on.get() && sequence.token_ids().len() == 1 && sequence.positions().start > 200;
            for row in rows.by_ref().take(sequence.logit_rows()) {
                self.logits.extend(
                    logits.copy_row(row)?.iter().map(|logit| logit * if drifts { 1.001 } else { 1.0 }),
                );
            }
        }
        Ok(Logits::new(&self.logits, VOCAB)?)
    }
}

fn far_drift() -> (FarDrift, Rc<Cell<bool>>) {
    let is_on = Rc::new(Cell::new(false));
    (FarDrift { toy: Toy::default(), is_on: is_on.clone(), logits: Vec::new() }, is_on)
}

#[test]
fn a_fault_of_decoding_at_far_positions_ends_unhealthy_and_outlasts_a_reset() {
    for setting in settings() {
        let (model, is_on) = far_drift();
        let mut engine = engine(model, setting, |it| it).unwrap();
        engine.check_health();
        assert_eq!((engine.health(), engine.stats().decoding_canaries_passed), (&Health::Healthy, 1));
        is_on.set(true);
        engine.check_health();
        assert!(
            matches!(engine.health(), Health::Unhealthy(why) if why.contains("decoding disagrees with prefill"))
        );
        assert_eq!((engine.stats().decoding_canaries_failed, engine.stats().canaries_failed), (2, 0));
        engine.reset_health().unwrap();
        drain(&mut engine);
        assert!(matches!(engine.health(), Health::Unhealthy(_)));
        assert_eq!(engine.free_blocks(), engine.runner().kv_layout().blocks());
    }
}

#[test]
fn a_busy_engine_finds_that_fault_by_its_period_alone() {
    let ((model, is_on), every_step) = (far_drift(), HealthConfig::new().with_canary_period(Duration::ZERO));
    let mut engine = Engine::new(model, config().with_health(every_step)).unwrap();
    let handle = engine.submit(Request::new([1], SamplingParams::new().with_max_tokens(180))).unwrap();
    (0..30).for_each(|_| _ = engine.step());
    is_on.set(true);
    assert_eq!(engine.wait(&handle).unwrap_err().code(), "unhealthy");
}

#[test]
fn a_lasting_decode_drift_fails_the_reset_itself() {
    let mut engine =
        Engine::new(Inject::new(tiny(), "decode-drift@1+".parse().unwrap()).unwrap(), config()).unwrap();
    assert!(answers(&mut engine).iter().all(Result::is_ok));
    engine.check_health();
    assert!(matches!(engine.health(), Health::Unhealthy(_)));
    assert!(matches!(engine.reset_health(), Err(Error::WarmUp(_))));
}

#[test]
fn the_decoding_canary_gives_way_to_requests_and_is_then_inconclusive() {
    let mut engine = Engine::new(far_drift().0, config().with_kv_tokens(320)).unwrap();
    engine.submit(Request::new([1; 310], SamplingParams::new().with_max_tokens(8))).unwrap();
    engine.check_health();
    assert_eq!((engine.stats().decoding_canaries_inconclusive, engine.health()), (1, &Health::Healthy));
    drain(&mut engine);

    // A reset leaves a long canary due, and this request comes to need its blocks.
    engine.reset_health().unwrap();
    let growing = engine.submit(Request::new([1; 40], SamplingParams::new().with_max_tokens(30))).unwrap();
    engine.step();
    assert_eq!(engine.free_blocks(), 0);
    engine.wait(&growing).unwrap();
    let stats = engine.stats();
    assert_eq!(
        (stats.decoding_canaries_inconclusive, stats.decoding_canaries_failed, stats.pauses),
        (2, 0, 0)
    );
}

#[test]
fn a_runner_has_no_decoding_canary_unless_it_asks_and_refuses_audits_that_do_not_fit() {
    let (model, kv) = (tiny(), KvLayout::new(4, 16).unwrap());
    let sampler = Sampler::cpu(model.spec().sampler_config()).unwrap();
    let mut runner = Runner::watched(model, sampler, kv, HealthConfig::new()).unwrap();
    let step =
        |runner: &mut Runner<_>, schedule: &Schedule| runner.submit(schedule).and_then(|it| runner.wait(it));
    for blocks in [0, 4] {
        runner.demand_canary();
        assert_eq!(step(&mut runner, &Schedule::new()).unwrap().stats().canaries_passed, 1);
        assert_eq!(runner.canary_blocks(), blocks);
        assert_eq!(runner.record_decoding_canary(8).is_ok(), blocks == 0);
    }

    let slot = runner.sampler_mut().admit(&SamplingParams::greedy(), &[3, 4]).unwrap();
    let mut schedule = Schedule::new();
    schedule.push(Chunk::new(slot, 0..2, &[0]));
    let witnesses =
        step(&mut runner, &schedule).unwrap().requests()[0].outcome().unwrap().witnesses().to_vec();
    let state = |tokens: &[u32]| RequestState::new(SamplingParams::new(), tokens);
    assert!(
        Audit::new(state(&[3]), witnesses.clone()).is_err()
            && Audit::new(state(&[3, 4]), Vec::new()).is_err()
    );
    for (tokens, positions, blocks) in [
        ([3, 4, 5], 0..3, &[1][..]),
        ([3, 4, 5], 1..1, &[1]),
        ([3, 4, 5], 0..2, &[]),
        ([3, 4, 5], 0..2, &[4]),
        ([3, 4, 999], 0..2, &[1]),
    ] {
        schedule.clear();
        schedule.push_audit(&Audit::new(state(&tokens), witnesses.clone()).unwrap(), positions, blocks);
        assert!(matches!(step(&mut runner, &schedule), Err(Error::Invalid { .. } | Error::Shape { .. })));
    }
}

#[test]
fn at_one_token_a_step_an_audit_is_still_a_prefill_and_fails_once() {
    for overlap in [false, true] {
        let model = Inject::new(tiny(), "decode-drift@1+".parse().unwrap()).unwrap();
        let config = config().with_max_batch_tokens(1).with_overlap(overlap).with_health(None);
        let mut engine = Engine::new(model, config).unwrap();
        let handle = engine.submit(request(0).with_verify(true)).unwrap();
        drain(&mut engine);
        assert_eq!((crate::code(&handle), engine.stats().audits_failed), ("audit_mismatch", 1));
    }
}

#[test]
fn in_any_cache_and_under_any_load_the_engine_comes_to_rest_with_decoding_checked() {
    let every_step = config().with_health(HealthConfig::new().with_canary_period(Duration::ZERO));
    for (kv_tokens, budget) in [(32, 512), (48, 1), (48, 3), (64, 512), (4096, 2)] {
        let config = every_step.clone().with_kv_tokens(kv_tokens).with_max_batch_tokens(budget);
        let mut engine = Engine::new(Toy::default(), config.with_verify(true)).unwrap();
        let handles = Vec::from_iter((0..12).map(|seed| engine.submit(request(seed % 4)).unwrap()));
        assert!(handles.iter().all(|handle| engine.wait(handle).is_ok()));
        assert!(engine.stats().decoding_canaries_passed + engine.stats().decoding_canaries_inconclusive > 0);
        engine.check_health();
        drain(&mut engine);
        assert!(engine.stats().decoding_canaries_passed > 0 && engine.free_blocks() == kv_tokens / 16);
    }
}

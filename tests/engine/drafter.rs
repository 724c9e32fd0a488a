//! A second model that drafts. The scripted one panics if its cache is ever wrong, which would count as a failure.

use logitguard::engine::{Engine, Request};
use logitguard::model::{Batch, KvLayout, Model, ModelSpec};
use logitguard::runner::{Chunk, Runner, Schedule};
use logitguard::{
    BoxError, DrawMethod, Error, Logits, NanPolicy, Sampler, SamplerConfig, SamplingParams, Stats,
};

use crate::drive::{Driver, assert_same, config, greedy, solo};
use crate::invariance::requests;
use crate::scripted::{A, B, C, CONTEXT, D, Failure, Row, Scripted, VOCAB};

fn drafting(mut driver: Driver, drafter: impl Model + Send + 'static) -> Driver {
    driver.engine.set_drafter(drafter).unwrap();
    driver
}

/// Runs all the requests at once, and holds their answers to those without drafts.
fn assert_changes_nothing(mut driver: Driver, grammar: bool) -> Stats {
    let handles = Vec::from_iter(requests(grammar).into_iter().map(|request| driver.submit(request)));
    for (handle, request) in handles.iter().zip(requests(grammar)) {
        assert_same(&driver.answer(handle), &solo(Scripted::new(), request), grammar);
    }
    driver.engine.stats()
}

#[test]
fn no_drafter_changes_an_answer_under_chunks_pauses_grammars_or_overlap() {
    for [overlap, chunked, tight, grammar] in (0..16).map(|bits| [1, 2, 4, 8].map(|bit| bits & bit > 0)) {
        let config = (config().with_draft_tokens(3).with_overlap(overlap))
            .with_max_batch_tokens(if chunked { 7 } else { 512 })
            .with_kv_tokens(if tight { 56 } else { 2048 });
        let drafter = Scripted::new().with_rule(|history| (history.len() % 5 == 0).then_some(Row::Token(D)));
        let stats = assert_changes_nothing(drafting(Driver::new(Scripted::new(), config), drafter), grammar);
        assert_eq!((stats.drafter_failures, stats.corrupt_draft_rows, stats.pauses > 0), (0, 0, tight));
        assert!((1..stats.drafts_proposed).contains(&stats.drafts_accepted), "{stats:?}");
    }
}

#[test]
fn a_copy_of_the_model_guesses_every_token_of_a_hot_penalised_request() {
    for draw in [DrawMethod::Cumulative, DrawMethod::Gumbel] {
        let params = SamplingParams::new().with_temperature(4.0).with_frequency_penalty(0.5).with_draw(draw);
        let params = params.with_ignore_eos(true).with_max_tokens(40).with_logprobs(2);
        let mut driver =
            drafting(Driver::new(Scripted::new(), config().with_draft_tokens(4)), Scripted::new());
        driver.run(Request::new([A, B], params).with_n(3)).unwrap();
        let stats = driver.engine.stats();
        assert_eq!((stats.drafts_proposed, stats.drafts_accepted), (96, 96));
    }
}

#[test]
fn a_corrupt_draft_row_is_counted_and_drops_only_its_draft() {
    for policy in [NanPolicy::Fail, NanPolicy::Observe] {
        let rule =
            |history: &[_]| [Some(Row::Nan(A, 2)), Some(Row::Inf(A))].get(history.len() % 7).copied()?;
        let driver = Driver::with_sampler(Scripted::new(), config().with_draft_tokens(3), |it| {
            it.with_nan_policy(policy)
        });
        let stats = assert_changes_nothing(drafting(driver, Scripted::new().with_rule(rule)), false);
        assert!(stats.corrupt_draft_rows > 0 && stats.drafts_accepted > 0, "{stats:?}");
        assert_eq!(
            (stats.nan_rows, stats.inf_rows, stats.corrupted_requests, stats.drafter_failures),
            (0, 0, 0, 0)
        );
    }
}

#[test]
fn a_drafter_that_fails_a_pass_catches_up_in_the_next() {
    for failure in [Failure::Error, Failure::Panic, Failure::MissingRow, Failure::NarrowRows] {
        let drafter = Scripted::new();
        drafter.failure.set(Some(failure));
        let mut driver = drafting(Driver::new(Scripted::new(), config().with_draft_tokens(3)), drafter);
        assert_same(
            &driver.run(greedy(&[A, B, C], 9)),
            &solo(Scripted::new(), greedy(&[A, B, C], 9)),
            failure,
        );
        assert_eq!((driver.engine.stats().drafter_failures, driver.engine.stats().drafts_accepted), (1, 6));
    }
}

/// The scripted model, with another vocabulary or context.
struct Respecified(Scripted, ModelSpec);

impl Model for Respecified {
    fn spec(&self) -> ModelSpec {
        self.1.clone()
    }

    fn allocate_kv(&mut self, layout: KvLayout) -> Result<(), BoxError> {
        self.0.allocate_kv(layout)
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        assert!(batch.sequences().all(|sequence| sequence.positions().end <= self.1.max_seq_len()));
        self.0.forward(batch)
    }
}

#[test]
fn a_drafter_with_a_shorter_context_guesses_as_far_as_it_reaches() {
    let drafter = Respecified(Scripted::new(), ModelSpec::new(VOCAB, 12));
    let stats = assert_changes_nothing(
        drafting(Driver::new(Scripted::new(), config().with_draft_tokens(5)), drafter),
        false,
    );
    assert!(stats.drafts_accepted > 0 && stats.drafter_failures == 0, "{stats:?}");
}

#[test]
fn a_drafter_that_cannot_serve_is_refused() {
    let engine = |drafts| Engine::new(Scripted::new(), config().with_draft_tokens(drafts)).unwrap();
    let wider = Respecified(Scripted::new(), ModelSpec::new(VOCAB + 1, CONTEXT));
    assert!(matches!(
        engine(2).set_drafter(wider),
        Err(Error::Invalid { field: "the drafter's vocab_size", .. })
    ));
    assert!(matches!(
        engine(0).set_drafter(Scripted::new()),
        Err(Error::Invalid { field: "draft_tokens", .. })
    ));
    let mut busy = engine(2);
    busy.submit(greedy(&[A], 1)).unwrap();
    assert!(matches!(busy.set_drafter(Scripted::new()), Err(Error::Usage(_))));
}

#[test]
fn drafting_in_a_full_sampler_leaves_every_slot_index_below_the_limit() {
    let sampler =
        Sampler::cpu(SamplerConfig::new(VOCAB).with_max_seq_len(CONTEXT).with_max_slots(3)).unwrap();
    let mut runner = Runner::new(Scripted::new(), sampler, KvLayout::new(2, 8).unwrap()).unwrap();
    runner.set_drafter(Scripted::new()).unwrap();
    let mut schedule = Schedule::new();
    for blocks in [[0], [1]] {
        let slot = runner.sampler_mut().admit(&SamplingParams::greedy(), &[A]).unwrap();
        schedule.push(Chunk::new(slot, 0..1, &blocks).with_drafter_tokens(50));
    }
    let ticket = runner.submit(&schedule).unwrap();
    // One block has room for seven drafts.
    assert_eq!(runner.wait(ticket).unwrap().stats().drafts_accepted, 14);
    assert_eq!(runner.sampler_mut().admit(&SamplingParams::greedy(), &[A]).unwrap().index(), 2);
}

#[cfg(feature = "cuda")]
#[test]
fn a_sampler_on_the_device_draws_the_drafts_too() {
    let Some(device) = crate::common::cuda::Device::open() else { return };
    let sampler = Sampler::cuda(Scripted::new().spec().sampler_config(), &device.stream).unwrap();
    let engine =
        Engine::with_sampler(Scripted::new(), sampler, config().with_draft_tokens(3).with_overlap(true));
    let mut driver = drafting(Driver::of(engine.unwrap()), Scripted::new());
    assert_same(&driver.run(greedy(&[A, B], 9)), &solo(Scripted::new(), greedy(&[A, B], 9)), "on the device");
    assert_eq!((driver.engine.stats().drafts_accepted, driver.engine.stats().drafter_failures), (6, 0));
}

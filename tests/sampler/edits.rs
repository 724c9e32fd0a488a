//! Edits, processed rows, redraws and changed parameters.

use logitguard::half::bf16;
use logitguard::{
    Backend, Edit, End, Error, Fault, Finish, GrammarMasks, Logits, NanPolicy, RequestState, Sampler,
    SamplerConfig, SamplingParams, Slot, Step,
};
use proptest::prelude::*;

use crate::scenes::Scene;
use crate::support::{
    NEVER, Seen, cases, fast_backends, first, invalid_field, list_kept, listing, run, run_one, samplers,
};

fn processed<'a>(sampler: &mut Sampler, raw: &[f32], rows: &[f32], step: impl Into<Step<'a>>) -> Vec<Seen> {
    let logits = |rows| Logits::new(rows, sampler.config().vocab_size()).unwrap();
    let ticket = sampler.submit_processed(logits(raw), logits(rows), step).unwrap();
    sampler.wait(ticket).unwrap().map(|outcome| Seen::from(&outcome)).collect()
}

/// Three steps of two requests, the second with drafts, beside an idle and a scored row.
fn session(backend: Backend, seed: u64) -> Vec<String> {
    let mut scene = Scene::new(seed);
    let config = SamplerConfig::new(scene.width)
        .with_nan_policy(scene.rng.pick(&[NanPolicy::Fail, NanPolicy::Observe]))
        .with_max_kept(scene.rng.pick(&[40, 10_000]))
        .with_keep_faulted_rows(true)
        .with_threads(2);
    let (mut sampler, mut log) = (Sampler::new(backend, config).unwrap(), Vec::new());
    let [a, b] = [(); 2].map(|()| sampler.admit(&scene.params(), &scene.tokens(400)).unwrap());
    let owners = [Some(a), None, Some(b), Some(b), Some(b), None];
    for _ in 0..3 {
        let (raw, rows) = (Vec::from_iter(scene.rows(6).into_iter().map(bf16::from_f32)), scene.rows(6));
        let (drafts, scored, mask) = ([scene.token(), scene.token()], [(5, scene.token())], scene.mask());
        let (masked, redraws) = ([scene.rng.below(6)], [(); 6].map(|()| scene.rng.below(3) as u32));
        let mut edits = scene.edits(6);
        // Most drafts come true.
        edits.extend(
            [2, 3]
                .into_iter()
                .filter(|_| !scene.rng.one_in(4))
                .map(|row| Edit::new(row, drafts[row - 2], 30.0)),
        );
        let some_rows = Vec::from_iter((0..6).filter(|_| !scene.rng.one_in(3)));
        let step = (Step::sparse(&owners).with_drafts(&drafts).with_scored(&scored, 2).with_edits(&edits))
            .with_masks(GrammarMasks::new(&mask, mask.len()).for_rows(&masked))
            .with_redraws(&redraws)
            .with_processed_rows(&some_rows);
        let (raw, rows) = (Logits::new(&raw, scene.width).unwrap(), Logits::new(&rows, scene.width).unwrap());
        let ticket = if scene.rng.one_in(2) {
            sampler.submit(rows, step)
        } else {
            sampler.submit_processed(raw, rows, step)
        };
        // The change comes while the step is unread.
        if scene.rng.one_in(2) {
            log.push(format!("{:?}", sampler.set_params(scene.rng.pick(&[a, b]), &scene.params()).unwrap()));
        }
        let outcomes = sampler.wait(ticket.unwrap()).unwrap();
        log.extend(outcomes.scores().map(|score| format!("{:?}", score.logprobs())));
        log.extend(
            outcomes.flat_map(|it| [format!("{:?}", Seen::from(&it)), format!("{:?}", it.incident())]),
        );
    }
    log
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn every_backend_gives_the_reference_bits(seed: u64) {
        let expected = session(Backend::Reference, seed);
        for backend in fast_backends() {
            for (actual, expected) in session(backend, seed).iter().zip(&expected) {
                prop_assert_eq!(actual, expected, "{:?}", backend);
            }
        }
    }

    #[test]
    fn edits_give_what_a_row_that_was_edited_by_hand_gives(seed: u64) {
        let mut scene = Scene::new(seed);
        let (mut row, edits) = (scene.rows(1), scene.edits(1));
        row.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = NEVER);
        let mut edited = row.clone();
        for edit in &edits {
            let value = &mut edited[edit.token() as usize];
            let is_banned = *value == NEVER || edit.delta() == NEVER;
            *value = if is_banned { NEVER } else { (*value + edit.delta()).clamp(f32::MIN, f32::MAX) };
        }
        let params = list_kept(SamplingParams::new().with_seed(seed).with_top_k(30), scene.width);
        for mut sampler in samplers(listing(scene.width)) {
            let slots = [sampler.admit(&params, &[]).unwrap()];
            let actual = run(&mut sampler, &row, Step::new(&slots).with_edits(&edits)).remove(0);
            prop_assert_eq!(Seen::from(&actual), Seen::from(&first(&mut sampler, &params, &edited)));
        }
    }

    #[test]
    fn a_request_whose_parameters_changed_draws_as_one_that_always_had_them(seed: u64) {
        let mut scene = Scene::new(seed);
        let (prompt, output, row) = (scene.tokens(50), scene.tokens(50), scene.rows(1));
        let (before, after) = (scene.params(), scene.params());
        let state = |params| RequestState::new(params, &prompt).with_output(&output).with_child_index(2);
        for mut sampler in samplers(SamplerConfig::new(scene.width)) {
            let changed = sampler.resume(&state(before.clone())).unwrap();
            sampler.set_params(changed, &after.clone().with_seed(None)).unwrap();
            let always = sampler.resume(&state(after.clone().with_seed(before.seed()))).unwrap();
            let [changed, always] = [changed, always].map(|slot| Seen::from(&run_one(&mut sampler, slot, &row, None)));
            prop_assert_eq!(changed, always);
        }
    }
}

#[test]
fn edits_come_after_the_penalties_and_in_the_order_of_their_list() {
    for mut sampler in samplers(SamplerConfig::new(2)) {
        let mut token = |edits: &[f32], row: [f32; 2]| {
            let slots =
                [sampler.admit(&SamplingParams::greedy().with_repetition_penalty(2.0), &[1]).unwrap()];
            let edits = Vec::from_iter(edits.iter().map(|&delta| Edit::new(0, 1, delta)));
            run(&mut sampler, &row, Step::new(&slots).with_edits(&edits))[0].tokens().unwrap()[0]
        };
        // 4 / 2 + 2 is more than 3.5, and (4 + 2) / 2 is not.
        assert_eq!(token(&[2.0], [3.5, 4.0]), 1);
        assert_eq!(token(&[f32::MAX, f32::MAX, f32::MIN], [1.0, 0.0]), 0);
        assert_eq!(token(&[f32::MIN, f32::MAX, f32::MAX], [1.0, 0.0]), 1);
        assert_eq!(token(&[NEVER, f32::MAX], [f32::MIN, 0.0]), 0);
        assert_eq!(token(&[f32::MIN, f32::MIN], [NEVER, 0.0]), 1);
    }
}

#[test]
fn neither_an_edit_nor_a_processed_row_hides_a_corrupt_row() {
    const NAN: f32 = f32::NAN;
    let nans = |count| Some(End::Fault(Fault::NanLogits { count }));
    for mut sampler in samplers(SamplerConfig::new(3)) {
        let ban = [Edit::new(0, 1, NEVER)];
        let slots = [sampler.admit(&SamplingParams::new(), &[]).unwrap()];
        assert_eq!(run(&mut sampler, &[0.0, NAN, 0.0], Step::new(&slots).with_edits(&ban))[0].end(), nans(1));
        for (raw, rows, end) in [
            ([0.0, NAN, NAN], [0.0; 3], nans(2)),
            ([0.0; 3], [0.0, NAN, 0.0], nans(1)),
            ([0.0, NAN, 0.0], [NAN; 3], nans(1)),
            ([0.0, f32::INFINITY, 0.0], [NAN; 3], Some(End::Fault(Fault::InfLogits))),
            ([NEVER; 3], [0.0; 3], Some(End::Fault(Fault::NoCandidates))),
        ] {
            let slots = [sampler.admit(&SamplingParams::new(), &[]).unwrap()];
            let seen = processed(&mut sampler, &raw, &rows, &slots).remove(0);
            assert_eq!((seen.tokens.len(), seen.end), (0, end), "{raw:?} {rows:?}");
        }
    }
}

#[test]
fn the_draw_uses_the_processed_row_and_raw_outputs_describe_the_raw_one() {
    let (raw, rows) = ([1.0, 3.0, 2.0], [9.0, 0.0, 0.0]);
    let params =
        SamplingParams::greedy().with_logprobs(3).with_return_entropy(true).with_logprob_token_ids([2]);
    for mut sampler in samplers(SamplerConfig::new(3)) {
        let slots = [sampler.admit(&params, &[]).unwrap()];
        let forced = first(&mut sampler, &params.clone().with_allowed_token_ids([0]), &raw);
        assert_eq!(processed(&mut sampler, &raw, &rows, &slots), [Seen::from(&forced)]);
    }
}

#[test]
fn a_refused_step_or_change_names_its_cause_and_alters_nothing() {
    let (row, params) = ([0.0, 1.0, 2.0], SamplingParams::new().with_seed(3).with_frequency_penalty(1.0));
    for mut sampler in samplers(SamplerConfig::new(3)) {
        let [slot, untouched]: [Slot; 2] = [(); 2].map(|()| sampler.admit(&params, &[1]).unwrap());
        let (slots, logits) = ([slot], Logits::new(&row, 3).unwrap());
        for (row, token, delta) in [(1, 0, 0.0), (0, 3, 0.0), (0, 0, f32::NAN), (0, 0, f32::INFINITY)] {
            let edits = [Edit::new(0, 0, 50.0), Edit::new(row, token, delta)];
            assert_eq!(invalid_field(sampler.submit(logits, Step::new(&slots).with_edits(&edits))), "edits");
        }
        let step = Step::new(&slots).with_processed_rows(&[1]);
        assert_eq!(invalid_field(sampler.submit_processed(logits, logits, step)), "processed rows");
        for wrong in [Logits::new(&row[..2], 2).unwrap(), Logits::new(&[0.0f32; 6], 3).unwrap()] {
            let error = sampler.submit_processed(logits, wrong, &slots).unwrap_err();
            assert!(
                matches!(error, Error::Shape { .. }) && error.to_string().contains("processed"),
                "{error}"
            );
            assert!(matches!(sampler.submit_processed(wrong, logits, &slots), Err(Error::Shape { .. })));
        }
        assert!(matches!(
            sampler.submit(logits, Step::new(&slots).with_redraws(&[0, 1])),
            Err(Error::Shape { .. })
        ));
        assert_eq!(
            invalid_field(sampler.set_params(slot, &SamplingParams::greedy().with_top_p(2.0))),
            "top_p"
        );

        for _ in 0..8 {
            run(&mut sampler, &row.repeat(2), &[slot, untouched]);
        }
        assert_eq!(sampler.release(slot).unwrap(), sampler.release(untouched).unwrap());
    }
}

#[test]
fn a_change_keeps_the_end_and_the_nan_count_and_may_reach_max_tokens() {
    for mut sampler in samplers(SamplerConfig::new(2).with_nan_policy(NanPolicy::Observe)) {
        let slot = sampler.admit(&SamplingParams::new(), &[0]).unwrap();
        assert_eq!(run_one(&mut sampler, slot, &[f32::NAN, 0.0], None).end(), None);
        for max_tokens in [1, 9] {
            let state = sampler.set_params(slot, &SamplingParams::new().with_max_tokens(max_tokens)).unwrap();
            assert_eq!(
                (state.tokens(), state.nan_count(), state.end()),
                (&[0, 1][..], 1, Some(End::Finish(Finish::Length)))
            );
        }
    }
}

/// Token 0 has half the weight and is turned down. Its word would fall on token 1 again and again.
#[test]
fn a_redraw_under_a_mask_gives_the_masked_distribution() {
    const DRAWS: usize = 4000;
    let (row, mask) = ([2f32.ln(), 0.0, 0.0], [0b110]);
    let mut sampler = Sampler::cpu(SamplerConfig::new(3)).unwrap();
    let mut ones = |redraws: u32| {
        let (slots, redraws) =
            ([sampler.admit(&SamplingParams::new().with_seed(5), &[]).unwrap()], [redraws]);
        for len in 0..DRAWS {
            if run(&mut sampler, &row, &slots)[0].tokens() == Ok(&[0]) {
                sampler.truncate(slots[0], len).unwrap();
                let step = Step::new(&slots).with_masks(GrammarMasks::new(&mask, 1)).with_redraws(&redraws);
                run(&mut sampler, &row, step);
            }
        }
        sampler.release(slots[0]).unwrap().output().iter().filter(|&&token| token == 1).count()
    };
    // The standard deviation is 32.
    assert!(ones(1).abs_diff(DRAWS / 2) < 130);
    assert!(ones(0).abs_diff(DRAWS * 3 / 4) < 130);
}

#[test]
fn a_bias_may_be_as_low_as_engines_make_it() {
    for mut sampler in samplers(SamplerConfig::new(2)) {
        let mut draw = |bias, row: [f32; 2]| {
            let params = SamplingParams::new().with_logit_bias([(0, bias)]).with_return_kept(true);
            let outcome = first(&mut sampler, &params, &row);
            outcome.tokens().map(|tokens| (tokens[0], outcome.details()[0].kept().unwrap().len()))
        };
        assert_eq!(draw(-1e9, [50.0, 0.0]), Ok((1, 2)));
        assert_eq!(draw(NEVER, [50.0, 0.0]), Ok((1, 1)));
        // A finite bias saturates, and so never bans.
        assert_eq!(draw(f32::MIN, [f32::MIN, NEVER]), Ok((0, 1)));
        assert_eq!(draw(NEVER, [50.0, NEVER]), Err(Fault::NoCandidates));
    }
}

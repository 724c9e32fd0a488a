//! The single call, the details of a token, and outputs that were chosen elsewhere.

use logitguard::{
    Backend, DegenerateTokens, End, Error, Fault, Finish, GrammarMasks, Logits, Query, RepetitionDetection,
    RequestState, Sampler, SamplerConfig, SamplingParams, Step, StopWord,
};
use proptest::prelude::*;

use crate::common::{REAL_ROWS, real_row_of_width};
use crate::scenes::Scene;
use crate::support::{
    NEVER, Seen, cases, first, invalid_field, list_kept, listed, listing, run_one, samplers,
};

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn one_call_gives_the_bits_of_a_slot(seed: u64) {
        let mut scene = Scene::new(seed);
        // Often longer than the part of a history that the call copies.
        let longest = scene.rng.pick(&[4, 3000]);
        let (prompt, output) = (scene.tokens(longest), scene.tokens(longest));
        let near_the_end = output.len() + scene.rng.below(3);
        let params = match scene.rng.below(4) {
            0 => scene.params().with_min_tokens(0).with_max_tokens(near_the_end.max(1)),
            1 => scene.params().with_min_tokens(near_the_end),
            _ => scene.params(),
        };
        let config = SamplerConfig::new(scene.width)
            .with_max_slots(1)
            .with_max_seq_len(prompt.len() + output.len() + scene.rng.pick(&[1, 50]))
            .with_eos_token_ids([scene.token()])
            .with_degenerate_tokens(DegenerateTokens::new([scene.token()]).unwrap().with_run_length(2).unwrap());
        let (raw, row, mask, edits, redraws) = (scene.rows(1), scene.rows(1), scene.mask(), scene.edits(1), [seed as u32 % 2]);
        let (raw, row) = (Logits::new(&raw, scene.width).unwrap(), Logits::new(&row, scene.width).unwrap());

        let mut reference = Sampler::new(Backend::Reference, config.clone()).unwrap();
        let state = RequestState::new(params.clone(), &prompt).with_output(&output).with_child_index(3);
        let slots = [reference.resume(&state).unwrap()];
        let mut query = Query::new(&params, state.tokens(), output.len()).with_child_index(3);
        let ticket = if scene.rng.one_in(2) {
            query = query.with_mask(&mask).with_edits(&edits).with_redraws(redraws[0]).with_processed(row);
            let step = Step::new(&slots).with_masks(GrammarMasks::new(&mask, mask.len()));
            reference.submit_processed(raw, row, step.with_edits(&edits).with_redraws(&redraws))
        } else {
            reference.submit(raw, &slots)
        };
        let expected = Seen::from(&reference.wait(ticket.unwrap()).unwrap().next().unwrap());
        for mut sampler in samplers(config) {
            sampler.admit(&SamplingParams::new(), &[]).unwrap();
            prop_assert_eq!(&Seen::from(&sampler.sample(raw, query).unwrap()), &expected);
            prop_assert_eq!(sampler.free_slots(), 0);
        }
    }

    #[test]
    fn a_checked_output_ends_where_a_slot_that_drew_it_would(seed: u64) {
        let mut scene = Scene::new(seed);
        let guarded = DegenerateTokens::new([scene.token()]).unwrap().with_run_length(2).unwrap();
        let config = SamplerConfig::new(scene.width).with_degenerate_tokens(guarded);
        let (params, prompt, output) = (scene.params().with_max_tokens(25), scene.tokens(5), scene.tokens(30));
        let mut sampler = Sampler::new(Backend::Reference, config.clone()).unwrap();
        let slot = sampler.admit(&params, &prompt).unwrap();
        let checked = RequestState::new(params, &prompt).with_output(&[0]).with_checked_output(&output, &config);
        prop_assert_eq!(&checked.unwrap(), sampler.append(slot, &output).unwrap());
    }
}

#[test]
fn one_call_sees_words_loops_and_runs_of_the_greatest_length() {
    let history = [vec![1; 5000], vec![0; 1023]].concat();
    let guarded = DegenerateTokens::new([0]).unwrap().with_run_length(1024).unwrap();
    let greedy = SamplingParams::greedy;
    for mut sampler in samplers(SamplerConfig::new(2).with_degenerate_tokens(guarded)) {
        let mut end = |params: SamplingParams, history: &[u32]| {
            let query = Query::new(&params, history, history.len() - 1);
            sampler.sample(Logits::new(&[1.0, 0.0], 2).unwrap(), query).unwrap().end()
        };
        let run = Fault::DegenerateRun { token_id: 0, run_length: 1024 };
        assert_eq!(end(greedy(), &history), Some(End::Fault(run)));
        assert_eq!(end(greedy(), &history[..6022]), None);
        let word = greedy().with_stop_words([StopWord::generated_only(vec![0; 1024])]);
        assert_eq!(end(word, &history), Some(End::Finish(Finish::StopWord(0))));
        let pairs = greedy().with_repetition_detection(RepetitionDetection::new(2..=2, 1024));
        let looping = [vec![0; 2], [1, 0].repeat(1023), vec![1]].concat();
        assert_eq!(end(pairs.clone(), &looping), Some(End::Finish(Finish::Repetition)));
        assert_eq!(end(pairs, &looping[3..]), None);
    }
}

#[test]
fn without_a_history_the_position_alone_gives_a_slots_tokens_on_any_thread() {
    let params = SamplingParams::new().with_seed(9).with_temperature(2.0);
    let draws = |width| {
        let row = real_row_of_width(0, width);
        let mut sampler = Sampler::cpu(SamplerConfig::new(width)).unwrap();
        let slot = sampler.admit(&params, &[]).unwrap();
        for position in 0..20 {
            let alone =
                logitguard::sample(Logits::new(&row, width).unwrap(), Query::new(&params, &[], position));
            assert_eq!(Seen::from(&alone.unwrap()), Seen::from(&run_one(&mut sampler, slot, &row, None)));
        }
    };
    std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| [700, 9, 700].map(draws))));
}

#[test]
fn one_call_refuses_what_admission_would_and_leaves_no_slot_behind() {
    let row = Logits::new(&[0.0, 1.0], 2).unwrap();
    let (plain, penalised) = (SamplingParams::new(), SamplingParams::new().with_repetition_penalty(1.1));
    let long = [vec![2], vec![0; 5000]].concat();
    for mut sampler in samplers(SamplerConfig::new(2).with_max_seq_len(6000)) {
        assert_eq!(invalid_field(sampler.sample(row, Query::new(&plain, &[2], 0))), "the history");
        assert_eq!(invalid_field(sampler.sample(row, Query::new(&penalised, &long, 0))), "the history");
        assert_eq!(
            invalid_field(sampler.sample(row, Query::new(&plain.clone().with_top_p(2.0), &[], 0))),
            "top_p"
        );
        assert!(matches!(
            sampler.sample(row, Query::new(&plain, &[0; 6000], 0)),
            Err(Error::PromptTooLong { .. })
        ));
        let two_rows = Logits::new(&[0.0f32; 4], 2).unwrap();
        assert!(matches!(sampler.sample(two_rows, Query::new(&plain, &[], 0)), Err(Error::Shape { .. })));
        let far = sampler.sample(row, Query::new(&plain, &[], usize::MAX)).unwrap();
        assert_eq!((far.tokens(), far.finish()), (Ok(&[][..]), Some(Finish::Length)));
        assert_eq!(sampler.free_slots(), 1024);

        let slot = sampler.admit(&plain, &[]).unwrap();
        sampler.prepare(&[slot]).unwrap();
        assert!(matches!(sampler.sample(row, Query::new(&plain, &[], 0)), Err(Error::Usage(_))));
        sampler.launch(row).unwrap();
    }
}

#[test]
fn ignored_ids_count_neither_in_the_history_nor_in_the_position() {
    let row = Logits::new(&[1.0, 2.0, 3.0], 3).unwrap();
    let params = SamplingParams::new().with_repetition_penalty(1.5).with_frequency_penalty(0.5);
    let params = params.with_logprobs(3).with_logprobs_mode(logitguard::LogprobsMode::Processed);
    let marked = [3, 0, u32::MAX, 1, 3, 2];
    for mut sampler in samplers(SamplerConfig::new(3)) {
        for (position, without) in [(0, 0), (1, 1), (2, 1), (3, 2), (6, 3), (10, 7)] {
            let params = params.clone().with_seed(position as u64);
            let expected = sampler.sample(row, Query::new(&params, &[0, 1, 2], without)).unwrap();
            let query = Query::new(&params, &marked, position);
            assert_eq!(invalid_field(sampler.sample(row, query)), "the history");
            let outcome = sampler.sample(row, query.with_ignore_unknown_ids(true)).unwrap();
            assert_eq!(Seen::from(&outcome), Seen::from(&expected));
        }
    }
}

#[test]
fn the_entropy_is_that_of_the_raw_row_whatever_the_request_does_to_it() {
    const WIDTH: usize = 20_000;
    let params = SamplingParams::new().with_top_k(3).with_temperature(0.5).with_logit_bias([(0, 20.0)]);
    let params = params.with_return_entropy(true);
    let one_token = [vec![7.0], vec![NEVER; WIDTH - 1]].concat();
    let rows =
        (0..REAL_ROWS.min(6)).map(|row| real_row_of_width(row, WIDTH)).chain([vec![-3.0; WIDTH], one_token]);
    let mut samplers = Vec::from_iter(samplers(SamplerConfig::new(WIDTH)));
    for row in rows {
        let max = f64::from(row.iter().copied().fold(NEVER, f32::max));
        let weights =
            || row.iter().map(|&logit| (f64::from(logit) - max).exp()).filter(|&weight| weight > 0.0);
        let total: f64 = weights().sum();
        let exact: f64 = weights().map(|weight| -weight / total * (weight / total).ln()).sum();
        for sampler in &mut samplers {
            let entropy = first(sampler, &params, &row).details()[0].entropy().unwrap();
            assert!((f64::from(entropy) - exact).abs() < 5e-6, "{entropy} {exact}");
        }
    }
}

#[test]
fn the_kept_set_and_the_asked_logprobs_agree_with_the_listed_distribution() {
    const WIDTH: usize = 700;
    let (row, asked) = (real_row_of_width(1, WIDTH), Vec::from_iter((0..WIDTH as u32).rev().chain([5, 5])));
    let base = SamplingParams::new()
        .with_temperature(2.0)
        .with_return_kept(true)
        .with_logprob_token_ids(asked.clone());
    let filters =
        [base.clone().with_top_k(9), base.clone().with_top_p(0.9), base.clone().with_min_p(0.1), base];
    for mut sampler in samplers(listing(WIDTH)) {
        for params in &filters {
            let outcome = first(&mut sampler, &list_kept(params.clone(), WIDTH), &row);
            let (details, top, mut ids) =
                (&outcome.details()[0], outcome.logprobs()[0].top(), listed(&outcome));
            ids.sort_unstable();
            assert_eq!((details.kept(), details.entropy()), (Some(&ids[..]), None));
            let expected = asked.iter().filter_map(|&id| top.iter().copied().find(|pair| pair.0 == id));
            assert_eq!(details.token_logprobs(), Vec::from_iter(expected));
        }
        assert!(first(&mut sampler, &SamplingParams::new(), &row).details().is_empty());
    }
}

#[test]
fn a_kept_set_past_the_limit_is_a_fault_and_never_a_cut_list() {
    for mut sampler in samplers(SamplerConfig::new(100).with_max_kept(10)) {
        let mut kept =
            |k| first(&mut sampler, &SamplingParams::new().with_top_k(k).with_return_kept(true), &[0.0; 100]);
        assert_eq!(kept(10).details()[0].kept().unwrap(), Vec::from_iter(0..10));
        let refused = kept(11);
        assert_eq!(
            (refused.tokens(), refused.details()),
            (Err(Fault::TooManyKept { max_kept: 10 }), &[][..])
        );
    }
}

//! Thinking blocks: their budget, their own filters, and loops inside them.

use logitguard::limits::{MAX_FORCED_TOKENS, MAX_MARKER_TOKENS};
use logitguard::{
    Fault, Finish, LogprobsMode, LoopAction, RepetitionDetection, Sampler, SamplerConfig, SamplingParams,
    ThinkingMarkers, ThinkingParams, TokenId,
};

use crate::support::{generate, invalid_field, list_kept, listed, listing, run_one, samplers};

/// Greedy takes token 0.
const ROW: [f32; 8] = [7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0, 0.0];

/// A block opens with 2, 3 and closes with 4, 5. It is cut short with 6, 7, 4, 5.
fn config() -> SamplerConfig {
    listing(8).with_thinking_markers(ThinkingMarkers::new([2, 3], [4, 5]).with_forced_end([6, 7, 4, 5]))
}

fn budget(tokens: i64) -> SamplingParams {
    SamplingParams::greedy().with_thinking_token_budget(tokens)
}

fn ending_loops() -> SamplingParams {
    let rule = RepetitionDetection::new(1..=2, 3).with_action(LoopAction::EndThinking);
    SamplingParams::greedy().with_repetition_detection(rule)
}

#[test]
fn a_budget_closes_a_block_at_exactly_its_count() {
    let cases: [(&[TokenId], i64, &[TokenId]); 10] = [
        (&[1], 0, &[0, 0]),
        (&[2, 3], 0, &[6, 7, 4, 5, 0]),
        (&[2, 3], 2, &[0, 0, 6, 7, 4, 5, 0, 0, 0]),
        (&[2, 3], i64::MAX, &[0, 0]),
        // Tokens of the prompt count, from the last start marker.
        (&[2, 3, 1], 2, &[0, 6]),
        (&[2, 3, 1, 1, 1], 2, &[6]),
        (&[2, 3, 1, 1, 4, 5, 2, 3], 1, &[0, 6]),
        (&[2, 3, 1, 1, 4, 5], 1, &[0, 0]),
        // An end that is partly written goes on.
        (&[2, 3, 1, 6, 7], 3, &[4, 5, 0]),
        (&[2, 3, 1, 1, 4], 3, &[5, 0]),
    ];
    for mut sampler in samplers(config()) {
        for (prompt, tokens, expected) in cases {
            let slot = sampler.admit(&budget(tokens), prompt).unwrap();
            assert_eq!(generate(&mut sampler, slot, &ROW, expected.len()), expected, "{prompt:?}, {tokens}");
        }
    }
}

#[test]
fn a_forced_token_overrules_every_mask_but_never_hides_a_corrupt_row() {
    let params = budget(0).with_allowed_token_ids([0]).with_bad_words([[6]]).with_return_kept(true);
    for mut sampler in samplers(config()) {
        let slot = sampler.admit(&params.clone().with_logprobs(1), &[2, 3]).unwrap();
        let outcome = run_one(&mut sampler, slot, &ROW, Some(&[0]));
        assert_eq!((outcome.tokens(), outcome.details()[0].kept()), (Ok(&[6][..]), Some(&[6][..])));
        assert_eq!((outcome.logprobs()[0].rank(), listed(&outcome)), (7, vec![0]));
        let mut row = ROW;
        row[1] = f32::NAN;
        assert_eq!(run_one(&mut sampler, slot, &row, None).tokens(), Err(Fault::NanLogits { count: 1 }));

        let processed = params.clone().with_logprobs(3).with_logprobs_mode(LogprobsMode::Processed);
        let slot = sampler.admit(&processed, &[2, 3]).unwrap();
        assert_eq!(run_one(&mut sampler, slot, &ROW, None).logprobs()[0].top(), [(6, 0.0)]);
    }
}

#[test]
fn thinking_params_hold_only_inside_a_block_and_inherit_what_they_do_not_set() {
    let params = SamplingParams::greedy()
        .with_top_k(3)
        .with_thinking_params(ThinkingParams::new().with_temperature(1.0));
    for mut sampler in samplers(config()) {
        let slot = sampler.admit(&list_kept(params.clone(), 8), &[]).unwrap();
        for (appended, kept) in [(&[2][..], 1), (&[2, 3], 3), (&[4], 3), (&[4, 5], 1)] {
            sampler.append(slot, appended).unwrap();
            assert_eq!(listed(&run_one(&mut sampler, slot, &ROW, None)).len(), kept, "{appended:?}");
        }
    }
}

#[test]
fn a_loop_ends_the_block_that_it_is_in_and_outside_one_the_request() {
    for mut sampler in samplers(config()) {
        let slot = sampler.admit(&ending_loops(), &[2, 3]).unwrap();
        assert_eq!(generate(&mut sampler, slot, &ROW, 9), [0, 0, 0, 6, 7, 4, 5, 0, 0]);
        assert_eq!(run_one(&mut sampler, slot, &ROW, None).finish(), Some(Finish::Repetition));
    }
}

#[test]
fn what_needs_markers_is_refused_by_name_without_them() {
    let inside = |thinking| SamplingParams::new().with_thinking_params(thinking);
    for mut sampler in samplers(SamplerConfig::new(8)) {
        assert_eq!(invalid_field(sampler.admit(&budget(5), &[])), "thinking_token_budget");
        assert_eq!(invalid_field(sampler.admit(&ending_loops(), &[])), "repetition_detection.action");
        assert_eq!(invalid_field(sampler.admit(&inside(ThinkingParams::new()), &[])), "thinking_params");
    }
    let error = inside(ThinkingParams::new().with_top_p(2.0)).validate(&config()).unwrap_err().to_string();
    assert!(error.contains("thinking_params") && error.contains("top_p"), "{error}");
}

#[test]
fn markers_are_taken_at_their_limit_and_refused_when_they_could_not_work() {
    let with = |markers| SamplerConfig::new(8).with_thinking_markers(markers);
    let (start, end) = (vec![2; MAX_MARKER_TOKENS], vec![4; MAX_MARKER_TOKENS]);
    let forced = [vec![6; MAX_FORCED_TOKENS - MAX_MARKER_TOKENS], end.clone()].concat();
    for mut sampler in
        samplers(with(ThinkingMarkers::new(start.clone(), end).with_forced_end(forced.clone())))
    {
        let slot = sampler.admit(&budget(0), &[&start, &forced[..190]].concat()).unwrap();
        assert_eq!(generate(&mut sampler, slot, &ROW, 67), [&forced[190..], &[0]].concat());
    }
    let usual = || ThinkingMarkers::new([2], [4]);
    for (field, markers) in [
        ("thinking.start", ThinkingMarkers::new([], [4])),
        ("thinking.start", ThinkingMarkers::new([4], [4])),
        ("thinking.end", ThinkingMarkers::new([2], [8])),
        ("thinking.end", ThinkingMarkers::new([2], [4; MAX_MARKER_TOKENS + 1])),
        ("thinking.forced_end", usual().with_forced_end([4, 6])),
        ("thinking.forced_end", usual().with_forced_end([2, 4])),
        ("thinking.forced_end", usual().with_forced_end([vec![6; MAX_FORCED_TOKENS], vec![4]].concat())),
    ] {
        assert_eq!(invalid_field(Sampler::cpu(with(markers))), field);
    }
}

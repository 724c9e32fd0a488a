//! DRY, n-grams and thinking, through the engine.

use logitguard::engine::{Engine, EngineConfig, Request};
use logitguard::{Error, LoopAction, RepetitionDetection, SamplingParams, ThinkingParams};

use crate::drive::{Driver, assert_same, config, modes, solo};
use crate::scripted::{A, B, C, D, Scripted, Shifting};

fn greedy() -> SamplingParams {
    SamplingParams::greedy().with_seed(1).with_max_tokens(36).with_ignore_eos(true)
}

fn ending_loops() -> RepetitionDetection {
    RepetitionDetection::new(1..=6, 2).with_action(LoopAction::EndThinking)
}

#[test]
fn drafts_overlap_and_pauses_change_no_answer() {
    let request = |params| Request::new([A, B, C, D], params);
    let requests = || {
        [
            greedy().with_dry_multiplier(6.0).with_dry_breaker_texts(["d", "fa"]),
            greedy().with_no_repeat_ngram_size(4),
            greedy().with_frequency_penalty(2.0).with_repetition_penalty(3.0).with_repeat_last_n(9),
            greedy().with_thinking_token_budget(4),
            greedy().with_thinking_params(ThinkingParams::new().with_temperature(3.0)),
            greedy().with_repetition_detection(ending_loops()),
        ]
        .map(request)
    };
    let expected = requests().map(|it| solo(Scripted::new(), it));
    let text = |answer: &crate::drive::Answer| answer.as_ref().unwrap().choices[0].text.clone();
    let plain = text(&solo(Scripted::new(), request(greedy())));
    expected.iter().enumerate().for_each(|(index, answer)| assert_ne!(text(answer), plain, "{index}"));
    assert_eq!(text(&expected[3]).find("gh"), Some(3));
    for mode in modes() {
        let mut driver = Driver::new(Scripted::new(), mode.clone().with_kv_tokens(56));
        for (handle, expected) in requests().map(|it| driver.submit(it)).iter().zip(&expected) {
            assert_same(&driver.answer(handle), expected, &mode);
        }
        assert!(driver.engine.stats().pauses > 0);
    }
}

#[test]
fn a_forced_token_beside_a_grammar_and_texts_without_a_vocabulary_are_refused() {
    let refused = |config, request| match Engine::new(Scripted::new(), config).unwrap().submit(request) {
        Err(Error::Invalid { field, .. }) => field,
        other => panic!("{other:?}"),
    };
    let constrained = |params| Request::new([A], params).with_grammar(Shifting::default());
    let (budget, loops) =
        (greedy().with_thinking_token_budget(9), greedy().with_repetition_detection(ending_loops()));
    assert_eq!(refused(config(), constrained(budget)), "thinking_token_budget");
    assert_eq!(refused(config(), constrained(loops)), "repetition_detection.action");
    let texts = Request::new([A], greedy().with_dry_multiplier(1.0).with_dry_breaker_texts(["a"]));
    assert_eq!(refused(EngineConfig::new().with_health(None), texts), "dry_sequence_breakers");
}

//! A request's own logits processor, and the details of its tokens.

use logitguard::engine::{History, LogitsProcessor, Request, RequestError};
use logitguard::{BoxError, Fault, SamplingParams, TokenId};

use crate::drive::{Driver, assert_same, greedy, modes, solo};
use crate::scripted::{A, B, C, D, Row, Scripted};

/// It repeats, so that the engine drafts.
const PROMPT: [TokenId; 8] = [A, B, C, D, A, B, C, D];

/// One of each kind. Both change the same token by the same delta, or fail alike.
fn both(rule: fn(History<'_>) -> Result<(TokenId, f32), BoxError>) -> [LogitsProcessor; 2] {
    [
        LogitsProcessor::sparse(move |history, edits| rule(history).map(|edit| edits.push(edit))),
        LogitsProcessor::dense(move |history, row| {
            rule(history).map(|(token, delta)| row[token as usize] += delta)
        }),
    ]
}

#[test]
fn a_processor_sees_the_history_of_each_row_in_every_mode_and_changes_no_other_request() {
    // Follows the prompt's cycle, but for every fifth token.
    let rule = |history: History<'_>| {
        let next = A + (history.tokens().last().unwrap() + 1 - A) % 4;
        Ok((if history.output().len() % 5 == 4 { A } else { next }, 1e4))
    };
    let expected = [A, B, C, D, A, B, C, D, A, A, B, C, D, A, A, B];
    let params =
        SamplingParams::new().with_seed(1).with_max_tokens(16).with_logprobs(2).with_return_entropy(true);
    let plain = || Request::new(PROMPT, params.clone().with_return_kept(true));
    for (mode, processor) in modes().into_iter().flat_map(|mode| both(rule).map(|it| (mode.clone(), it))) {
        let mut driver = Driver::new(Scripted::new(), mode.clone().with_kv_tokens(60));
        let beside = driver.submit(plain());
        let answer =
            driver.run(Request::new(PROMPT, params.clone()).with_n(2).with_processor(processor)).unwrap();
        assert!(
            answer.choices.iter().all(|it| it.token_ids == expected && it.details.len() == 16),
            "{answer:?}"
        );
        assert_eq!(driver.engine.stats().drafts_accepted > 0, mode.draft_tokens() > 0);
        assert_same(&driver.answer(&beside), &solo(Scripted::new(), plain()), &mode);

        let streamed = driver.deltas(&beside).iter().flat_map(|delta| delta.details.clone());
        assert_eq!(Vec::from_iter(streamed), beside.result().unwrap().unwrap().choices[0].details);
    }
}

#[test]
fn a_processor_cannot_hide_a_corrupt_row() {
    let cleaning = LogitsProcessor::dense(|_, row| {
        row.fill(0.0);
        Ok(())
    });
    for processor in both(|_| Err("it fails too".into())).into_iter().chain([cleaning]) {
        let model = Scripted::new().with_rows(&PROMPT, [Row::Nan(A, 3)]);
        let answer = solo(model, greedy(&PROMPT, 4).with_processor(processor));
        assert_eq!(answer, Err(Fault::NanLogits { count: 3 }.into()));
    }
}

#[test]
fn a_processor_that_fails_fails_its_own_request_once_the_output_gets_there() {
    let at_third =
        |history: History<'_>| if history.output().len() == 2 { Err("no".into()) } else { Ok((A, 1e4)) };
    // The output is all B, and only a draft is ever A.
    let at_draft =
        |history: History<'_>| if history.output().contains(&A) { panic!("a draft") } else { Ok((B, 1e4)) };
    for mode in modes() {
        let mut driver = Driver::new(Scripted::new(), mode.clone());
        let beside = driver.submit(greedy(&PROMPT, 9));
        let mut run = |processor| driver.run(greedy(&PROMPT, 6).with_processor(processor));
        for processor in both(at_third) {
            assert_eq!(run(processor), Err(RequestError::Processor("no".into())));
        }
        for processor in both(at_draft) {
            assert_eq!(run(processor).unwrap().choices[0].token_ids, [B; 6]);
        }
        let [bad_edit, bad_row] = both(|_| Ok((A, f32::NAN)));
        assert!(matches!(run(bad_edit), Err(RequestError::Processor(error)) if error.contains("NaN")));
        assert_eq!(run(bad_row), Err(Fault::NanLogits { count: 1 }.into()));
        assert_same(&driver.answer(&beside), &solo(Scripted::new(), greedy(&PROMPT, 9)), &mode);
    }
}

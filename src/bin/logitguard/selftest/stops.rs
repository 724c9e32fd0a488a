//! Stop rules, on rows that force a script of tokens. Each case pins where and how it ends.

use logitguard::{
    DegenerateTokens, Dtype, End, Fault, Finish, RepetitionDetection, SamplerConfig, SamplingParams,
    StopWord, TokenId,
};

use super::rows::{Matrix, won_by};
use super::scenario::{Inputs, Scenario};
use super::{Checked, Subject, same};

const WIDTH: usize = 67;
const EOS: TokenId = 1;
/// Declared degenerate, at the default run length.
const STUCK: TokenId = 2;
const RUN: usize = DegenerateTokens::DEFAULT_RUN_LENGTH;

struct Case {
    name: &'static str,
    params: SamplingParams,
    prompt: Vec<TokenId>,
    /// The request ends at the last of these. The rows after it hold NaN, which must fail nothing.
    script: Vec<TokenId>,
    end: End,
}

fn cases() -> Vec<Case> {
    let greedy = || SamplingParams::greedy().with_seed(0);
    let case = |name, params, prompt: &[TokenId], script: &[TokenId], finish| Case {
        name,
        params,
        prompt: prompt.to_vec(),
        script: script.to_vec(),
        end: End::Finish(finish),
    };
    let run = |name, prompt, script: &[TokenId]| Case {
        end: End::Fault(Fault::DegenerateRun { token_id: STUCK, run_length: RUN }),
        ..case(name, greedy(), prompt, script, Finish::Length)
    };
    let words = |word| greedy().with_stop_words([StopWord::spanning([9, 9]), word]);
    let (word, own_word) = (StopWord::spanning([5, 6]), StopWord::generated_only([5, 6]));
    let loops = greedy().with_repetition_detection(RepetitionDetection::new(1..=3, 3));
    let ignoring = greedy().with_ignore_eos(true).with_max_tokens(RUN + 1);
    vec![
        case("EOS", greedy(), &[EOS], &[5, EOS], Finish::Eos),
        case("a stop id", greedy().with_stop_token_ids([8, 7]), &[7], &[5, 6, 7], Finish::StopToken(7)),
        case("a word from the prompt on", words(word.clone()), &[5], &[6], Finish::StopWord(1)),
        case("a generated word", words(own_word), &[5], &[6, 5, 6], Finish::StopWord(1)),
        case("min_tokens", words(word).with_min_tokens(3), &[4], &[5, 6, 5, 6], Finish::StopWord(1)),
        case("a loop", loops, &[5, 6], &[5, 6, 5, 6, 5, 6], Finish::Repetition),
        case("max_tokens", greedy().with_max_tokens(2), &[4], &[5, 6], Finish::Length),
        case("ignore_eos", ignoring, &[4], &[&[EOS][..], &[STUCK; RUN]].concat(), Finish::Length),
        run("a run after copies in the prompt", &[STUCK; RUN], &[STUCK; RUN]),
        run("a run after a broken one", &[4], &[&[STUCK; RUN - 1][..], &[5], &[STUCK; RUN]].concat()),
    ]
}

pub fn rules(subject: &Subject) -> Checked {
    // The rows that a request has in a step, and how many of them yield a token before a draft is wrong.
    let paces = [(3, 2), (1, 1), (3, 3), (3, 1)];
    let (cases, mut rows) = (cases(), 0);
    for &(span, accepted) in &paces[..subject.size(1, paces.len())] {
        let scenario = scenario(&cases, span, accepted)?;
        let actual = scenario.play_on(subject.backend, 1)?;
        for (case, state) in cases.iter().zip(&actual.states) {
            let place = || format!("{}, with {accepted} of {span} rows a step accepted", case.name);
            same((&case.script[..], Some(case.end)), (state.output(), state.end()), place)?;
        }
        rows += scenario.compare(&scenario.expected()?, &actual)?;
    }
    Ok(rows)
}

fn scenario(cases: &[Case], span: usize, accepted: usize) -> Checked<Scenario> {
    let longest = cases.iter().map(|case| case.script.len()).max().unwrap_or(0);
    let step = |position: usize| {
        let (mut rows, mut owners, mut drafts) = (Vec::new(), Vec::new(), Vec::new());
        // A request stays for a step after its end.
        for (index, case) in cases.iter().enumerate().filter(|(_, it)| position < it.script.len() + accepted)
        {
            let token = |ahead: usize| case.script.get(position + ahead).copied();
            rows.extend((0..span).map(|ahead| won_by(token(ahead), WIDTH)));
            owners.extend(vec![Some(index); span]);
            drafts.extend((1..span).map(|row| token(row - 1).filter(|_| row < accepted).unwrap_or(0)));
        }
        Inputs { owners, drafts, ..Inputs::new(Matrix::new(&rows, Dtype::Bf16, 0)) }
    };
    let config = SamplerConfig::new(WIDTH)
        .with_eos_token_ids([EOS])
        .with_degenerate_tokens(DegenerateTokens::new([STUCK])?);
    Ok(Scenario {
        config,
        requests: cases.iter().map(|case| (case.params.clone(), case.prompt.clone())).collect(),
        steps: (0..=longest).step_by(accepted).map(step).collect(),
    })
}

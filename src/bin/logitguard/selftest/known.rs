//! Answers that follow from the definition of a step, so that they also catch a fault which
//! `reference` shares, such as a miscompiled generator.

use logitguard::{Dtype, Fault, LogprobsMode, SamplerConfig, SamplingParams, TokenId};

use super::rows::Matrix;
use super::scenario::{Inputs, Scenario};
use super::{Checked, Subject, same};

const WIDTH: usize = 4096;

/// The row is zero but for these entries.
type Entries = &'static [(usize, f32)];

pub fn answers(subject: &Subject) -> Checked {
    // Philox4x32-10's published answer for a zero key and counter begins 6627e8d5 e169c58d. So seed 0
    // draws at 0xe169.. / 2^64, or 0.88, of the total weight: among 0x1000 equal tokens, token 0xe16.
    let (drawn, greedy) = (SamplingParams::new().with_seed(0), SamplingParams::greedy().with_seed(0));
    let two: Entries = &[(7, 3.0), (9, 2.0)];
    let cases: [(&str, SamplingParams, Entries, Result<TokenId, Fault>); 13] = [
        ("a uniform draw", drawn.clone(), &[], Ok(0xe16)),
        ("top_k among ties", drawn.clone().with_top_k(256), &[], Ok(0xe1)),
        ("top_p among ties", drawn.clone().with_top_p(0.25), &[], Ok(0xe16 / 4)),
        ("min_p", drawn.clone().with_min_p(0.2), two, Ok(9)),
        ("temperature", drawn.with_top_k(2).with_temperature(0.25), two, Ok(7)),
        ("a greedy tie", greedy.clone(), &[(4095, 1.0), (70, 1.0)], Ok(70)),
        ("-0 equals +0", greedy.clone(), &[(0, -0.0)], Ok(0)),
        ("logit_bias", greedy.clone().with_logit_bias([(9, 1.5)]), two, Ok(9)),
        ("repetition_penalty", greedy.clone().with_repetition_penalty(2.0), two, Ok(9)),
        ("bad_words", greedy.clone().with_bad_words([[7]]), two, Ok(9)),
        ("NaN", greedy.clone(), &[(0, f32::NAN), (4095, f32::NAN)], Err(Fault::NanLogits { count: 2 })),
        ("+inf", greedy.clone(), &[(99, f32::INFINITY)], Err(Fault::InfLogits)),
        (
            "nothing left",
            greedy.with_allowed_token_ids([5]),
            &[(5, -f32::INFINITY)],
            Err(Fault::NoCandidates),
        ),
    ];
    let mut rows = vec![vec![0.0; WIDTH]; cases.len()];
    for (row, (_, _, entries, _)) in rows.iter_mut().zip(&cases) {
        entries.iter().for_each(|&(id, value)| row[id] = value);
    }
    let with_logprobs =
        |params: &SamplingParams| params.clone().with_logprobs(0).with_logprobs_mode(LogprobsMode::Processed);
    let scenario = Scenario {
        config: SamplerConfig::new(WIDTH),
        requests: cases.iter().map(|(_, params, ..)| (with_logprobs(params), vec![7])).collect(),
        steps: vec![Inputs::new(Matrix::new(&rows, Dtype::F32, 0))],
    };
    let outcomes = scenario.play_on(subject.backend, 1)?.outcomes.concat();
    same(cases.len(), outcomes.len(), || "the number of outcomes".into())?;
    for (outcome, (name, _, _, token)) in outcomes.iter().zip(&cases) {
        same(token.map(|token| vec![token]), outcome.tokens().map(<[_]>::to_vec), || name.to_string())?;
    }
    let uniform = outcomes[0].logprobs().first().map(|it| (it.logprob(), it.rank()));
    let expected = Some((-12.0 * std::f32::consts::LN_2, 0xe16 + 1));
    same(expected, uniform, || "the logprob and rank of a uniform draw".into())?;
    Ok(cases.len())
}

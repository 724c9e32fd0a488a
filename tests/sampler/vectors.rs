//! The recorded cases in `tests/data`, whose README gives their formats.

use logitguard::{
    DegenerateTokens, End, Logits, Outcome, RequestState, Result, Sampler, SamplerConfig, SamplingParams,
    Slot, Step, TokenId,
};
use serde_json::{Value, from_value};

use crate::common::{BACKENDS, ids, read_jsonl, real_row};
use crate::support::{Seen, invalid_field, list_kept, listing, one_hot, run, samplers};

fn count(value: &Value) -> Option<usize> {
    value.as_u64().map(|count| count as usize)
}

fn row(logits: &Value) -> Vec<f32> {
    let Some(values) = logits.as_array() else {
        assert_eq!(logits["file"], "logits.safetensors");
        return real_row(count(&logits["row"]).unwrap()).to_vec();
    };
    let number = |value: &Value| match value.as_str() {
        Some(name) => name.parse().unwrap(),
        None => value.as_f64().unwrap() as f32,
    };
    values.iter().map(number).collect()
}

fn sample(sampler: &mut Sampler, case: &Value, params: SamplingParams, row: &[f32]) -> Result<Outcome> {
    let state = RequestState::new(params, &ids(&case["prompt_token_ids"]));
    let slot = sampler.resume(&state.with_output(&ids(&case["output_token_ids"])))?;
    let ticket = sampler.submit(Logits::new(row, row.len())?, &[slot])?;
    Ok(sampler.wait(ticket)?.next().unwrap())
}

fn check_sampling(file: &str) {
    for case in read_jsonl(file) {
        let (row, expect) = (row(&case["logits"]), &case["expect"]);
        let params: SamplingParams = from_value(case["params"].clone()).unwrap();
        let vocab_size = count(&case["vocab_size"]).unwrap_or(row.len());
        let mut oracles = None;
        for &backend in BACKENDS.iter() {
            let name = format!("{} on {backend:?}", case["name"]);
            let mut sampler = Sampler::new(backend, listing(vocab_size)).unwrap();
            let outcome = sample(&mut sampler, &case, params.clone(), &row);
            if expect["error"] == "invalid_request" {
                assert!(case["params"].get(invalid_field(outcome)).is_some(), "{name}");
                continue;
            }
            let outcome = outcome.unwrap();
            if params.seed().is_some() {
                assert_eq!(oracles.get_or_insert(Seen::from(&outcome)), &Seen::from(&outcome), "{name}");
            }
            assert_eq!(outcome.tokens().err().map(|fault| fault.code()), expect["error"].as_str(), "{name}");
            assert_eq!(outcome.nan_count(), count(&expect["nan_count"]).unwrap_or(0), "{name}");
            let Ok(tokens) = outcome.tokens() else { continue };
            if let Some(token) = count(&expect["token"]) {
                assert_eq!(tokens, [token as TokenId], "{name}");
            }
            if let Some(choices) = expect.get("token_in") {
                assert!(ids(choices).contains(&tokens[0]), "{name}");
            }
            if let Some(expected) = expect.get("top_logprobs") {
                let expected: Vec<(TokenId, f64)> = from_value(expected.clone()).unwrap();
                let top = outcome.logprobs()[0].top();
                assert_eq!(top.len(), expected.len(), "{name}");
                for (&(id, logprob), (expected_id, exact)) in top.iter().zip(expected) {
                    assert_eq!(id, expected_id, "{name}");
                    assert!((f64::from(logprob) - exact).abs() <= 2e-5, "{name}: {logprob} for {exact}");
                }
            }
            if let Some(kept) = count(&expect["kept"]) {
                let all = sample(&mut sampler, &case, list_kept(params.clone(), vocab_size), &row).unwrap();
                assert_eq!((all.logprobs()[0].top().len(), all.tokens()), (kept, Ok(tokens)), "{name}");
            }
        }
    }
}

#[test]
fn real_rows_sample_as_recorded() {
    check_sampling("sampling.jsonl");
}

#[test]
fn filters_and_repeats_sample_as_recorded() {
    check_sampling("filters.jsonl");
}

#[test]
fn edge_cases_sample_as_recorded() {
    check_sampling("sampling-edges.jsonl");
}

const STOP_WIDTH: usize = 10;

fn check_stop_rules(feed: impl Fn(&mut Sampler, Slot, &[TokenId])) {
    for case in read_jsonl("stop-rules.jsonl") {
        let declared = DegenerateTokens::new(ids(&case["degenerate"]["token_ids"])).unwrap();
        let declared = declared.with_run_length(count(&case["degenerate"]["run_length"]).unwrap()).unwrap();
        let config = SamplerConfig::new(STOP_WIDTH)
            .with_eos_token_ids(ids(&case["eos_token_ids"]))
            .with_max_seq_len(count(&case["max_seq_len"]).unwrap())
            .with_degenerate_tokens(declared);
        let params = from_value(case["params"].clone()).unwrap();
        for mut sampler in samplers(config) {
            let mut slot = sampler.admit(&params, &ids(&case["prompt_token_ids"])).unwrap();
            for step in case["steps"].as_array().unwrap() {
                if step == "pause" {
                    let state = sampler.release(slot).unwrap();
                    slot = sampler.resume(&state).unwrap();
                } else {
                    feed(&mut sampler, slot, &ids(step));
                }
            }
            let state = sampler.release(slot).unwrap();
            let finish = state.end().map(|end| match end {
                End::Finish(finish) => finish.reason(),
                End::Fault(fault) => fault.code(),
            });
            let expected = (case["expect"]["finish"].as_str(), count(&case["expect"]["generated"]));
            assert_eq!((finish, Some(state.output().len())), expected, "{}", case["name"]);
        }
    }
}

#[test]
fn sampled_tokens_stop_as_recorded() {
    check_stop_rules(|sampler, slot, tokens| {
        let (slots, before) = (vec![slot; tokens.len()], sampler.state(slot).unwrap().output().len());
        let step = Step::new(&slots).with_drafts(&tokens[..tokens.len() - 1]);
        let outcome = run(sampler, &one_hot(tokens, STOP_WIDTH), step).remove(0);
        let state = sampler.state(slot).unwrap();
        assert_eq!((outcome.tokens_despite_fault(), outcome.end()), (&state.output()[before..], state.end()));
    });
}

#[test]
fn appended_tokens_stop_as_recorded() {
    check_stop_rules(|sampler, slot, tokens| _ = sampler.append(slot, tokens).unwrap());
}

//! Edits, raw rows and details in `replay` and `generate`, and the incidents that hold them.

use logitguard::{
    DegenerateTokens, Edit, FlightRecorder, Logits, Query, Sampler, SamplerConfig, SamplingParams,
};
use serde_json::{Value, json};

use crate::{data, jsonl, logitguard};

fn replay(cases: impl IntoIterator<Item = Value>, status: i32) -> Vec<Value> {
    logitguard(&["replay", "-"], jsonl(cases)).exited(status).lines()
}

#[test]
fn a_case_may_have_edits_a_raw_row_and_low_biases() {
    let case = |mut extra: Value| {
        (extra["logits"], extra["params"]["temperature"]) = (json!([1, 3, 2]), json!(0));
        extra
    };
    let lines = replay(
        [
            case(json!({})),
            case(json!({"edits": [[1, "-inf"], [0, 0.75], [0, 0.75]]})),
            case(json!({"params": {"logit_bias": {"1": "-inf", "2": -1e9}}})),
            case(json!({"raw_logits": [9, 0, 0], "params": {"logprobs": 1}})),
            case(json!({"raw_logits": ["nan", "nan", 0]})),
        ],
        1,
    );
    assert_eq!(Value::from_iter(lines.iter().map(|line| line["token"].clone())), json!([1, 0, 0, 1, null]));
    assert_eq!(lines[3]["top_logprobs"][0][0], 0);
    assert_eq!((&lines[4]["error"]["code"], &lines[4]["nan_count"]), (&json!("nan_logits"), &json!(2)));
}

#[test]
fn a_bad_edit_or_raw_row_refuses_only_its_own_case() {
    for (key, value) in [
        ("edits", json!([[2, 0]])),
        ("edits", json!([[0, "nan"]])),
        ("edits", json!([[0, "inf"]])),
        ("edits", json!([[0, 1e39]])),
        ("edits", json!([[0]])),
        ("raw_logits", json!([0])),
        ("raw_logits", json!([0, 0, 0])),
        ("raw_logits", json!([0, "x"])),
    ] {
        let lines = replay([json!({"logits": [0, 99], key: value}), json!({"logits": [0, 99]})], 1);
        assert!(lines[0]["error"]["message"].as_str().unwrap().contains(key), "{}", lines[0]);
        assert_eq!(lines[1]["token"], 1);
    }
}

#[test]
fn replay_and_generate_print_the_details_that_were_asked_for() {
    let params =
        json!({"top_k": 2, "return_entropy": true, "logprob_token_ids": [3, 0], "return_kept": true});
    let wide = json!({"logits": vec![0; 5000], "params": {"return_kept": true}});
    let lines =
        replay([json!({"logits": [0, 0, 0, 0], "params": params}), json!({"logits": [0]}), wide.clone()], 0);
    let ln_4 = 1.386_294_4;
    let details = ["entropy", "token_logprobs", "kept"].map(|key| lines[0][key].clone());
    assert_eq!(details, [json!(ln_4), json!([[3, -ln_4], [0, -ln_4]]), json!([0, 1])]);
    assert!(["entropy", "token_logprobs", "kept"].iter().all(|key| lines[1].get(key).is_none()));
    assert_eq!(lines[2]["kept"].as_array().unwrap().len(), 5000);
    let limited = logitguard(&["replay", "-", "--max-kept", "4999"], jsonl([wide])).exited(1).lines();
    assert_eq!(limited[0]["error"]["code"], "too_many_kept");

    let flags = "--top-k 2 --max-tokens 3 --ignore-eos --return-entropy --return-kept --logprob-token-ids 3,0 \
                 --logit-bias 5=-inf --input - --model";
    let model = data("tiny-models/llama3");
    let args = [&["generate"][..], &Vec::from_iter(flags.split_whitespace()), &[&model]].concat();
    let line = logitguard(&args, jsonl([json!({"prompt_token_ids": [3, 4]})])).exited(0).lines().remove(0);
    for at in 0..3 {
        assert!(
            line["entropy"][at].as_f64().unwrap() > 0.0 && line["token_logprobs"][at][1][0] == 0,
            "{line}"
        );
        assert!(line["kept"][at].as_array().unwrap().contains(&line["token_ids"][at]), "{line}");
    }
}

#[test]
fn an_incident_replays_with_whatever_its_step_gave_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut recorder = FlightRecorder::new(folder.path(), 1 << 20).unwrap();
    let guarded = DegenerateTokens::new([1]).unwrap().with_run_length(1).unwrap();
    let config = SamplerConfig::new(2).with_keep_faulted_rows(true).with_degenerate_tokens(guarded);
    let mut sampler = Sampler::cpu(config).unwrap();
    let (even, corrupt) = (Logits::new(&[0.0f32; 2], 2).unwrap(), Logits::new(&[0.0, f32::NAN], 2).unwrap());
    let is_sound = |params: &SamplingParams, redraws| {
        logitguard::sample(even, Query::new(params, &[], 0).with_redraws(redraws)).unwrap().tokens()
            == Ok(&[0])
    };
    // Only the redraw gives the guarded token.
    let mut seeds = (0..).map(|seed| SamplingParams::new().with_seed(seed));
    let params = seeds.find(|params| is_sound(params, 0) && !is_sound(params, 1)).unwrap();
    let banning = params.clone().with_logit_bias([(0, f32::NEG_INFINITY)]);
    let (query, bans) =
        (Query::new(&params, &[], 0), [0, 1].map(|token| Edit::new(0, token, f32::NEG_INFINITY)));
    for (row, query, version, code) in [
        (corrupt, query, 1, "nan_logits"),
        (corrupt, query.with_processed(even), 2, "nan_logits"),
        (even, query.with_edits(&bans), 2, "no_candidates"),
        (even, query.with_redraws(1), 2, "degenerate_run"),
        (even, Query::new(&banning, &[], 0), 2, "degenerate_run"),
    ] {
        let path = recorder.record(sampler.sample(row, query).unwrap().incident().unwrap()).unwrap();
        let case: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let line = logitguard(&["replay", path.to_str().unwrap()], "").exited(1).lines().remove(0);
        assert_eq!(
            (&case["case_version"], &line["error"]["code"]),
            (&json!(version), &json!(code)),
            "{case}"
        );
    }
}

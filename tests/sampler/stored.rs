//! Parameters and request state as they are written down. The files in `tests/data/stored` stand for
//! what users have kept: they must go on opening, so they are never written again.

use logitguard::{
    End, Fault, FilterName, Finish, LogprobsMode, LoopAction, NanPolicy, RepetitionDetection, RequestState,
    Sampler, SamplerConfig, SamplingParams, StopWord, ThinkingMarkers, ThinkingParams,
};
use serde_json::{Value, from_value, json, to_value};

use crate::common::data_path;
use crate::support::{generate, one_hot, run_one, samplers};

const WIDTH: usize = 40;

fn config() -> SamplerConfig {
    SamplerConfig::new(WIDTH).with_nan_policy(NanPolicy::Observe)
}

fn every_parameter() -> SamplingParams {
    SamplingParams::new()
        .with_temperature(1.7)
        .with_top_k(20)
        .with_top_p(0.95)
        .with_min_p(0.01)
        .with_seed(u64::MAX - 58)
        .with_repetition_penalty(1.3)
        .with_frequency_penalty(0.4)
        .with_presence_penalty(-0.2)
        .with_logit_bias([(3, 2.5), (30, -100.0)])
        .with_allowed_token_ids(1..36)
        .with_bad_words([vec![33], vec![32, 31]])
        .with_logprobs(2)
        .with_logprobs_mode(LogprobsMode::Processed)
        .with_max_tokens(300)
        .with_min_tokens(20)
        .with_ignore_eos(true)
        .with_stop_token_ids([34])
        .with_stop_words([StopWord::spanning([1, 2]), StopWord::generated_only([4, 5, 6])])
        .with_repetition_detection(RepetitionDetection::new(2..=5, 4))
}

/// The request in the stored files: it met two NaN, went on, and then drew its stop token.
fn stored_request() -> RequestState {
    let mut sampler = Sampler::cpu(config()).unwrap();
    let state = RequestState::new(every_parameter(), &[7, 8, 35]).with_child_index(3);
    let slot = sampler.resume(&state.with_output(&[32, 29])).unwrap();
    let mut row = one_hot(&[28], WIDTH);
    row[..2].fill(f32::NAN);
    assert_eq!(run_one(&mut sampler, slot, &row, None).tokens(), Ok(&[28][..]));
    sampler.append(slot, &[34]).unwrap().clone()
}

fn stored_json() -> Value {
    serde_json::from_slice(&std::fs::read(data_path("stored/request-v1.json")).unwrap()).unwrap()
}

fn stored_bytes() -> Vec<u8> {
    std::fs::read(data_path("stored/request-v1.postcard")).unwrap()
}

fn assert_whole_and_resumes(state: &RequestState) {
    assert_eq!(state, &stored_request());
    assert_eq!((state.nan_count(), state.end()), (2, Some(End::Finish(Finish::StopToken(34)))));
    let row: Vec<f32> = (0..WIDTH).map(|id| id as f32 / 8.0).collect();
    for mut sampler in samplers(config()) {
        let slot = sampler.resume(state).unwrap();
        sampler.truncate(slot, 3).unwrap();
        assert_eq!(generate(&mut sampler, slot, &row, 12), [16, 35, 18, 29, 15, 24, 29, 14, 31, 17, 28, 26]);
    }
}

#[test]
fn stored_json_opens_whole_and_resumes_to_its_pinned_tokens() {
    assert_whole_and_resumes(&from_value(stored_json()).unwrap());
}

#[test]
fn stored_bytes_open_whole_and_resume_to_their_pinned_tokens() {
    let bytes = stored_bytes();
    let (state, rest) = postcard::take_from_bytes(&bytes).unwrap();
    assert!(rest.is_empty());
    assert_whole_and_resumes(&state);
}

#[test]
fn what_holds_nothing_newer_is_written_as_the_first_release_wrote_it() {
    let text = |name| std::fs::read_to_string(data_path(name)).unwrap();
    assert_eq!(serde_json::to_string(&stored_request()).unwrap(), text("stored/request-v1.json").trim_end());
    assert_eq!(postcard::to_stdvec(&stored_request()).unwrap(), stored_bytes());
}

#[test]
fn bare_parameters_open_whole_and_are_written_the_same() {
    let both = (every_parameter(), SamplingParams::new());
    let text = std::fs::read_to_string(data_path("stored/params-v1.json")).unwrap();
    let bytes = std::fs::read(data_path("stored/params-v1.postcard")).unwrap();
    assert_eq!(both, serde_json::from_str(&text).unwrap());
    assert_eq!(both, postcard::from_bytes(&bytes).unwrap());
    assert_eq!(serde_json::to_string(&both).unwrap(), text.trim_end());
    assert_eq!(postcard::to_stdvec(&both).unwrap(), bytes);
}

/// Bare parameters of version 2: nine absent fields, the mark with the keys, and nine more.
fn version_2_bytes(keys: &str) -> Vec<u8> {
    [&[0; 9][..], &[1, 2], &postcard::to_stdvec(keys).unwrap(), &[0; 9]].concat()
}

#[test]
fn version_2_opens_in_both_encodings() {
    let mut stored = stored_json()["v1"].take();
    stored["params"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    assert_whole_and_resumes(&from_value(json!({"v2": stored})).unwrap());

    let params = version_2_bytes(&stored["params"].to_string());
    assert_eq!(postcard::from_bytes::<SamplingParams>(&params).unwrap(), every_parameter());
    let rest = &stored_bytes()[1 + postcard::to_stdvec(&every_parameter()).unwrap().len()..];
    assert_whole_and_resumes(&postcard::from_bytes(&[&[1], &params[..], rest].concat()).unwrap());
    // A key of a later release is refused, not dropped.
    assert!(postcard::from_bytes::<SamplingParams>(&version_2_bytes(r#"{"later": 1}"#)).is_err());
}

/// Fails when a parameter is added: store a request of version 2 that sets it, and look there too.
#[test]
fn the_stored_request_sets_every_parameter() {
    let (stored, defaults) = (stored_json(), to_value(SamplingParams::new()).unwrap());
    let newer = ["request", "filters", "gumbel"]
        .map(|name| serde_json::from_str::<Value>(&stored_version_2(name)).unwrap());
    for (key, _) in SamplingParams::keys() {
        let value =
            stored["v1"]["params"].get(key).or(newer.iter().find_map(|it| it["v2"]["params"].get(key)));
        assert!(value.is_some_and(|value| *value != defaults[key]), "{key}");
    }
}

fn stored_version_2(name: &str) -> String {
    std::fs::read_to_string(data_path(&format!("stored/{name}-v2.json"))).unwrap()
}

#[test]
fn a_stored_request_of_version_2_opens_whole_and_is_written_the_same() {
    let state: RequestState = serde_json::from_str(&stored_version_2("request")).unwrap();
    let params =
        SamplingParams::new().with_seed(7).with_logit_bias([(3, f32::NEG_INFINITY), (4, -1e9), (5, 0.5)]);
    let params = params.with_return_entropy(true).with_logprob_token_ids([9, 2]).with_return_kept(true);
    assert_eq!(
        (state.params(), state.end()),
        (&params, Some(End::Fault(Fault::TooManyKept { max_kept: 2 })))
    );
    assert_eq!(serde_json::to_string(&state).unwrap(), stored_version_2("request").trim_end());
    let bytes = postcard::to_stdvec(&state).unwrap();
    assert_eq!((bytes[0], &bytes[bytes.len() - 4..]), (1, &[1, 1, 7, 2][..]));
    assert_eq!(postcard::from_bytes::<RequestState>(&bytes).unwrap(), state);
}

#[test]
fn a_stored_draw_opens_whole_and_is_written_the_same() {
    let state: RequestState = serde_json::from_str(&stored_version_2("gumbel")).unwrap();
    assert_eq!(state.params(), &SamplingParams::new().with_seed(7).with_draw(logitguard::DrawMethod::Gumbel));
    assert_eq!(serde_json::to_string(&state).unwrap(), stored_version_2("gumbel").trim_end());
    assert_eq!(postcard::from_bytes::<RequestState>(&postcard::to_stdvec(&state).unwrap()).unwrap(), state);
}

#[test]
fn stored_filters_open_whole_are_written_the_same_and_resume_to_their_pinned_tokens() {
    let state: RequestState = serde_json::from_str(&stored_version_2("filters")).unwrap();
    let order = [FilterName::TopNSigma, FilterName::Temperature, FilterName::Xtc, FilterName::TypicalP];
    let params = SamplingParams::new()
        .with_seed(7)
        .with_presence_penalty(0.5)
        .with_repetition_detection(RepetitionDetection::new(1..=2, 4).with_action(LoopAction::EndThinking))
        .with_top_n_sigma(2.5)
        .with_typical_p(0.75)
        .with_xtc_probability(0.5)
        .with_xtc_threshold(0.0625)
        .with_samplers(order)
        .with_repeat_last_n(4)
        .with_no_repeat_ngram_size(3)
        .with_dry_multiplier(0.75)
        .with_dry_base(2.0)
        .with_dry_allowed_length(1)
        .with_dry_penalty_last_n(-1)
        .with_dry_sequence_breakers([vec![30], vec![31, 32]])
        .with_thinking_token_budget(5)
        .with_thinking_params(ThinkingParams::new().with_temperature(3.0));
    assert_eq!(state.params(), &params);
    assert_eq!(serde_json::to_string(&state).unwrap(), stored_version_2("filters").trim_end());
    assert_eq!(postcard::from_bytes::<RequestState>(&postcard::to_stdvec(&state).unwrap()).unwrap(), state);
    let row: Vec<f32> = (0..WIDTH).map(|id| id as f32 / 8.0).collect();
    for mut sampler in samplers(config().with_thinking_markers(ThinkingMarkers::new([1], [2]))) {
        let slot = sampler.resume(&state).unwrap();
        assert_eq!(generate(&mut sampler, slot, &row, 12), [35, 17, 25, 38, 2, 35, 31, 39, 25, 38, 38, 35]);
    }
}

#[test]
fn each_value_that_the_first_release_cannot_read_makes_version_2() {
    let is_newer = |params| to_value(RequestState::new(params, &[])).unwrap().get("v2").is_some();
    let plain = SamplingParams::new;
    assert!(!is_newer(plain().with_logit_bias([(0, -100.0)])));
    assert!(is_newer(plain().with_logit_bias([(0, -100.5)])));
    assert!(is_newer(plain().with_return_entropy(true)) && is_newer(plain().with_return_kept(true)));
    assert!(is_newer(plain().with_logprob_token_ids([0])));
    let filters: Value = serde_json::from_str(&stored_version_2("filters")).unwrap();
    for (key, value) in filters["v2"]["params"].as_object().unwrap() {
        let is_old = ["seed", "presence_penalty"].contains(&key.as_str());
        assert_eq!(is_newer(from_value(json!({key: value})).unwrap()), !is_old, "{key}");
    }
}

#[test]
fn every_end_keeps_its_stored_name_and_number() {
    let run = Fault::DegenerateRun { token_id: 7, run_length: 20 };
    let ends: [(End, Value, &[u8]); 11] = [
        (End::Finish(Finish::Eos), json!({"finish": "eos"}), &[0, 0]),
        (End::Finish(Finish::StopToken(9)), json!({"finish": {"stop_token": 9}}), &[0, 1, 9]),
        (End::Finish(Finish::StopWord(9)), json!({"finish": {"stop_word": 9}}), &[0, 2, 9]),
        (End::Finish(Finish::StopString(9)), json!({"finish": {"stop_string": 9}}), &[0, 3, 9]),
        (End::Finish(Finish::Repetition), json!({"finish": "repetition"}), &[0, 4]),
        (End::Finish(Finish::Length), json!({"finish": "length"}), &[0, 5]),
        (
            End::Fault(Fault::NanLogits { count: 9 }),
            json!({"fault": {"nan_logits": {"count": 9}}}),
            &[1, 0, 9],
        ),
        (End::Fault(Fault::InfLogits), json!({"fault": "inf_logits"}), &[1, 1]),
        (End::Fault(Fault::NoCandidates), json!({"fault": "no_candidates"}), &[1, 2]),
        (
            End::Fault(run),
            json!({"fault": {"degenerate_run": {"token_id": 7, "run_length": 20}}}),
            &[1, 3, 7, 20],
        ),
        (End::Fault(Fault::Device), json!({"fault": "device"}), &[1, 4]),
    ];
    for (end, text, bytes) in ends {
        assert_eq!((from_value(text.clone()).unwrap(), postcard::from_bytes(bytes).unwrap()), (end, end));
        assert_eq!((to_value(end).unwrap(), &postcard::to_stdvec(&end).unwrap()[..]), (text.clone(), bytes));

        // The same inside a request, whose end comes last and takes three bytes in the stored file.
        let (mut json, mut binary) = (stored_json(), stored_bytes());
        json["v1"]["end"] = text;
        binary.splice(binary.len() - 3.., bytes.iter().copied());
        let state: RequestState = from_value(json.clone()).unwrap();
        assert_eq!((state.end(), &postcard::from_bytes(&binary).unwrap()), (Some(end), &state));
        assert_eq!(serde_json::to_string(&state).unwrap(), json.to_string());
        assert_eq!(postcard::to_stdvec(&state).unwrap(), binary);
    }
}

#[test]
fn an_end_that_version_1_lacks_is_written_as_version_2() {
    let mut stored = stored_json()["v1"].take();
    stored["end"] = json!({"fault": "internal"});
    assert!(from_value::<RequestState>(json!({"v1": stored})).is_err());
    let state: RequestState = from_value(json!({"v2": stored})).unwrap();
    assert_eq!(state.end(), Some(End::Fault(Fault::Internal)));
    assert_eq!(serde_json::to_string(&state).unwrap(), json!({"v2": stored}).to_string());
    let (bytes, old) = (postcard::to_stdvec(&state).unwrap(), stored_bytes());
    assert_eq!(bytes, [&[1], &old[1..old.len() - 3], &[1, 5]].concat());
    assert_eq!(postcard::from_bytes::<RequestState>(&bytes).unwrap(), state);
}

#[test]
fn the_faults_of_row_checks_and_audits_keep_their_stored_forms() {
    for (fault, text, bytes) in [
        (Fault::FlatLogits, json!("flat_logits"), &[8][..]),
        (Fault::DeadLogits, json!("dead_logits"), &[9]),
        (Fault::StaleLogits, json!("stale_logits"), &[10]),
        (Fault::AuditMismatch { position: 7 }, json!({"audit_mismatch": {"position": 7}}), &[11, 7]),
    ] {
        let mut stored = stored_json()["v1"].take();
        stored["end"] = json!({"fault": text});
        let state: RequestState = from_value(json!({"v2": stored})).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), json!({"v2": stored}).to_string());
        assert_eq!((state.end(), postcard::from_bytes(bytes).unwrap()), (Some(End::Fault(fault)), fault));
    }
}

/// As serde reads them inside a tagged enum, from a format that writes a struct as a list.
#[test]
fn bare_parameters_open_from_a_list_in_their_stored_order() {
    let list = Value::from_iter(stored_json()["v1"]["params"].as_object().unwrap().values().cloned());
    assert_eq!(from_value::<SamplingParams>(list).unwrap(), every_parameter());
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    let error = from_value::<RequestState>(json!({"v3": stored_json()["v1"]})).unwrap_err().to_string();
    assert!(error.contains("v3") && error.contains("v1"), "{error}");
    let mut bytes = stored_bytes();
    bytes[0] = 2;
    assert!(postcard::from_bytes::<RequestState>(&bytes).is_err());
}

#[test]
fn a_stored_request_without_its_seed_is_refused() {
    let mut stored = stored_json();
    stored["v1"]["params"]["seed"] = Value::Null;
    assert!(from_value::<RequestState>(stored).unwrap_err().to_string().contains("no seed"));
}

#[test]
fn damaged_bytes_are_refused_or_give_a_request_that_runs() {
    let bytes = stored_bytes();
    assert!((0..bytes.len()).all(|len| postcard::from_bytes::<RequestState>(&bytes[..len]).is_err()));
    for mut sampler in samplers(config()) {
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let Ok(state) = postcard::from_bytes(&damaged) else { continue };
            let Ok(slot) = sampler.resume(&state) else { continue };
            sampler.truncate(slot, 0).unwrap();
            let outcome = run_one(&mut sampler, slot, &[1.0; WIDTH], None);
            assert!(outcome.end().is_some() || outcome.tokens().unwrap()[0] < WIDTH as u32);
            sampler.release(slot).unwrap();
        }
    }
}

#[test]
fn a_missing_or_null_parameter_takes_its_default() {
    let mut nulls = to_value(every_parameter()).unwrap();
    nulls.as_object_mut().unwrap().values_mut().for_each(|value| *value = Value::Null);
    for text in [json!({}), nulls] {
        assert_eq!(from_value::<SamplingParams>(text).unwrap(), SamplingParams::new());
    }
}

#[test]
fn an_unknown_key_is_named_at_any_depth() {
    for text in [
        json!({"typo": 1}),
        json!({"repetition_detection": {"typo": 1}}),
        json!({"stop_words": [{"token_ids": [1], "typo": 1}]}),
        json!({"logprobs_mode": "typo"}),
        json!({"samplers": ["top_k", "typo"]}),
        json!({"thinking_params": {"typo": 1}}),
        json!({"repetition_detection": {"action": "typo"}}),
    ] {
        let error = from_value::<SamplingParams>(text).unwrap_err().to_string();
        assert!(error.contains("`typo`"), "{error}");
    }
}

#[test]
fn a_stop_word_spans_unless_it_says_otherwise() {
    let words = json!([[1, 2], {"token_ids": [3]}, {"token_ids": [4], "scope": "generated_only"}]);
    let params: SamplingParams = from_value(json!({"stop_words": words})).unwrap();
    let expected = [StopWord::spanning([1, 2]), StopWord::spanning([3]), StopWord::generated_only([4])];
    assert_eq!(params.stop_words(), expected);
}

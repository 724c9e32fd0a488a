use logitguard::half::{bf16, f16};
use logitguard::limits::MAX_VOCAB_SIZE;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::common::read_jsonl;
use crate::{data, jsonl, logitguard};

#[test]
fn the_vectors_replay_alike_on_both_backends() {
    for (file, status) in [("sampling.jsonl", 0), ("sampling-edges.jsonl", 1)] {
        let run = logitguard(&["replay", &data(file)], "").exited(status);
        let naive = logitguard(&["replay", &data(file), "--backend", "reference", "--max-batch", "1"], "");
        assert_eq!(run.stdout, naive.stdout);
        let (lines, cases) = (run.lines(), read_jsonl(file));
        assert_eq!(lines.len(), cases.len());
        for (line, case) in lines.iter().zip(&cases) {
            let expect = &case["expect"];
            assert_eq!((&line["name"], &line["error"]["code"]), (&case["name"], &expect["error"]));
            assert_eq!(line["token"].is_null(), !expect["error"].is_null(), "{line}");
            for key in ["token", "nan_count"].into_iter().filter(|&key| !expect[key].is_null()) {
                assert_eq!(line[key], expect[key], "{line}");
            }
            let ids = |pairs: &Value| {
                pairs.as_array().map(|pairs| pairs.iter().map(|pair| pair[0].clone()).collect())
            };
            assert_eq!(ids(&line["top_logprobs"]), ids(&expect["top_logprobs"]).or(Some(Vec::new())));
        }
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let plain =
        jsonl([[1, 2], [2, 1]].map(|row| json!({"name": "é", "logits": row, "params": {"temperature": 0}})));
    let expected = logitguard(&["replay", "-"], &plain).exited(0);
    assert_eq!(expected.lines().iter().map(|line| &line["token"]).collect::<Vec<_>>(), [1, 0]);
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\n \n\n"),
        plain.replace('\n', "\r"),
    ];
    for variant in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(logitguard(&["replay", "-"], variant).exited(0).stdout, expected.stdout);
    }
}

#[test]
fn whole_numbers_may_have_a_point_but_an_empty_file_or_a_bare_nan_is_bad_input() {
    let case = |seed| format!(r#"{{"logits": [0, 0, 0, 0], "params": {{"seed": {seed}, "top_k": -1.0}}}}"#);
    assert_eq!(
        logitguard(&["replay", "-"], case("7.0")).exited(0).stdout,
        logitguard(&["replay", "-"], case("7")).stdout
    );
    for inexact in ["7.5", "1e17"] {
        assert!(logitguard(&["replay", "-"], case(inexact)).exited(1).stderr.contains("params.seed"));
    }
    assert!(logitguard(&["replay", "-"], " \n").exited(2).stderr.contains("is empty"));
    assert!(logitguard(&["replay", "-"], r#"{"logits": [NaN]}"#).exited(2).stderr.contains(r#""nan""#));
}

#[test]
fn a_broken_line_is_named_by_number_and_the_rest_still_run() {
    let run =
        logitguard(&["replay", "-"], "{\"logits\": [1]}\n\n{\"logits\": [1\n{\"logits\": [1]}\n").exited(2);
    assert!(run.stderr.contains("line 3:"), "{}", run.stderr);
    assert_eq!(
        run.lines().iter().map(|line| line["token"].as_u64()).collect::<Vec<_>>(),
        [Some(0), None, Some(0)]
    );
}

#[test]
fn damaged_text_is_refused_and_never_read_with_a_replacement_character() {
    let latin1 = b"{\"name\": \"caf\xe9\", \"logits\": [1]}\n{\"logits\": [1]}\n";
    let run = logitguard(&["replay", "-"], latin1).exited(2);
    assert!(run.stderr.contains("line 1: not UTF-8"), "{}", run.stderr);
    assert_eq!(run.lines().iter().map(|line| line["token"].as_u64()).collect::<Vec<_>>(), [None, Some(0)]);
    assert!(logitguard(&["replay", "-"], b"\xff\xfe{\0}").exited(2).stderr.contains("UTF-16"));
    logitguard(&["replay", "-"], "{\"name\": \"\u{fffd}\", \"logits\": [1]}").exited(0);
}

#[test]
fn a_real_replacement_character_is_read_beside_a_damaged_line() {
    let good = "{\"name\": \"\u{fffd}\", \"logits\": [1]}\n".as_bytes();
    let run = logitguard(&["replay", "-"], [good, b"{\"name\": \"\xe9\"}\n", good].concat()).exited(2);
    assert!(run.stderr.contains("line 2: not UTF-8") && run.stderr.lines().count() == 1, "{}", run.stderr);
    for line in run.lines().iter().step_by(2) {
        assert_eq!((&line["name"], &line["token"]), (&json!("\u{fffd}"), &json!(0)));
    }
}

#[test]
fn a_parameter_outside_params_gets_a_warning() {
    let run = logitguard(&["replay", "-"], r#"{"logits": [1], "temperature": 0, "note": 1}"#).exited(0);
    assert!(run.stderr.starts_with("warning: line 1: temperature"), "{}", run.stderr);
    assert!(run.stderr.contains("\"params\"") && run.stderr.lines().count() == 1, "{}", run.stderr);
    assert_eq!(logitguard(&["replay", &data("sampling.jsonl")], "").exited(0).stderr, "");
}

#[test]
fn a_refused_case_names_its_cause() {
    let stored =
        |tensor: &str, row: usize| json!({"file": data("logits.safetensors"), "tensor": tensor, "row": row});
    let cases = [
        (json!({"logits": [1], "params": {"temprature": 1}}), "temprature"),
        (json!({"logits": [1], "params": {"top_k": "five"}}), "params.top_k"),
        (json!({"logits": [1, "x"]}), "logits[1]"),
        (json!({"logits": [1e39]}), "logits[0]"),
        (json!({"logits": []}), "vocab_size"),
        (json!({"logits": [1], "vocab_size": 2}), "vocab_size"),
        (json!({"logits": [1], "output_token_ids": [1]}), "token id 1"),
        (json!({"logits": stored("logits", 16)}), "row 16"),
        (json!({"logits": stored("other", 0)}), "other"),
        (json!({"logits": {"file": data("greedy.jsonl"), "tensor": "t", "row": 0}}), "safetensors"),
        (json!({"name": "empty"}), "logits"),
    ];
    let lines =
        logitguard(&["replay", "-"], jsonl(cases.iter().map(|(case, _)| case.clone()))).exited(1).lines();
    assert_eq!(lines.len(), cases.len());
    for (line, (_, cause)) in lines.iter().zip(cases) {
        assert_eq!(line["error"]["code"], "invalid_request");
        assert!(line["error"]["message"].as_str().unwrap().contains(cause), "{line}");
    }
}

#[test]
fn rows_of_each_dtype_are_read_beside_the_case_file_and_a_cut_file_is_refused() {
    let values = [9.0, 0.0, 0.0, 0.0, 1.0, f32::NAN];
    let (halves, brains) = (values.map(f16::from_f32), values.map(bf16::from_f32));
    let view = |dtype, bytes| TensorView::new(dtype, vec![2, 3], bytes).unwrap();
    let tensors = [
        ("f16", view(safetensors::Dtype::F16, bytemuck::cast_slice(&halves))),
        ("bf16", view(safetensors::Dtype::BF16, bytemuck::cast_slice(&brains))),
    ];
    let bytes = safetensors::serialize(tensors, None).unwrap();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("whole"), &bytes).unwrap();
    std::fs::write(folder.path().join("cut"), &bytes[..bytes.len() - 1]).unwrap();
    let case = |file, tensor| json!({"logits": {"file": file, "tensor": tensor, "row": 1}, "params": {"temperature": 0}});
    let path = folder.path().join("cases.jsonl");
    std::fs::write(&path, jsonl([case("whole", "f16"), case("cut", "f16"), case("whole", "bf16")])).unwrap();

    let lines = logitguard(&["replay", path.to_str().unwrap(), "--on-nan", "observe"], "").exited(1).lines();
    for line in [&lines[0], &lines[2]] {
        assert_eq!((&line["token"], &line["nan_count"]), (&json!(1), &json!(1)));
    }
    assert!(lines[1]["error"]["message"].as_str().unwrap().contains("not a whole safetensors file"));
}

#[test]
fn a_stored_row_wider_than_any_vocabulary_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [0, 1].map(|extra| {
        let (file, width) = (folder.path().join(extra.to_string()), MAX_VOCAB_SIZE + extra);
        let zeros = vec![0; 2 * width];
        let tensor = TensorView::new(safetensors::Dtype::F16, vec![1, width], &zeros).unwrap();
        std::fs::write(&file, safetensors::serialize([("t", tensor)], None).unwrap()).unwrap();
        json!({"logits": {"file": file, "tensor": "t", "row": 0}, "vocab_size": 1})
    });
    let lines = logitguard(&["replay", "-"], jsonl(cases)).exited(1).lines();
    assert_eq!(lines[0]["token"], 0);
    assert!(lines[1]["error"]["message"].as_str().unwrap().contains("1048577 logits"), "{}", lines[1]);
}

/// Replays every file of vectors whole, and then in each number of `shards`.
pub fn replay_in_shards(backend: &str, shards: &[&str]) {
    for name in ["sampling", "sampling-edges", "filters", "stored/incident-v2-stale"] {
        let file = data(&format!("{name}.jsonl"));
        let expected = logitguard(&["replay", &file], "");
        for shards in shards {
            let run = logitguard(&["replay", &file, "--backend", backend, "--shards", shards], "")
                .exited(expected.status);
            let mut lines = run.lines();
            for line in &mut lines {
                let is_corrupt = line["error"]["code"].as_str().is_some_and(|code| code.ends_with("_logits"));
                assert!(
                    line.as_object_mut().unwrap().shift_remove("corrupt_ranks").is_some() || !is_corrupt,
                    "{line}"
                );
            }
            assert!(lines == expected.lines(), "{name} in {shards} shards");
        }
    }
}

#[test]
fn every_vector_gives_the_same_line_in_any_number_of_shards() {
    replay_in_shards("cpu", &["1", "2", "3", "8", "16"]);
    logitguard(&["replay", "-", "--shards", "0"], "{}").exited(2);
}

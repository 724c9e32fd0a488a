//! What `generate` makes of its prompts, lines and folders.

use serde_json::{Value, json};

use crate::{Run, jsonl, logitguard, tiny_chat_model};

fn generate(flags: &[&str], stdin: impl AsRef<[u8]>) -> Run {
    let model = tiny_chat_model();
    let fixed = ["generate", "--json", "--max-tokens", "2", "--model", model.path().to_str().unwrap()];
    logitguard(&[&fixed, flags].concat(), stdin)
}

fn prompt(flags: &[&str], stdin: impl AsRef<[u8]>) -> Value {
    generate(flags, stdin).exited(0).lines()[0]["prompt_token_ids"].clone()
}

#[test]
fn the_name_of_a_special_token_is_text_unless_it_is_trusted() {
    let as_text = json!([b"a<|end|>", &[200][..]].concat());
    let line = jsonl([json!({"prompt": "a<|end|>"})]);
    for (flags, stdin) in [(&["a<|end|>"][..], ""), (&[], "a<|end|>"), (&["--input", "-"], &line)] {
        assert_eq!(prompt(flags, stdin), as_text);
        assert_eq!(prompt(&[flags, &["--trust-special-tokens"]].concat(), stdin), json!([97, 200, 200]));
    }
}

#[test]
fn a_byte_order_mark_is_no_part_of_a_piped_prompt() {
    let marked = "\u{feff}hi\r\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for stdin in [marked.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(prompt(&[], stdin), json!([104, 105, 200]));
    }
    assert!(generate(&[], "\u{feff}\n").exited(2).stderr.contains("give a prompt"));
    assert!(generate(&[], b"caf\xe9").exited(2).stderr.contains("not valid UTF-8"));
}

#[test]
fn any_line_ending_in_a_piped_prompt_is_a_line_feed() {
    for stdin in ["a\nb\n", "a\r\nb\r\n", "a\rb\r"] {
        assert_eq!(prompt(&[], stdin), json!([97, 10, 98, 200]));
    }
}

#[test]
fn a_file_that_is_not_one_object_to_a_line_is_told_so() {
    let line = json!({"prompt": "hi"});
    let list = json!([line]);
    for stdin in [format!("{list}"), format!("{list:#}"), format!("{line:#}"), format!("# note\n{line}")] {
        let run = generate(&["--input", "-"], stdin).exited(2);
        let first = run.stderr.lines().next().unwrap();
        assert!(first.contains("line 1:") && first.contains("one whole object"), "{first}");
    }
}

#[test]
fn a_parameter_outside_params_gets_one_warning_and_has_no_effect() {
    let options =
        ["stop", "n", "prompt_logprobs", "echo", "include_stop_str_in_output", "skip_special_tokens"];
    let keys: Vec<_> = logitguard::SamplingParams::keys().map(|(key, _)| key).chain(options).collect();
    let mut misplaced: Value = keys.iter().map(|&key| (key, 1)).collect();
    misplaced["prompt"] = "hi".into();
    let harmless = json!({"prompt": "hi", "id": 7, "seed": null, "params": {"temperature": 1}});
    let run =
        generate(&["--input", "-", "--seed", "5"], jsonl([harmless, misplaced.clone(), misplaced])).exited(0);
    assert!(run.lines().iter().all(|line| *line == run.lines()[0]));
    let warnings: Vec<_> = run.stderr.lines().filter(|line| line.starts_with("warning")).collect();
    assert_eq!(warnings.len(), keys.len(), "{}", run.stderr);
    for (warning, key) in warnings.iter().zip(keys) {
        assert!(warning.contains(&format!("line 2: {key} ")) && warning.contains("\"params\""), "{warning}");
    }
}

// Permission bits do not stop root, but nobody can make a file in /proc.
#[cfg(target_os = "linux")]
#[test]
fn a_folder_that_cannot_take_incidents_is_refused_before_the_model_loads() {
    for command in [&["generate", "hi"][..], &["serve", "--port", "0"]] {
        let args = [command, &["--record-faults", "/proc", "--model", "./no/such/model"]].concat();
        let run = logitguard(&args, "").exited(2);
        assert!(run.stderr.contains("cannot record faults in /proc"), "{}", run.stderr);
    }
}

#[test]
fn the_trial_of_that_folder_leaves_nothing_in_it() {
    let folder = tempfile::tempdir().unwrap();
    generate(&["hi", "--record-faults", folder.path().to_str().unwrap()], "").exited(0);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

//! `baseline record` and `check`: once on the real model, and otherwise on a tiny one.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{Run, common, logitguard};

/// A folder with a tiny model, an ASCII tokenizer for it, and its baseline.
struct Recorded {
    dir: TempDir,
    model: String,
    file: String,
}

impl Recorded {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        for name in ["config.json", "model.safetensors"] {
            fs::copy(common::data_path("tiny-models/qwen2").join(name), dir.path().join(name)).unwrap();
        }
        let vocab: Map<_, _> = (0..128).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
        let tokenizer = json!({
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ]},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
        });
        fs::write(dir.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        let model = dir.path().to_str().unwrap().to_owned();
        let recorded = Self { dir, file: format!("{model}/baseline.yaml"), model };
        recorded.record(&[]).exited(0);
        recorded
    }

    fn record(&self, flags: &[&str]) -> Run {
        logitguard(
            &[&["baseline", "record", &self.file, "--model", &self.model, "--threads", "1"], flags].concat(),
            "",
        )
    }

    fn check(&self, flags: &[&str]) -> Run {
        logitguard(&[&["baseline", "check", &self.file], flags].concat(), "")
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.file).unwrap()
    }

    fn edit(self, edit: impl FnOnce(&mut Value)) -> Self {
        let mut file = serde_json::from_str(&self.text()).unwrap();
        edit(&mut file);
        fs::write(&self.file, file.to_string()).unwrap();
        self
    }
}

#[test]
fn the_real_model_checks_clean_and_drift_exits_1() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("baseline.json");
    let file = path.to_str().unwrap();
    logitguard(&["baseline", "record", file], "").exited(0);
    let stored: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    assert_eq!(stored["model"], "HuggingFaceTB/SmolLM2-135M-Instruct");
    let (plain, overlapped) = stored["results"].as_array().unwrap().split_at(3);
    for key in ["prompt_id", "text_sha", "sampled_text_sha", "logprobs_sha"] {
        assert!(plain.iter().zip(overlapped).all(|(a, b)| a[key].is_string() && a[key] == b[key]), "{key}");
    }
    assert_eq!(logitguard(&["baseline", "check", file], "").exited(0).stdout, "all 6 entries match\n");
    logitguard(&["baseline", "check", file, "--inject", "drift@1+"], "").exited(1);
}

#[test]
fn threads_drafts_the_commit_and_the_spelling_of_a_folder_change_nothing() {
    let recorded = Recorded::new().edit(|file| file["commit"] = "another".into());
    let model = format!("{}/.", recorded.model);
    recorded.check(&["--threads", "2", "--draft-tokens", "2", "--model", &model]).exited(0);
}

#[test]
fn an_edited_hash_exits_1_and_is_named() {
    let recorded = Recorded::new().edit(|file| file["results"][4]["text_sha"] = "0".repeat(64).into());
    let stdout = recorded.check(&[]).exited(1).stdout;
    assert!(stdout.starts_with("mismatch: prompt_id=code async_mode=true: text_sha"), "{stdout}");
    assert!(stdout.ends_with("\n1 problem\n"), "{stdout}");
}

#[test]
fn a_duplicated_entry_exits_1() {
    let recorded = Recorded::new().edit(|file| {
        let results = file["results"].as_array_mut().unwrap();
        results.push(results[0].clone());
    });
    assert!(recorded.check(&[]).exited(1).stdout.starts_with("duplicate: prompt_id=prose async_mode=false"));
}

#[test]
fn another_environment_or_model_exits_2_unless_forced() {
    let other = Recorded::new();
    for (recorded, flags, key) in [
        (Recorded::new().edit(|file| file["env"]["driver"] = "1.0".into()), &[][..], "env.driver"),
        (Recorded::new(), &["--backend", "reference"], "env.backend"),
        (Recorded::new(), &["--model", &other.model], "model: recorded"),
    ] {
        let stderr = recorded.check(flags).exited(2).stderr;
        assert!(stderr.contains(key) && stderr.contains("--force-env"), "{stderr}");
        assert!(recorded.check(&[flags, &["--force-env"]].concat()).exited(0).stderr.contains(key));
    }
}

#[test]
fn a_truncated_or_empty_file_exits_2_and_says_so() {
    let recorded = Recorded::new();
    let text = recorded.text();
    for (len, expected) in [(text.len() / 2, "truncated"), (0, "empty")] {
        fs::write(&recorded.file, &text[..len]).unwrap();
        let stderr = recorded.check(&[]).exited(2).stderr;
        assert!(stderr.contains(expected) && stderr.contains(&recorded.file), "{stderr}");
    }
}

#[test]
fn a_failed_generation_is_listed_by_check() {
    let stdout = Recorded::new().check(&["--inject", "nan@5"]).exited(1).stdout;
    assert!(stdout.starts_with("failed: prompt_id=prose") && stdout.contains("nan_logits"), "{stdout}");
}

#[test]
fn a_refused_recording_leaves_the_old_file() {
    let recorded = Recorded::new().edit(|file| file["commit"] = "old".into());
    let before = recorded.text();
    for (flags, expected) in [
        (&["--inject", "nan@5"][..], "nan_logits"),
        (&["--inject", "inf@5", "--on-nan", "observe"], "corrupt logits"),
        (&["--inject", "drift@5"], "two runs differ"),
    ] {
        let stderr = recorded.record(flags).exited(1).stderr;
        assert!(stderr.contains(expected), "{stderr}");
        assert_eq!(recorded.text(), before);
    }
}

#[test]
fn a_model_that_cannot_run_is_bad_input_and_no_mismatch() {
    let recorded = Recorded::new();
    fs::remove_file(recorded.dir.path().join("tokenizer.json")).unwrap();
    let run = recorded.check(&[]).exited(2);
    assert!(run.stdout.is_empty() && run.stderr.contains("tokenizer.json"), "{}", run.stderr);
}

#[test]
fn a_revision_reaches_the_loader_from_the_flag_and_from_the_file() {
    let recorded = Recorded::new();
    let stderr = recorded.record(&["--revision", "v1"]).exited(2).stderr;
    assert!(stderr.contains("unsupported revision: got v1"), "{stderr}");
    // A malformed one, which is refused before any request.
    fs::write(&recorded.file, recorded.text().replace(&recorded.model, "o/tiny@../v2")).unwrap();
    let stderr = recorded.check(&[]).exited(2).stderr;
    assert!(stderr.contains("unsupported revision: got `../v2`"), "{stderr}");
}

//! Health and the flight recorder, through `generate` on a tiny model.

use std::path::Path;

use serde_json::json;

use crate::{Run, data, jsonl, logitguard};

fn generate(requests: usize, flags: &[&str]) -> Run {
    let lines = (0..requests).map(|seed| json!({"prompt_token_ids": [5, 6, 7], "params": {"seed": seed, "min_tokens": 30, "max_tokens": 30}}));
    let model = data("tiny-models/llama3");
    logitguard(&[&["generate", "--model", &model, "--input", "-"], flags].concat(), jsonl(lines))
}

fn codes(run: &Run) -> Vec<String> {
    run.lines().iter().map(|line| line["error"]["code"].as_str().unwrap_or("ok").to_owned()).collect()
}

fn cases(folder: &Path) -> Vec<String> {
    let paths =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path().to_str().unwrap().to_owned());
    paths.filter(|path| path.ends_with(".jsonl")).collect()
}

#[test]
fn a_flaky_fault_fails_one_request_and_health_returns() {
    let run = generate(3, &["--inject", "nan@5"]).exited(1);
    assert_eq!(codes(&run), ["nan_logits", "ok", "ok"]);
    assert!(run.stderr.contains("health: healthy"), "{}", run.stderr);
}

#[test]
fn lasting_faults_end_unhealthy_and_later_requests_are_refused() {
    for (fault, first) in [("nan@5+", "nan_logits"), ("stuck=9@5+", "unhealthy"), ("drift@5+", "unhealthy")] {
        let run = generate(5, &["--inject", fault, "--canary-period", "0", "--max-batch", "1"]).exited(1);
        // Under NaN the second request shares the step of the confirming canary, and meets a row of its own.
        assert_eq!(codes(&run), [first, first, "unhealthy", "unhealthy", "unhealthy"], "{fault}");
        assert!(run.stderr.contains("health: unhealthy"), "{}", run.stderr);
    }
}

#[test]
fn row_checks_are_on_in_generate_and_off_in_replay() {
    for (fault, code) in [("zero", "flat_logits"), ("hole", "dead_logits"), ("stale", "stale_logits")] {
        let flags = ["--inject", &format!("{fault}@5"), "--no-row-checks"];
        assert_eq!(codes(&generate(2, &flags[..2]).exited(1)), [code, "ok"]);
        generate(2, &flags).exited(0);
    }
    assert!(generate(1, &["--inject", "zero@0+"]).exited(1).stderr.contains("warm-up failed: flat_logits"));
    assert!(generate(1, &["--inject", "hole@0+"]).exited(1).stderr.contains("declare their ids"));
    generate(1, &["--inject", "zero@0+", "--no-row-checks"]).exited(0);
    generate(1, &["--inject", "hole@0+", "--zero-tokens", "101-126"]).exited(0);
    for flags in [["--zero-tokens", "9-3"], ["--zero-tokens", "203"], ["--verify-share", "1.5"]] {
        generate(1, &flags).exited(2);
    }

    let flat = jsonl([json!({"logits": vec![1.5; 64]})]);
    logitguard(&["replay", "-"], &flat).exited(0);
    assert_eq!(codes(&logitguard(&["replay", "-", "--row-checks"], &flat).exited(1)), ["flat_logits"]);
}

#[test]
fn verify_fails_what_no_row_shows_and_its_incident_runs_again_as_a_request() {
    let clean = generate(3, &[]).exited(0).lines();
    assert_eq!(generate(3, &["--verify"]).exited(0).lines(), clean);
    let folder = tempfile::tempdir().unwrap();
    let run =
        generate(3, &["--verify", "--inject", "kv@5", "--record-faults", folder.path().to_str().unwrap()]);
    assert_eq!(
        (codes(&run), &run.lines()[1..]),
        (["audit_mismatch", "ok", "ok"].map(String::from).to_vec(), &clean[1..])
    );

    let [case] = &cases(folder.path())[..] else { panic!("no single case") };
    assert!(logitguard(&["replay", case], "").exited(1).stderr.contains("generate --input"));
    let again = logitguard(&["generate", "--model", &data("tiny-models/llama3"), "--input", case], "");
    assert_eq!(again.exited(0).lines(), clean[..1]);

    let run = generate(3, &["--verify-share", "1", "--inject", "swap@5"]);
    assert!(codes(&run) == ["ok"; 3] && run.stderr.contains("audits failed: 2 of 3"), "{}", run.stderr);
}

#[test]
fn a_host_that_is_bad_from_the_start_takes_no_request() {
    let run = generate(1, &["--inject", "nan@0+"]).exited(1);
    assert!(run.stdout.is_empty() && run.stderr.contains("warm-up failed: nan_logits"), "{}", run.stderr);
}

#[test]
fn under_observe_the_count_is_what_was_injected() {
    let lines = generate(2, &["--inject", "nan@5", "--on-nan", "observe"]).exited(1).lines();
    assert_eq!((&lines[0]["nan_count"], &lines[0]["error"]["code"]), (&json!(203), &json!("no_candidates")));
    assert_eq!((&lines[1]["nan_count"], &lines[1]["corrupted"]), (&json!(0), &json!(false)));
    let lines = generate(1, &["--inject", "inf@5", "--on-nan", "observe"]).exited(0).lines();
    assert_eq!((&lines[0]["nan_count"], &lines[0]["corrupted"]), (&json!(0), &json!(true)));
}

#[test]
fn a_recorded_incident_replays_to_the_same_fault() {
    for flags in [
        &["--inject", "nan@5"][..],
        &["--inject", "inf@5"],
        &["--inject", "zero@5"],
        &["--inject", "hole@5", "--zero-tokens", "0-9,120"],
        &["--inject", "stale@5"],
        &["--inject", "nan@5", "--on-nan", "observe"],
        &["--logit-bias", "9=100", "--degenerate-token", "9"],
        &["--allowed-token-ids", "2"],
    ] {
        let folder = tempfile::tempdir().unwrap();
        let run =
            generate(1, &[flags, &["--record-faults", folder.path().to_str().unwrap()]].concat()).exited(1);
        let [case] = &cases(folder.path())[..] else { panic!("{flags:?} left no single case") };
        assert_eq!(codes(&logitguard(&["replay", case], "").exited(1)), codes(&run), "{flags:?}");
    }
}

#[test]
fn the_recorder_keeps_the_newest_incidents_within_its_limit_and_touches_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("incident-notes.txt"), "mine").unwrap();
    let flags = [
        "--allowed-token-ids",
        "2",
        "--record-faults",
        folder.path().to_str().unwrap(),
        "--record-max-bytes",
        "5000",
    ];
    generate(12, &flags).exited(1);
    let size: u64 =
        std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!((2500..=5004).contains(&size), "{size}");
    assert!(
        cases(folder.path())
            .iter()
            .any(|case| std::fs::read_to_string(case).unwrap().contains(r#""seed":11,"#))
    );
    assert!(folder.path().join("incident-notes.txt").exists());
}

#[test]
fn a_case_that_this_format_version_stored_still_replays() {
    let run = logitguard(&["replay", &data("stored/incident-v1.jsonl")], "").exited(1);
    assert_eq!(codes(&run), ["degenerate_run"]);
    let run = logitguard(&["replay", &data("stored/incident-v2-stale.jsonl")], "").exited(1);
    assert_eq!(codes(&run), ["stale_logits"]);
    let newer = logitguard(&["replay", "-"], r#"{"case_version": 3, "logits": [0]}"#).exited(1);
    assert!(newer.stderr.contains("case_version"), "{}", newer.stderr);
}

//! Recording, storing and checking baselines through the library.
#![cfg(feature = "baseline")]

mod common;

use std::sync::Arc;

use logitguard::baseline::{
    Baseline, BaselineError, Case, Environment, Origin, Outputs, Problem, Suite, generate_text,
};
use logitguard::engine::{Engine, EngineConfig};
use logitguard::model::{Batch, Model, ModelSpec};
use logitguard::text::Vocabulary;
use logitguard::{Backend, BoxError, Logits};
use serde_json::{Value, json};

type Ran = Result<(), BoxError>;

fn origin() -> Origin {
    Origin::new("toy", Environment::new().with("backend", "cpu").with("device", "cpu"))
}

fn suite() -> Suite {
    Suite::new(["text", "wav"]).unwrap()
}

fn steady(_: &Case, outputs: &mut Outputs) -> Ran {
    outputs.push_text("text", "abc");
    outputs.push_samples("wav", &[0.0, 0.5, -1.0]);
    Ok(())
}

fn recorded() -> Baseline {
    suite().record(&origin(), steady).unwrap()
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Baseline, BaselineError> {
    let mut file = serde_json::from_str(&recorded().to_json()).unwrap();
    edit(&mut file);
    Baseline::parse(file.to_string())
}

fn hash(push: impl Fn(&mut Outputs)) -> String {
    let baseline = Suite::new(["out"]).unwrap().record(&origin(), |_, outputs| {
        push(outputs);
        Ok(())
    });
    baseline.unwrap().entries()[0].hash("out").unwrap().to_owned()
}

#[test]
fn text_is_hashed_with_sha_256_and_unstripped() {
    let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(hash(|outputs| outputs.push_text("out", "abc")), abc);
    assert_ne!(hash(|outputs| outputs.push_text("out", "abc\n")), abc);
}

#[test]
fn audio_hashes_its_bits_in_order_however_it_is_chunked() {
    let chunked =
        |chunks: &[&[f32]]| hash(|outputs| chunks.iter().for_each(|it| outputs.push_samples("out", it)));
    let whole = chunked(&[&[0.0, 1.0]]);
    assert_eq!(whole, hash(|outputs| outputs.push_bytes("out", &[0, 0, 0, 0, 0, 0, 0x80, 0x3f])));
    assert_eq!(whole, chunked(&[&[0.0], &[], &[1.0]]));
    assert_ne!(whole, chunked(&[&[1.0, 0.0]]));
    assert_ne!(whole, chunked(&[&[-0.0, 1.0]]));
}

#[test]
fn a_failure_or_an_empty_missing_or_undeclared_output_fails_record_and_check() {
    type Fault = fn(&mut Outputs) -> Ran;
    let faults: [(&str, Fault); 5] = [
        ("\"wav\" is missing", |_| Ok(())),
        ("\"wav\" is empty", |outputs| {
            outputs.push_samples("wav", &[]);
            Ok(())
        }),
        ("\"wave\" is not declared", |outputs| {
            outputs.push_samples("wave", &[1.0]);
            Ok(())
        }),
        ("no vocoder", |_| Err("no vocoder".into())),
        ("panicked", |_| panic!("on purpose")),
    ];
    for (expected, fault) in faults {
        let error = suite().record(&origin(), |_, outputs| fault(outputs)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        let report = suite().check_forced(&recorded(), |_, outputs| fault(outputs));
        assert_eq!(report.to_string().matches(expected).count(), 6, "{report}");
    }
}

#[test]
fn record_refuses_runs_that_differ() {
    let mut runs = 0u8;
    let result = suite().record(&origin(), |case, outputs| {
        runs += 1;
        outputs.push_bytes("wav", &[runs]);
        steady(case, outputs)
    });
    assert!(matches!(result, Err(BaselineError::Unrepeatable { outputs, .. }) if outputs == ["wav"]));
}

#[test]
fn a_suite_needs_distinct_outputs_and_prompts() {
    for names in [&[][..], &[""], &["a", "a"]] {
        assert!(Suite::new(names.to_vec()).is_err());
        assert!(suite().with_prompts(names.iter().map(|&id| (id, "text"))).is_err());
    }
}

#[test]
fn check_lists_every_mismatch_and_every_duplicate_missing_or_extra_entry() {
    let baseline = edited(|file| {
        let results = file["results"].as_array_mut().unwrap();
        results.push(results[0].clone());
        results[0]["wav_sha"] = "0".repeat(64).into();
        results[1].as_object_mut().unwrap().remove("text_sha");
        results[2]["image_sha"] = "0".repeat(64).into();
        results[3]["prompt_id"] = "other".into();
    });
    let report = suite().check(&baseline.unwrap(), &origin(), steady).unwrap();
    use Problem::{Duplicate, Extra, Mismatch, Missing};
    assert!(
        matches!(
            report.problems(),
            [Duplicate(_), Mismatch { .. }, Mismatch { .. }, Mismatch { .. }, Missing(_), Extra(_)]
        ),
        "{report}"
    );
}

#[test]
fn a_file_without_results_does_not_pass() {
    let baseline = edited(|file| file["results"] = json!([])).unwrap();
    assert_eq!(suite().check_forced(&baseline, steady).problems().len(), 6);
}

#[test]
fn another_model_or_environment_stops_a_check_and_another_commit_does_not() {
    let env = origin().env().clone();
    for (key, current) in [
        ("model", Origin::new("other", env.clone())),
        ("env.device", Origin::new("toy", env.clone().with("device", "H100"))),
        ("env.cudnn", Origin::new("toy", env.with("cudnn", "9"))),
    ] {
        let result = suite().check(&recorded(), &current, steady);
        assert!(
            matches!(result, Err(BaselineError::Environment(found)) if found.len() == 1 && found[0].key == key)
        );
    }
    assert!(suite().check(&recorded(), &origin().with_commit("later"), steady).unwrap().is_clean());
}

#[test]
fn every_backend_detects_the_five_facts() {
    for &backend in common::BACKENDS.iter() {
        let env = Environment::detect(backend).unwrap();
        assert!(
            ["backend", "device", "driver", "cuda", "cpu_features"].iter().all(|key| env.get(key).is_some())
        );
        assert_eq!(env.get("cuda") != Some("none"), backend == Backend::Cuda);
    }
}

#[test]
fn files_open_as_editors_save_them() {
    let text = format!("\u{feff}{}", recorded().to_json().replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(Baseline::parse(bytes).unwrap(), recorded());
    }
    let annotated = edited(|file| {
        file["format_version"] = 1.0.into();
        file["note"] = json!({"by": [null, 1.5]});
        file["results"][0]["seconds"] = 3.into();
        file["results"][0]["wav_sha"] = file["results"][0]["wav_sha"].as_str().unwrap().to_uppercase().into();
    });
    assert_eq!(annotated.unwrap(), recorded());
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let text = recorded().to_json();
    for len in 0..text.trim_end().len() {
        let error = Baseline::parse(&text[..len]).unwrap_err().to_string();
        assert!(error.contains(if len == 0 { "empty" } else { "truncated" }), "{len}: {error}");
    }
}

#[test]
fn a_bad_value_is_refused_with_its_place() {
    for (pointer, value, expected) in [
        ("", json!([]), "the top level is a list"),
        ("/format_version", json!(0), "format_version is 0"),
        ("/env", json!(null), "env is null"),
        ("/results/1/async_mode", json!("no"), "results[1].async_mode is \"no\""),
        ("/results/2/wav_sha", json!("abc"), "results[2].wav_sha is \"abc\""),
        ("/results/2/wav_sha", json!("g".repeat(64)), "64 hexadecimal digits"),
        ("", json!({"format_version": 2}), "format version 2"),
    ] {
        let error = edited(|file| *file.pointer_mut(pointer).unwrap() = value).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_repeated_key_is_refused_at_every_depth() {
    for key in ["\"results\"", "\"device\"", "\"wav_sha\""] {
        let text = recorded().to_json().replacen(key, &format!("{key}: \"\", {key}"), 1);
        let error = Baseline::parse(text).unwrap_err();
        assert!(error.to_string().contains(&format!("duplicate key {key} at line")), "{error}");
    }
}

#[test]
#[cfg(unix)]
fn write_replaces_a_file_whole_through_a_link_and_leaves_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let (file, link) = (dir.path().join("base.yaml"), dir.path().join("link"));
    std::fs::write(&file, "old").unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    let reader = std::fs::File::open(&file).unwrap();
    recorded().write(&link).unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert_eq!(Baseline::read(&file).unwrap(), recorded());
    assert!(recorded().write(dir.path()).is_err());
    assert_eq!(dir.path().read_dir().unwrap().count(), 2);
}

#[test]
#[cfg(unix)]
fn write_gives_a_new_file_the_usual_permissions_and_keeps_those_of_an_old_one() {
    use std::os::unix::fs::PermissionsExt;

    let dir = tempfile::tempdir().unwrap();
    let (old, new) = (dir.path().join("old"), dir.path().join("new"));
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    std::fs::write(&old, "").unwrap();
    recorded().write(&new).unwrap();
    assert_eq!(mode(&new), mode(&old));
    std::fs::set_permissions(&old, PermissionsExt::from_mode(0o606)).unwrap();
    recorded().write(&old).unwrap();
    assert_eq!(mode(&old), 0o606);
}

/// Its logits are exact in f32, so they are the same on every machine.
struct Toy(Vec<f32>);

impl Model for Toy {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(128, 512).with_eos_token_ids([0])
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
        self.0.clear();
        for sequence in batch.sequences() {
            let inputs = sequence.token_ids().iter().zip(sequence.positions());
            for (token, position) in inputs.skip(sequence.token_ids().len() - sequence.logit_rows()) {
                let mut state = token << 12 | position as u32;
                self.0.extend((0..128).map(|_| {
                    state = state.wrapping_mul(747_796_405).wrapping_add(2_891_336_453);
                    (state >> 16) as f32 / 8192.0
                }));
            }
        }
        Ok(Logits::new(&self.0, 128)?)
    }
}

fn toy_text(case: &Case, outputs: &mut Outputs) -> Ran {
    let ascii = Arc::new(Vocabulary::new((0..128).map(|byte| [byte])));
    let config = EngineConfig::new().with_overlap(case.async_mode()).with_vocabulary(ascii);
    let prompt: Vec<_> = case.prompt().bytes().map(u32::from).collect();
    generate_text(&mut Engine::new(Toy(Vec::new()), config)?, &prompt, case, outputs)
}

/// This holds the prompts, the parameters and the hashed bytes still, as well as the JSON.
#[test]
fn a_stored_file_of_version_1_opens_whole_and_checks_clean() {
    let env = Environment::new()
        .with("backend", "cpu")
        .with("device", "cpu")
        .with("driver", "none")
        .with("cuda", "none")
        .with("cpu_features", "x86_64 sse4.2 avx avx2 fma f16c");
    let origin = Origin::new("toy", env).with_commit("0123456789abcdef0123456789abcdef01234567");
    let fresh = Suite::text().record(&origin, toy_text).unwrap();
    let stored = Baseline::read(common::data_path("stored/baseline-v1.json"));
    assert!(stored.as_ref().is_ok_and(|it| *it == fresh), "{stored:?} is not\n{}", fresh.to_json());
    assert_eq!(fresh.entries().len(), 6);
    assert!(Suite::text().check(&stored.unwrap(), &origin, toy_text).unwrap().is_clean());
}

//! Saves incidents to disk, as cases that `logitguard replay` reads.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use safetensors::SafeTensorError;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempPath;

use crate::backend::incident::Incident;
use crate::rules::config::NanPolicy;
use crate::rules::end::Fault;
use crate::rules::params::biases::Delta;

const PREFIX: &str = "incident-";
const CASE: &str = "jsonl";
const ROW: &str = "safetensors";

/// A folder of the latest incidents, within a size limit. Each is a one-line case file and a file
/// with its row. They hold users' prompts and outputs, so only their owner may read them.
///
/// ```
/// # use logitguard::{FlightRecorder, Logits, Sampler, SamplerConfig, SamplingParams};
/// # let folder = tempfile::tempdir()?;
/// let mut recorder = FlightRecorder::new(folder.path(), 64 << 20)?;
/// let mut sampler = Sampler::cpu(SamplerConfig::new(2).with_keep_faulted_rows(true))?;
/// let slot = sampler.admit(&SamplingParams::new(), &[0])?;
/// let ticket = sampler.submit(Logits::new(&[0.0, f32::NAN], 2)?, &[slot])?;
/// let outcome = sampler.wait(ticket)?.next().unwrap();
/// assert!(recorder.record(outcome.incident().unwrap())?.is_file());
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Debug)]
pub struct FlightRecorder {
    folder: PathBuf,
    max_bytes: u64,
}

impl FlightRecorder {
    /// Records into `folder`, which is created. Incidents that are already there count toward
    /// `max_bytes`; other files do not, and are never touched.
    ///
    /// # Errors
    /// If the folder cannot be created, listed or written to.
    pub fn new(folder: impl Into<PathBuf>, max_bytes: u64) -> io::Result<Self> {
        let folder = folder.into();
        fs::create_dir_all(&folder)?;
        // Only a trial tells: permission bits say nothing of a read-only mount.
        fs::read_dir(&folder)?;
        tempfile::tempfile_in(&folder)?;
        Ok(Self { folder, max_bytes })
    }

    /// Saves `incident`, after deleting as many of the oldest as it needs room for. Returns the path
    /// of its case file, which appears only when it is whole.
    ///
    /// # Errors
    /// If the incident alone exceeds the limit, or the files cannot be written.
    pub fn record(&mut self, incident: &Incident) -> io::Result<PathBuf> {
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let name = format!("{PREFIX}{micros:017}-{}-{}", std::process::id(), crate::base::unique());
        let (row, case) = (row_file(incident).map_err(io::Error::other)?, case_file(incident, &name));
        let size = (row.len() + case.len()) as u64;
        let room = self.max_bytes.checked_sub(size).ok_or_else(|| {
            io::Error::other(format!("an incident of {size} bytes exceeds the limit of {}", self.max_bytes))
        })?;
        self.shrink_to(room)?;
        let path = self.folder.join(&name).with_extension(CASE);
        let row = self.draft(&format!("{name}.{ROW}"), &row)?;
        self.draft(&format!("{name}.part"), case.as_bytes())?.persist(&path)?;
        row.keep()?;
        Ok(path)
    }

    /// Writes a file that only its owner may read, and that is deleted unless it is kept. Its name has no
    /// random part, so that `shrink_to` recognises one that a crash has left behind.
    fn draft(&self, name: &str, bytes: &[u8]) -> io::Result<TempPath> {
        let mut file = tempfile::Builder::new().prefix(name).rand_bytes(0).tempfile_in(&self.folder)?;
        file.write_all(bytes).map(|()| file.into_temp_path())
    }

    fn shrink_to(&self, room: u64) -> io::Result<()> {
        // By name, which is by age.
        let mut incidents: BTreeMap<String, Vec<(PathBuf, u64)>> = BTreeMap::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if let Some((name, CASE | ROW | "part")) = entry.file_name().to_string_lossy().split_once('.')
                && name.strip_prefix(PREFIX).is_some_and(is_stamp)
                && let Ok(metadata) = entry.metadata()
            {
                incidents.entry(name.to_owned()).or_default().push((entry.path(), metadata.len()));
            }
        }
        let mut used: u64 = incidents.values().flatten().map(|(_, size)| size).sum();
        while used > room
            && let Some((_, files)) = incidents.pop_first()
        {
            for (path, size) in files {
                // Another rank that shares the folder may have been first.
                fs::remove_file(path).or_else(|error| {
                    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
                })?;
                used -= size;
            }
        }
        Ok(())
    }
}

fn is_stamp(text: &str) -> bool {
    text.split('-').count() == 3 && text.split('-').all(|number| number.parse::<u64>().is_ok())
}

/// A safetensors file with a tensor of one row for the logits, and one for the raw logits if they are apart.
fn row_file(incident: &Incident) -> Result<Vec<u8>, SafeTensorError> {
    let bytes = |row: &[f32]| Vec::from_iter(row.iter().flat_map(|logit| logit.to_le_bytes()));
    let rows = [("logits", Some(bytes(incident.logits()))), ("raw_logits", incident.raw_logits().map(bytes))];
    let tensors = rows.iter().filter_map(|(name, row)| Some((*name, row.as_ref()?))).map(|(name, row)| {
        Ok((name, TensorView::new(safetensors::Dtype::F32, vec![1, row.len() / 4], row)?))
    });
    safetensors::serialize(tensors.collect::<Result<Vec<_>, SafeTensorError>>()?, None)
}

fn case_file(incident: &Incident, name: &str) -> String {
    let (state, config) = (incident.state(), incident.config());
    let declared = config.degenerate_tokens();
    let row = |tensor| json!({"file": format!("{name}.{ROW}"), "tensor": tensor, "row": 0});
    // A faulted row has no logprobs or details, and the reader's limits on them may be lower.
    let params = (state.params().clone().with_logprobs(None).with_logprob_token_ids([]))
        .with_return_entropy(false)
        .with_return_kept(false);
    let edits = Vec::from_iter(incident.edits().map(|edit| (edit.token(), Delta(edit.delta()))));
    let thinking = params.needs_markers().and(config.thinking_markers());
    let fault = incident.fault();
    let failed_check = matches!(fault, Fault::FlatLogits | Fault::DeadLogits | Fault::StaleLogits);
    let raw_row = || row(if incident.raw_logits().is_some() { "raw_logits" } else { "logits" });
    let newer_keys = [
        ("row_checks", failed_check.then(|| json!({"zero_token_ids": config.zero_token_ids()}))),
        ("previous_logits", (fault == Fault::StaleLogits).then(raw_row)),
        // It has no row, so the message is all that says where.
        ("audit", matches!(fault, Fault::AuditMismatch { .. }).then(|| json!(fault.to_string()))),
        (
            "thinking",
            thinking.map(|it| json!({"start": it.start(), "end": it.end(), "forced_end": it.forced_end()})),
        ),
        ("raw_logits", incident.raw_logits().map(|_| row("raw_logits"))),
        ("edits", (!edits.is_empty()).then(|| json!(edits))),
        ("redraws", (incident.redraws() > 0).then(|| json!(incident.redraws()))),
    ];
    let is_newer = !params.is_of_version_1() || newer_keys.iter().any(|(_, value)| value.is_some());
    let mut case = json!({
        "name": name,
        "case_version": if is_newer { 2 } else { 1 },
        "logits": row("logits"),
        "params": params,
        "prompt_token_ids": state.prompt(),
        "output_token_ids": state.output(),
        "child_index": state.child_index(),
        "grammar_mask": incident.grammar_mask(),
        "eos_token_ids": config.eos_token_ids(),
        "degenerate": {"token_ids": declared.token_ids(), "run_length": declared.run_length(), "pinned": config.degenerate_pinned()},
        "on_nan": if config.nan_policy() == NanPolicy::Observe { "observe" } else { "fail" },
        "expect": {"error": fault.code()},
    });
    for (key, value) in newer_keys {
        value.into_iter().for_each(|value| case[key] = value);
    }
    format!("{case}\n")
}

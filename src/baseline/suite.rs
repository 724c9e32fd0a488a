//! The cases of a baseline, and how they are recorded and checked.

use std::collections::BTreeSet;

use super::outputs::Hashes;
use super::report::differing;
use super::{Baseline, BaselineError, Entry, EntryId, Origin, Outputs, Report};
use crate::base::{BoxError, contained};

// Stored baselines hold hashes of what these gave: changing one would fail every user's check.
const SEED: u64 = 42;
pub(super) const TEXT_OUTPUTS: [&str; 3] = ["text", "sampled_text", "logprobs"];
const PROMPTS: [(&str, &str); 3] = [
    ("prose", "Once upon a time, in a village by the sea,"),
    ("code", "def fibonacci(n):\n    \"\"\"Return the nth Fibonacci number.\"\"\"\n"),
    ("facts", "Question: Why is the sky blue by day, and red at sunset?\nAnswer:"),
];

/// Prompts, and the names of the outputs that a pipeline must give for each.
///
/// Cases run one at a time, and all those without overlap come before any with it, so a pipeline needs
/// only one engine at a time.
#[derive(Clone, Debug)]
pub struct Suite {
    outputs: Vec<String>,
    prompts: Vec<(String, String)>,
}

/// One prompt in one mode: what a pipeline is asked to run.
#[derive(Clone, Debug)]
pub struct Case {
    id: EntryId,
    prompt: String,
}

impl Case {
    getters! {
        /// The entry that its hashes go to.
        ref id: &EntryId;
        /// The prompt's text.
        ref prompt: &str;
    }

    /// Whether to overlap steps, as [`EngineConfig::with_overlap`](crate::engine::EngineConfig::with_overlap).
    pub fn async_mode(&self) -> bool {
        self.id.async_mode
    }

    /// The seed for every stage that samples: 42.
    pub fn seed(&self) -> u64 {
        SEED
    }
}

impl Suite {
    /// The three fixed prompts, for a pipeline with these outputs. `wav` is stored as `wav_sha`.
    ///
    /// # Errors
    /// [`BaselineError::Suite`] if there is no output, or a name is empty or repeated.
    pub fn new(outputs: impl IntoIterator<Item = impl Into<String>>) -> Result<Self, BaselineError> {
        let outputs: Vec<String> = outputs.into_iter().map(Into::into).collect();
        check_names("output", &outputs)?;
        Ok(Self { outputs, ..Self::text() })
    }

    /// The suite for [`generate_text`](super::generate_text), which `logitguard baseline` runs.
    pub fn text() -> Self {
        Self {
            outputs: TEXT_OUTPUTS.map(String::from).into(),
            prompts: PROMPTS.map(|(id, prompt)| (id.into(), prompt.into())).into(),
        }
    }

    /// Replaces the prompts, each an id and a text.
    ///
    /// # Errors
    /// [`BaselineError::Suite`] if there is no prompt, or an id is empty or repeated.
    pub fn with_prompts(
        mut self,
        prompts: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, BaselineError> {
        self.prompts = prompts.into_iter().map(|(id, prompt)| (id.into(), prompt.into())).collect();
        check_names("prompt", self.prompts.iter().map(|(id, _)| id))?;
        Ok(self)
    }

    /// Runs every case twice, since a baseline that does not repeat would only raise false alarms.
    ///
    /// # Errors
    /// [`BaselineError::Failed`] if the pipeline fails or panics, or an output is empty, missing or
    /// undeclared; [`BaselineError::Unrepeatable`] if the runs differ.
    pub fn record(
        &self,
        origin: &Origin,
        mut pipeline: impl FnMut(&Case, &mut Outputs) -> Result<(), BoxError>,
    ) -> Result<Baseline, BaselineError> {
        let mut run = |case: &Case| {
            self.run(case, &mut pipeline)
                .map_err(|cause| BaselineError::Failed { entry: case.id.clone(), cause })
        };
        let mut entries = Vec::new();
        for cases in self.cases().chunks(self.prompts.len()) {
            // Other prompts come between the two runs, which exposes state that leaks across requests.
            let first = cases.iter().map(&mut run).collect::<Result<Vec<_>, _>>()?;
            for (case, hashes) in cases.iter().zip(first) {
                let outputs: Vec<_> = differing(&hashes, &run(case)?).cloned().collect();
                if !outputs.is_empty() {
                    return Err(BaselineError::Unrepeatable { entry: case.id.clone(), outputs });
                }
                entries.push(Entry { id: case.id.clone(), hashes });
            }
        }
        Ok(Baseline { origin: origin.clone(), entries })
    }

    /// Runs every case once and compares it with `baseline`. A case that fails is a problem in the
    /// report, and the others still run.
    ///
    /// # Errors
    /// [`BaselineError::Environment`], before anything runs, if the model or the environment of
    /// `current` is not the baseline's.
    pub fn check(
        &self,
        baseline: &Baseline,
        current: &Origin,
        pipeline: impl FnMut(&Case, &mut Outputs) -> Result<(), BoxError>,
    ) -> Result<Report, BaselineError> {
        let differences = baseline.origin.differences(current);
        if !differences.is_empty() {
            return Err(BaselineError::Environment(differences));
        }
        Ok(self.check_forced(baseline, pipeline))
    }

    /// As [`check`](Self::check), whatever the model and the environment.
    pub fn check_forced(
        &self,
        baseline: &Baseline,
        mut pipeline: impl FnMut(&Case, &mut Outputs) -> Result<(), BoxError>,
    ) -> Report {
        let runs = self.cases().iter().map(|case| (case.id.clone(), self.run(case, &mut pipeline))).collect();
        Report::compare(&baseline.entries, runs)
    }

    fn cases(&self) -> Vec<Case> {
        let in_mode = |async_mode| {
            self.prompts.iter().map(move |(id, prompt)| Case {
                id: EntryId { prompt_id: id.clone(), async_mode },
                prompt: prompt.clone(),
            })
        };
        in_mode(false).chain(in_mode(true)).collect()
    }

    fn run(
        &self,
        case: &Case,
        pipeline: &mut impl FnMut(&Case, &mut Outputs) -> Result<(), BoxError>,
    ) -> Result<Hashes, String> {
        let mut outputs = Outputs::new();
        contained(|| pipeline(case, &mut outputs)).map_err(|error| error.to_string())?;
        outputs.finish(&self.outputs)
    }
}

fn check_names<'a>(kind: &str, names: impl IntoIterator<Item = &'a String>) -> Result<(), BaselineError> {
    let mut seen = BTreeSet::new();
    match names.into_iter().find(|&name| name.is_empty() || !seen.insert(name)) {
        Some(name) => Err(BaselineError::Suite(format!("the {kind} name {name:?} is empty or repeated"))),
        None if seen.is_empty() => Err(BaselineError::Suite(format!("it needs at least one {kind}"))),
        None => Ok(()),
    }
}

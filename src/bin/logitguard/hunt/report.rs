//! What a hunt found, as JSON, as a last line and as an exit status.

use std::fmt::Write;
use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;

use super::args::Args;
use super::canary::Canary;
use super::load::{InFlight, Tally};

/// The exit status. As with grep, finding something is success.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Corrupt = 0,
    Clean = 2,
    #[default]
    Untested = 3,
}

impl From<Outcome> for ExitCode {
    fn from(outcome: Outcome) -> Self {
        Self::from(outcome as u8)
    }
}

#[derive(Default, Serialize)]
pub struct CanaryCounts {
    pub healthy: u64,
    pub degenerate: u64,
    pub inconclusive: u64,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub outcome: Outcome,
    pub reason: String,
    pub tripped: bool,
    pub confirmed_persistent: bool,
    pub interrupted: bool,
    pub elapsed_sec: f64,
    pub went_down_sec: Option<f64>,
    pub requests_sent: u64,
    pub url: String,
    pub model: String,
    pub conc: u16,
    pub seed: u64,
    pub trigger_canary: Option<Canary>,
    pub confirm_canaries: Vec<Canary>,
    pub last_canary: Option<Canary>,
    pub canaries: CanaryCounts,
    pub in_flight: Vec<InFlight>,
    pub load: Tally,
}

impl Report {
    pub fn new(args: &Args) -> Self {
        Self {
            reason: "the hunt has not finished".to_owned(),
            model: args.model.clone(),
            conc: args.conc,
            seed: args.seed,
            ..Self::default()
        }
    }

    /// JSON leaves C1 controls and direction marks as they are. This may reach a terminal, so they are
    /// escaped too.
    pub fn to_json(&self) -> String {
        let mut json = String::new();
        for c in serde_json::to_string_pretty(self).expect("the keys are strings").chars() {
            if c > '~' && c.escape_debug().len() > 1 {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(json, "\\u{unit:04x}");
                }
            } else {
                json.push(c);
            }
        }
        json + "\n"
    }

    pub fn save(&self, path: Option<&Path>) -> Result<(), String> {
        let Some(path) = path else { return Ok(()) };
        std::fs::write(path, self.to_json())
            .map_err(|error| format!("cannot write the report to {}: {error}", path.display()))
    }

    pub fn summary(&self) -> String {
        let headline = match self.outcome {
            Outcome::Corrupt => "corruption found",
            Outcome::Clean => "no corruption found",
            Outcome::Untested => "error: could not test",
        };
        format!("{headline}: {}", self.reason)
    }
}

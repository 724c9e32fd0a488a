//! Where a baseline comes from, and whether another run is comparable with it.

use std::collections::BTreeSet;
use std::fmt;

use super::Environment;

/// The model, the commit and the environment of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    model: String,
    commit: String,
    env: Environment,
}

impl Origin {
    /// An origin whose commit is `unknown`.
    pub fn new(model: impl Into<String>, env: Environment) -> Self {
        Self { model: model.into(), commit: "unknown".into(), env }
    }

    /// Notes the commit. It is for readers, and is never compared: a check is meant to span commits.
    #[must_use]
    pub fn with_commit(mut self, commit: impl Into<String>) -> Self {
        self.commit = commit.into();
        self
    }

    getters! {
        /// The model's name.
        ref model: &str;
        /// The commit.
        ref commit: &str;
        /// The environment.
        ref env: &Environment;
    }

    /// Where the model and the environment of `current` differ from these. A fact that only one side
    /// has is a difference.
    pub fn differences(&self, current: &Self) -> Vec<Difference> {
        let keys: BTreeSet<_> = self.env.0.keys().chain(current.env.0.keys()).collect();
        let facts =
            keys.into_iter().map(|key| (format!("env.{key}"), self.env.get(key), current.env.get(key)));
        std::iter::once(("model".to_owned(), Some(self.model()), Some(current.model())))
            .chain(facts)
            .filter(|(_, recorded, current)| recorded != current)
            .map(|(key, recorded, current)| Difference {
                key,
                recorded: recorded.map(str::to_owned),
                current: current.map(str::to_owned),
            })
            .collect()
    }
}

/// One way in which this run's origin differs from a baseline's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// `model`, or `env.` and the name of a fact.
    pub key: String,
    /// The baseline's value, if it has one.
    pub recorded: Option<String>,
    /// This run's value, if it has one.
    pub current: Option<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show =
            |value: &Option<String>| value.as_ref().map_or("nothing".into(), |text| format!("{text:?}"));
        write!(f, "{}: recorded {}, now {}", self.key, show(&self.recorded), show(&self.current))
    }
}

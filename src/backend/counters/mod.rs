//! Counters of the paths that top-k has taken, and a logger for them.
//!
//! | Counter | Counts |
//! |---|---|
//! | `rows` | Rows that tried the buffer of candidates |
//! | `overflow` | Of those, rows whose buffer overflowed |
//! | `fallbacks` | Rows that restarted on the exact path that needs no buffer |
//! | `faults` | Rows on which a kernel found an invariant broken. It must stay 0 |
//! | `rows_large` | Rows that were split across blocks |
//! | `ties_cut` | Large rows whose tie at the kth value was split |
//! | `ties_dropped` | Values that this left out |
//! | `faults_large` | As `faults`, for large rows |
//! | `switch`, `switch_large` | 1: the exact path is in force, which it always is |
//!
//! Each backend counts its own paths, and reports zero where it has none.
//!
//! ```
//! use logitguard::counters::Rank;
//! use logitguard::topk::TopK;
//!
//! let counters = TopK::cpu().counters()?;
//! assert_eq!(counters.get("faults"), Some(0));
//! assert!(counters.line(Rank::new(0, 3)).starts_with("topk-exact-counters rank=PP0_TP3 rows=0 "));
//! # Ok::<(), logitguard::Error>(())
//! ```

mod logger;

use std::borrow::Cow;

pub use logger::{CounterLogger, Rank};

use crate::base::Result;

const FIVE: [&str; 5] = ["rows", "overflow", "fallbacks", "faults", "switch"];
const TEN: [&str; 10] = [
    "rows",
    "overflow",
    "fallbacks",
    "faults",
    "rows_large",
    "ties_cut",
    "ties_dropped",
    "faults_large",
    "switch",
    "switch_large",
];

/// A snapshot of the counters, by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counters {
    slots: Vec<u64>,
}

impl Counters {
    /// Names the slots of a build by how many there are. Ten are the table's, in its order; five are
    /// `rows overflow fallbacks faults switch`; any other number are `slot0`, `slot1` and so on, so
    /// that an unknown layout is never mislabelled.
    pub fn from_slots(slots: impl Into<Vec<u64>>) -> Self {
        Self { slots: slots.into() }
    }

    /// The counter of this name, if the build has it.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// Names and values, in the order of the slots.
    pub fn iter(&self) -> impl Iterator<Item = (Cow<'static, str>, u64)> {
        self.slots.iter().enumerate().map(|(slot, &value)| match self.slots.len() {
            5 => (FIVE[slot].into(), value),
            10 => (TEN[slot].into(), value),
            _ => (format!("slot{slot}").into(), value),
        })
    }

    /// Sets the gauges `logitguard_topk_NAME`.
    #[cfg(feature = "metrics")]
    pub fn publish(&self) {
        self.iter()
            .for_each(|(name, value)| metrics::gauge!(format!("logitguard_topk_{name}")).set(value as f64));
    }

    /// The log line: `topk-exact-counters rank=PP0_TP0 rows=N overflow=N fallbacks=N faults=N
    /// switch=N`, then the other slots in order.
    pub fn line(&self, rank: Rank) -> String {
        let mut fields: Vec<_> = self.iter().collect();
        fields.sort_by_key(|(name, _)| !FIVE.contains(&&**name));
        let fields: String = fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        format!("topk-exact-counters rank={rank}{fields}")
    }
}

/// Gives the gauges of [`Counters::publish`] their help texts.
#[cfg(feature = "metrics")]
pub(crate) fn describe() {
    let texts: [_; TEN.len()] = [
        "Rows that tried top-k's buffer of candidates.",
        "Rows whose buffer of candidates overflowed.",
        "Rows that restarted on the exact path that needs no buffer.",
        "Rows on which a kernel found an invariant broken. It must stay 0.",
        "Rows that were split across blocks.",
        "Split rows whose tie at the kth value was cut.",
        "Values that cutting those ties left out.",
        "Split rows on which a kernel found an invariant broken. It must stay 0.",
        "1 while the exact path is in force, which it always is.",
        "1 while the exact path is in force for split rows, which it always is.",
    ];
    for (name, text) in TEN.into_iter().zip(texts) {
        metrics::describe_gauge!(format!("logitguard_topk_{name}"), text);
    }
}

/// The part of a backend that keeps counters. Each call comes after the work queued so far.
pub(crate) trait Counted {
    fn counters(&mut self) -> Result<Counters>;

    /// Returns the counters, and starts them again from zero.
    fn take_counters(&mut self) -> Result<Counters>;
}

/// The counters of a host backend, which splits no row and has no invariant to report on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PathCounts {
    pub rows: u64,
    pub overflow: u64,
    pub fallbacks: u64,
}

impl Counters {
    pub(crate) fn of_threads(threads: impl Iterator<Item = PathCounts>) -> Self {
        let mut slots = [0, 0, 0, 0, 0, 0, 0, 0, 1, 1];
        for counts in threads {
            slots[0] += counts.rows;
            slots[1] += counts.overflow;
            slots[2] += counts.fallbacks;
        }
        Self::from_slots(slots)
    }
}

//! Logs the counters on a cadence.

use std::fmt;
use std::io::Write;
use std::time::{Duration, Instant};

use super::Counters;
use crate::base::{Error, Result, caught};

const VARIABLE: &str = "LOGITGUARD_TOPK_COUNTERS_LOG";

/// A worker's place in a parallel deployment. The default is unknown, shown as `PP?_TP?`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    pipeline: Option<usize>,
    tensor: Option<usize>,
}

impl Rank {
    /// The pipeline-parallel and tensor-parallel ranks, as far as they are known.
    pub fn new(pipeline: impl Into<Option<usize>>, tensor: impl Into<Option<usize>>) -> Self {
        Self { pipeline: pipeline.into(), tensor: tensor.into() }
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |rank: Option<usize>| rank.map_or("?".to_owned(), |rank| rank.to_string());
        write!(f, "PP{}_TP{}", show(self.pipeline), show(self.tensor))
    }
}

/// Writes [`Counters::line`] on a cadence and once at shutdown, to stderr or a sink of your own.
///
/// The [`Runner`](crate::runner::Runner) drives one. Beside a bare sampler, call
/// [`poll`](Self::poll) between steps:
///
/// ```
/// # use logitguard::counters::{CounterLogger, Rank};
/// # let mut sampler = logitguard::Sampler::cpu(logitguard::SamplerConfig::new(8))?;
/// let mut logger = CounterLogger::from_env()?.with_rank(Rank::new(0, 3));
/// logger.poll(|| sampler.counters());
/// logger.shutdown(|| sampler.counters());
/// # Ok::<(), logitguard::Error>(())
/// ```
pub struct CounterLogger {
    /// Zero while the logger is off.
    period: Duration,
    last: Instant,
    rank: Rank,
    sink: Box<dyn FnMut(&str) + Send>,
    warned: bool,
}

impl CounterLogger {
    /// Logs every `period`. A period of zero turns it off, the line at shutdown too.
    pub fn new(period: Duration) -> Self {
        // A log that cannot be written is no reason to break a step.
        let sink = Box::new(|line: &str| _ = writeln!(std::io::stderr(), "{line}"));
        Self { period, last: Instant::now(), rank: Rank::default(), sink, warned: false }
    }

    /// Takes the period from `LOGITGUARD_TOPK_COUNTERS_LOG`, in seconds. Unset or empty is off.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the variable holds anything but a number from 0 up.
    pub fn from_env() -> Result<Self> {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let period = match value.to_string_lossy().trim() {
            "" => Some(Duration::ZERO),
            text => text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        };
        period
            .map(Self::new)
            .ok_or_else(|| Error::invalid(VARIABLE, value.display(), "seconds, or 0 for off"))
    }

    settings! {
        /// The rank that the lines name. Default: unknown.
        rank, with_rank: Rank;
    }

    /// Sends the lines, and the one warning, to `sink` instead of stderr.
    #[must_use]
    pub fn with_sink(mut self, sink: impl FnMut(&str) + Send + 'static) -> Self {
        self.sink = Box::new(sink);
        self
    }

    /// Logs if a period has passed. If not, it costs one clock read and `read` is not called. A read
    /// that fails gets a warning the first time, and is tried again a period later.
    pub fn poll<E: fmt::Display>(&mut self, read: impl FnOnce() -> Result<Counters, E>) {
        if !self.period.is_zero() && self.last.elapsed() >= self.period {
            self.log(read());
            self.last = Instant::now();
        }
    }

    /// Logs a last time, and turns the logger off.
    pub fn shutdown<E: fmt::Display>(&mut self, read: impl FnOnce() -> Result<Counters, E>) {
        if !std::mem::take(&mut self.period).is_zero() {
            self.log(read());
        }
    }

    fn log(&mut self, read: Result<Counters, impl fmt::Display>) {
        let cause = match read {
            Ok(counters) if counters.slots.is_empty() => "the build has none".to_owned(),
            Ok(counters) => return self.write(&counters.line(self.rank)),
            Err(error) => error.to_string(),
        };
        if !std::mem::replace(&mut self.warned, true) {
            self.write(&format!("warning: cannot read the top-k counters of rank {}: {cause}", self.rank));
        }
    }

    /// A line that cannot be written, as to a closed pipe, must not cost a step.
    fn write(&mut self, line: &str) {
        if let Err(panic) = caught(|| (self.sink)(line)) {
            tracing::warn!(target: "logitguard::counters", "the sink of the counters failed: {panic}");
        }
    }
}

impl fmt::Debug for CounterLogger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CounterLogger")
            .field("period", &self.period)
            .field("rank", &self.rank)
            .finish_non_exhaustive()
    }
}

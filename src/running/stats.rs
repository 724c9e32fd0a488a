//! Statistics, for one step or in total. They also work beside a bare sampler.

use std::time::Duration;

use super::health::CanaryResult;
use crate::base::ranks::Ranks;
use crate::rules::end::{End, Fault, Finish};
use crate::sampling::sampler::{Outcome, Score};

/// How long something took, over all the times that it happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The times that it happened.
    pub count: u64,
    /// Their sum.
    pub total: Duration,
    /// The longest.
    pub max: Duration,
}

impl Latency {
    /// Adds one more time.
    pub fn record(&mut self, time: Duration) {
        self.add(Self { count: 1, total: time, max: time });
    }

    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.total = self.total.saturating_add(other.total);
        self.max = self.max.max(other.max);
    }
}

macro_rules! stats {
    (counts { $($(#[doc = $doc:literal])+ $count:ident,)* } latencies { $($(#[doc = $latency_doc:literal])+ $latency:ident,)* }) => {
        /// What happened in one step, or in many. The rows of warm-up, canaries and audits are left out.
        ///
        /// ```
        /// # use logitguard::{Logits, Sampler, SamplerConfig, SamplingParams, Stats};
        /// let mut sampler = Sampler::cpu(SamplerConfig::new(2))?;
        /// let slot = sampler.admit(&SamplingParams::new(), &[0])?;
        /// let ticket = sampler.submit(Logits::new(&[0.0, f32::NAN], 2)?, &[slot])?;
        /// let mut stats = Stats::default();
        /// sampler.wait(ticket)?.for_each(|outcome| stats.record(&outcome));
        /// assert_eq!((stats.rows, stats.nan_rows, stats.failed_requests), (1, 1, 1));
        /// # Ok::<(), logitguard::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[doc = $doc])+ pub $count: u64,)*
            $($(#[doc = $latency_doc])+ pub $latency: Latency,)*
            /// Under a [sharded](crate::shards) sampler, the ranks that have had a corrupt part of a row.
            pub corrupt_ranks: Ranks,
        }

        impl std::ops::AddAssign<&Stats> for Stats {
            fn add_assign(&mut self, step: &Stats) {
                $(self.$count += step.$count;)*
                $(self.$latency.add(step.$latency);)*
                self.corrupt_ranks |= step.corrupt_ranks;
            }
        }

        impl Stats {
            /// Reports one step's statistics as a `tracing` event at the debug level and, with the
            /// `metrics` feature, adds them to `logitguard_NAME_total` and `logitguard_NAME_seconds`.
            /// Several latencies in one step enter the histogram as their mean.
            pub fn publish(&self) {
                tracing::debug!(target: "logitguard::stats", stats = ?self, "step");
                #[cfg(feature = "metrics")]
                {
                    $(metrics::counter!(concat!("logitguard_", stringify!($count), "_total")).increment(self.$count);)*
                    for rank in self.corrupt_ranks.iter() {
                        metrics::counter!("logitguard_corrupt_shard_steps_total", "rank" => rank.to_string()).increment(1);
                    }
                    $(if let Latency { count: count @ 1.., total, .. } = self.$latency {
                        let histogram = metrics::histogram!(concat!("logitguard_", stringify!($latency), "_seconds"));
                        histogram.record_many(total.as_secs_f64() / count as f64, count as usize);
                    })*
                }
            }
        }

        /// Gives the installed recorder a help text for each metric of statistics, health and counters. Call it once.
        #[cfg(feature = "metrics")]
        pub fn describe_metrics() {
            $(metrics::describe_counter!(concat!("logitguard_", stringify!($count), "_total"), concat!($($doc),+).trim());)*
            $(metrics::describe_histogram!(
                concat!("logitguard_", stringify!($latency), "_seconds"),
                concat!($($latency_doc),+).trim()
            );)*
            metrics::describe_counter!(
                "logitguard_corrupt_shard_steps_total",
                "Steps in which this rank had a corrupt part of a row."
            );
            metrics::describe_gauge!("logitguard_health", "0 while healthy, 1 while suspect, and 2 once unhealthy.");
            crate::backend::counters::describe();
        }
    };
}

stats! {
    counts {
        /// Steps that did work for a request, and not only for the canary.
        steps,
        /// Rows of logits that were judged.
        rows,
        /// Rows with NaN.
        nan_rows,
        /// Rows with +inf and no NaN.
        inf_rows,
        /// NaN logits in those rows.
        nan_logits,
        /// Rows with one value in every entry.
        flat_rows,
        /// Rows with a long run of zeros.
        dead_rows,
        /// Rows that repeated their request's previous one.
        stale_rows,
        /// Device results, each for one request or scored row, that were missing or failed the host's checks.
        /// Under the runner, a step that fails with a device error counts as one.
        device_faults,
        /// Requests that met a corrupt row, each counted once.
        corrupted_requests,
        /// Tokens that became output, of requests that later failed too.
        generated_tokens,
        /// Sequences that ended at EOS, a stop token, a stop word or a stop string.
        finished_stop,
        /// Sequences that reached a length limit.
        finished_length,
        /// Sequences that `repetition_detection` ended.
        finished_repetition,
        /// Requests that failed, for any cause but a cancel.
        failed_requests,
        /// Of those, the ones with a degenerate run.
        degenerate_runs,
        /// Requests that were cancelled.
        cancelled_requests,
        /// Canaries that matched their record.
        canaries_passed,
        /// Canaries that did not.
        canaries_failed,
        /// Canaries that could not run.
        canaries_inconclusive,
        /// Decoding canaries that matched their record.
        decoding_canaries_passed,
        /// Decoding canaries that did not.
        decoding_canaries_failed,
        /// Decoding canaries that could not run to their end, for instance for lack of KV space.
        decoding_canaries_inconclusive,
        /// Sequences whose audit found no difference.
        audits_passed,
        /// Sequences whose audit found one, or met a corrupt row.
        audits_failed,
        /// Sequences that were picked for a background audit and got none, since too many were waiting or a step failed.
        audits_skipped,
        /// Times that a sequence was paused for lack of KV space.
        pauses,
        /// Draft tokens that were put to the model.
        drafts_proposed,
        /// Draft tokens that came true.
        drafts_accepted,
        /// Corrupt rows of a drafter. Each cost a draft, and harmed no request.
        corrupt_draft_rows,
        /// Steps in which a drafter failed, and so gave fewer drafts or none.
        drafter_failures,
    }
    latencies {
        /// The model's part of a step.
        forward,
        /// The sampler's part of a step.
        sample,
        /// From a request's submission to its first token.
        first_token,
        /// From a request's submission to its completion.
        request,
    }
}

impl Stats {
    /// Counts all that a sampler's outcome shows: its rows, its tokens, and an end that is new.
    pub fn record(&mut self, outcome: &Outcome) {
        self.record_rows(outcome);
        self.record_request(outcome);
    }

    pub(crate) fn record_request(&mut self, outcome: &Outcome) {
        self.generated_tokens += outcome.tokens_despite_fault().len() as u64;
        self.corrupted_requests += u64::from(outcome.is_first_corruption());
        match outcome.new_end() {
            Some(End::Finish(finish)) => self.record_finish(finish),
            Some(End::Fault(fault)) => self.record_failure(Some(fault)),
            None => {}
        }
    }

    /// Counts a scored row other than the canary's.
    pub fn record_score(&mut self, score: &Score) {
        self.rows += u64::from(!score.is_device_fault());
        self.device_faults += u64::from(score.is_device_fault());
        self.record_corruption(score.corruption());
        self.corrupt_ranks |= score.corrupt_ranks();
    }

    /// Counts a canary.
    pub fn record_canary(&mut self, result: &CanaryResult) {
        match result {
            CanaryResult::Passed => self.canaries_passed += 1,
            CanaryResult::Failed(_) => self.canaries_failed += 1,
            CanaryResult::Inconclusive => self.canaries_inconclusive += 1,
        }
    }

    pub(crate) fn record_rows(&mut self, outcome: &Outcome) {
        self.rows += outcome.rows_judged() as u64;
        self.device_faults += u64::from(outcome.is_device_fault());
        self.corrupt_ranks |= outcome.corrupt_ranks();
        outcome.corrupt_rows().iter().for_each(|(_, verdict)| self.record_corruption(verdict.fault()));
    }

    fn record_corruption(&mut self, fault: Option<Fault>) {
        if let Some(Fault::NanLogits { count }) = fault {
            self.nan_rows += 1;
            self.nan_logits += count as u64;
        }
        self.inf_rows += u64::from(fault == Some(Fault::InfLogits));
        self.flat_rows += u64::from(fault == Some(Fault::FlatLogits));
        self.dead_rows += u64::from(fault == Some(Fault::DeadLogits));
        self.stale_rows += u64::from(fault == Some(Fault::StaleLogits));
    }

    pub(crate) fn record_finish(&mut self, finish: Finish) {
        match finish {
            Finish::Length => self.finished_length += 1,
            Finish::Repetition => self.finished_repetition += 1,
            Finish::Eos | Finish::StopToken(_) | Finish::StopWord(_) | Finish::StopString(_) => {
                self.finished_stop += 1
            }
        }
    }

    pub(crate) fn record_failure(&mut self, fault: Option<Fault>) {
        self.failed_requests += 1;
        self.degenerate_runs += u64::from(matches!(fault, Some(Fault::DegenerateRun { .. })));
    }
}

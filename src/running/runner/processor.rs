//! A request's own logits processor, and how a step runs it.

use std::sync::Arc;

use crate::base::limits::{MAX_EDITS, MAX_VOCAB_SIZE};
use crate::base::{BoxError, Result, TokenId, check_count, contained};
use crate::logits::Logits;
use crate::rules::edits::Edit;
use crate::sampling::sampler::{Sampler, Slot};

type Sparse = dyn Fn(History<'_>, &mut Vec<(TokenId, f32)>) -> Result<(), BoxError> + Send + Sync;
type Dense = dyn Fn(History<'_>, &mut [f32]) -> Result<(), BoxError> + Send + Sync;

/// Code of your own that changes a request's logits before each draw.
///
/// It is given the whole history, and must go by that alone. The engine calls it for each of a request's
/// sequences, for drafts that may not come true, and again after a pause. An error or a panic fails the
/// request, once its output gets to that row. The guard judges the model's row whatever the processor does,
/// and raw logprobs and the entropy describe that row.
///
/// ```
/// # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
/// # use toy::Counting;
/// use logitguard::SamplingParams;
/// use logitguard::engine::{Engine, EngineConfig, LogitsProcessor, Request};
///
/// // Makes the second token a 0.
/// let processor = LogitsProcessor::sparse(|history, edits| {
///     edits.extend((history.output().len() == 1).then_some((0, 1e9)));
///     Ok(())
/// });
/// let mut engine = Engine::new(Counting::default(), EngineConfig::new())?;
/// let request = Request::new([3], SamplingParams::greedy().with_max_tokens(3)).with_processor(processor);
/// let handle = engine.submit(request)?;
/// assert_eq!(engine.wait(&handle)?.choices[0].token_ids, [4, 0, 1]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Clone)]
pub struct LogitsProcessor(Kind);

#[derive(Clone)]
enum Kind {
    Sparse(Arc<Sparse>),
    Dense(Arc<Dense>),
}

impl LogitsProcessor {
    /// One that changes a few tokens. It pushes the token and the delta of each [`Edit`], and never sees the
    /// row, which can therefore stay on a device.
    pub fn sparse(
        edit: impl Fn(History<'_>, &mut Vec<(TokenId, f32)>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Sparse(Arc::new(edit)))
    }

    /// One that rewrites a copy of the row, before masks and penalties. A row on a device is fetched for it,
    /// which waits for the forward pass. NaN or +inf in what it leaves is a fault, as in the model's row.
    pub fn dense(
        process: impl Fn(History<'_>, &mut [f32]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Dense(Arc::new(process)))
    }
}

impl std::fmt::Debug for LogitsProcessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LogitsProcessor").finish_non_exhaustive()
    }
}

/// The tokens before the row that a [`LogitsProcessor`] is called for.
#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    tokens: &'a [TokenId],
    prompt_len: usize,
}

impl<'a> History<'a> {
    /// The prompt, then the output.
    pub fn tokens(&self) -> &'a [TokenId] {
        self.tokens
    }

    /// The tokens generated so far.
    pub fn output(&self) -> &'a [TokenId] {
        &self.tokens[self.prompt_len..]
    }
}

/// What the processors have made of a step. The buffers serve step after step.
#[derive(Debug, Default)]
pub(super) struct Processed {
    pub edits: Vec<Edit>,
    /// The rows that dense processors have written.
    pub rows: Vec<usize>,
    /// As many rows as the step has. Only those are of this step.
    values: Vec<f32>,
    /// A history with its drafts.
    tokens: Vec<TokenId>,
    pairs: Vec<(TokenId, f32)>,
}

/// The rows of one request that has a processor.
pub(super) struct Job<'a> {
    pub processor: &'a LogitsProcessor,
    pub slot: Slot,
    pub first_row: usize,
    pub drafts: &'a [TokenId],
}

impl Processed {
    pub fn clear(&mut self) {
        self.edits.clear();
        self.rows.clear();
    }

    /// Runs a processor on each of its rows. If it fails, this gives that row's number within the span, and why.
    pub fn run(
        &mut self,
        job: Job<'_>,
        logits: Logits<'_>,
        sampler: &mut Sampler,
    ) -> Result<Option<(usize, String)>> {
        let (width, rows) =
            (sampler.config().vocab_size(), job.first_row..job.first_row + 1 + job.drafts.len());
        if sampler.state(job.slot)?.end().is_some() {
            return Ok(None);
        }
        if let Kind::Dense(_) = job.processor.0 {
            if self.values.len() < logits.rows() * width {
                // Zeroed memory costs nothing until it is written, and most rows never are.
                self.values = vec![0.0; logits.rows().next_power_of_two() * width];
            }
            for row in rows.clone() {
                sampler.fetch_row(logits, row, &mut self.values[row * width..][..width])?;
            }
        }
        let state = sampler.state(job.slot)?;
        self.tokens.clear();
        if !job.drafts.is_empty() {
            self.tokens.extend(state.tokens().iter().chain(job.drafts));
        }
        for (number, row) in rows.enumerate() {
            let tokens =
                if number == 0 { state.tokens() } else { &self.tokens[..state.tokens().len() + number] };
            let history = History { tokens, prompt_len: state.prompt().len() };
            let done = contained(|| match &job.processor.0 {
                Kind::Dense(process) => {
                    process(history, &mut self.values[row * width..][..width]).map(|()| self.rows.push(row))
                }
                Kind::Sparse(edit) => {
                    self.pairs.clear();
                    edit(history, &mut self.pairs)?;
                    // A bad edit must fail this request, and not have the whole step refused.
                    check_count("edits", self.pairs.len(), MAX_VOCAB_SIZE)?;
                    check_count("the edits of the step", self.edits.len() + self.pairs.len(), MAX_EDITS)?;
                    let edits = self.pairs.iter().map(|&(token, delta)| Edit::new(row, token, delta));
                    edits.clone().try_for_each(|edit| edit.check(logits.rows(), width))?;
                    self.edits.extend(edits);
                    Ok(())
                }
            });
            if let Err(error) = done {
                return Ok(Some((number, error.to_string())));
            }
        }
        Ok(None)
    }

    /// The processed rows of a step of `rows` rows, if it has any.
    pub fn logits(&self, rows: usize, width: usize) -> Result<Option<Logits<'_>>> {
        (!self.rows.is_empty()).then(|| Logits::new(&self.values[..rows * width], width)).transpose()
    }
}

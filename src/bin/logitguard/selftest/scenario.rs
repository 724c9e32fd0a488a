//! Requests and steps that are fixed in advance, so that every backend can be given the same work.

use std::collections::VecDeque;

use logitguard::{
    Backend, GrammarMasks, Outcome, RequestState, Sampler, SamplerConfig, SamplingParams, Step, Ticket,
    TokenId,
};

use super::rows::Matrix;
use super::{Checked, Subject, no_faults, same};

pub struct Scenario {
    pub config: SamplerConfig,
    /// Seeded parameters, and a prompt.
    pub requests: Vec<(SamplingParams, Vec<TokenId>)>,
    pub steps: Vec<Inputs>,
}

pub struct Inputs {
    pub matrix: Matrix,
    /// For each row, the index of its request.
    pub owners: Vec<Option<usize>>,
    pub drafts: Vec<TokenId>,
    /// None, or a mask for each row.
    pub masks: Vec<u32>,
}

impl Inputs {
    /// Row `i` belongs to request `i`.
    pub fn new(matrix: Matrix) -> Self {
        Self { owners: (0..matrix.rows).map(Some).collect(), matrix, drafts: Vec::new(), masks: Vec::new() }
    }

    pub fn mask_stride(&self) -> usize {
        self.masks.len() / self.matrix.rows
    }
}

/// Everything that a sampler returned for a scenario.
pub struct Transcript {
    /// By step.
    pub outcomes: Vec<Vec<Outcome>>,
    /// By request.
    pub states: Vec<RequestState>,
}

/// Submits a step whose inputs are in host memory.
pub fn from_host(sampler: &mut Sampler, inputs: &Inputs, step: Step<'_>) -> Checked<Ticket> {
    Ok(sampler.submit(inputs.matrix.logits()?, step)?)
}

impl Scenario {
    pub fn rows(&self) -> usize {
        self.steps.iter().map(|inputs| inputs.matrix.rows).sum()
    }

    pub fn sized_config(&self) -> SamplerConfig {
        let rows = self.steps.iter().map(|inputs| inputs.matrix.rows).max().unwrap_or(1);
        self.config.clone().with_max_slots(self.requests.len()).with_max_rows(rows)
    }

    /// Plays every step, with up to `in_flight` unread. The sampler is left with its slots free.
    pub fn play(
        &self,
        sampler: &mut Sampler,
        in_flight: usize,
        mut submit: impl FnMut(&mut Sampler, &Inputs, Step<'_>) -> Checked<Ticket>,
    ) -> Checked<Transcript> {
        let admit = |(params, prompt): &(_, Vec<_>)| sampler.admit(params, prompt);
        let slots = self.requests.iter().map(admit).collect::<Result<Vec<_>, _>>()?;
        let (mut tickets, mut outcomes) = (VecDeque::new(), Vec::new());
        for (index, inputs) in self.steps.iter().enumerate() {
            let owners: Vec<_> = inputs.owners.iter().map(|owner| owner.map(|index| slots[index])).collect();
            let mut step = Step::sparse(&owners).with_drafts(&inputs.drafts).with_witnesses(index % 2 == 1);
            if !inputs.masks.is_empty() {
                step = step.with_masks(GrammarMasks::new(&inputs.masks, inputs.mask_stride()));
            }
            tickets.push_back(submit(sampler, inputs, step)?);
            let unread = if index + 1 < self.steps.len() { in_flight - 1 } else { 0 };
            for ticket in tickets.drain(..tickets.len().saturating_sub(unread)) {
                outcomes.push(sampler.wait(ticket)?.collect());
            }
        }
        let states = slots.into_iter().map(|slot| sampler.release(slot)).collect::<Result<_, _>>()?;
        no_faults(&sampler.counters()?)?;
        Ok(Transcript { outcomes, states })
    }

    pub fn play_on(&self, backend: Backend, in_flight: usize) -> Checked<Transcript> {
        let threads = if backend == Backend::Cpu { 2 } else { 1 };
        self.play(
            &mut Sampler::new(backend, self.sized_config().with_threads(threads))?,
            in_flight,
            from_host,
        )
    }

    pub fn expected(&self) -> Checked<Transcript> {
        self.play_on(Backend::Reference, 1)
    }

    /// Compares the backend under test with `reference`.
    pub fn check(&self, subject: &Subject) -> Checked {
        self.compare(&self.expected()?, &self.play_on(subject.backend, 1)?)
    }

    pub fn compare(&self, expected: &Transcript, actual: &Transcript) -> Checked {
        for (step, inputs) in self.steps.iter().enumerate() {
            let (expected, actual) = (&expected.outcomes[step], &actual.outcomes[step]);
            same(expected.len(), actual.len(), || format!("the number of outcomes of step {step}"))?;
            let mut requests: Vec<_> = inputs.owners.iter().flatten().collect();
            requests.dedup();
            for ((expected, actual), &request) in expected.iter().zip(actual).zip(requests) {
                let place = |what: &str| {
                    let params = &self.requests[request].0;
                    format!("{what} of request {request} in step {step} ({})\n{params:?}", inputs.matrix)
                };
                same(expected.end(), actual.end(), || place("the end"))?;
                same(expected.tokens_despite_fault(), actual.tokens_despite_fault(), || place("the tokens"))?;
                same(expected.logprobs(), actual.logprobs(), || place("the logprobs"))?;
                same(expected.witnesses(), actual.witnesses(), || place("the witnesses"))?;
                let verdict = |it: &Outcome| (it.rows_judged(), it.nan_count(), it.is_corrupted());
                same(verdict(expected), verdict(actual), || place("the rows, NaN count and corruption"))?;
            }
        }
        for (request, (expected, actual)) in expected.states.iter().zip(&actual.states).enumerate() {
            same(expected, actual, || format!("the released state of request {request}"))?;
        }
        Ok(self.rows())
    }
}

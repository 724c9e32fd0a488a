//! What the sampler promises only on CUDA. Its results are also held to the oracle by tests/sampler.
#![cfg(feature = "cuda")]

#[path = "../common/mod.rs"]
mod common;
#[path = "../sampler/scenes.rs"]
#[allow(dead_code, reason = "it is shared with the sampler's tests")]
mod scenes;
#[path = "../sampler/support.rs"]
#[allow(dead_code, reason = "it is shared with the sampler's tests")]
mod support;

mod admission;
mod captures;
mod chains;
mod contexts;
mod costs;
mod edits;
mod failures;
mod graphs;
mod gumbel;
mod inputs;
#[cfg(feature = "cudarc-0-19")]
mod outputs;
mod paths;
mod random;
mod repeats;
mod shards;
mod spans;
mod wide;

use common::cuda::{Buffer, Device};
use logitguard::{
    Element, GrammarMasks, Logits, Sampler, SamplerConfig, SamplingParams, Slot, Step, StopWord, Ticket,
    TokenId,
};
use support::Seen;

/// Requests that between them use every parameter.
fn mixed_params(seed: u64) -> SamplingParams {
    let base = SamplingParams::new().with_seed(seed);
    match seed % 6 {
        0 => base.with_temperature(0.0).with_frequency_penalty(1.5).with_logprobs(2),
        1 => base.with_top_k(50).with_top_p(0.9).with_repetition_penalty(1.3).with_max_tokens(7),
        2 => base.with_logprobs(3).with_stop_words([StopWord::generated_only([1, 2])]),
        3 => base
            .with_top_p(0.95)
            .with_logit_bias([(1, 4.0), (70, -2.0)])
            .with_bad_words([vec![1, 1], vec![3]]),
        4 => base
            .with_min_p(0.02)
            .with_allowed_token_ids((0..90).step_by(3))
            .with_min_tokens(4)
            .with_stop_token_ids([6]),
        _ => support::list_kept(base.with_temperature(1.5).with_top_k(300).with_presence_penalty(-1.0), 20),
    }
}

/// A sampler on the device, and one on the CPU that is given the same calls.
struct Twins {
    device: Device,
    cuda: Sampler,
    cpu: Sampler,
}

/// One request's slot on the device, and on the CPU.
type Pair = (Slot, Slot);

impl Twins {
    fn new(device: Device, config: SamplerConfig) -> Self {
        Self {
            cuda: Sampler::cuda(config.clone(), &device.stream).unwrap(),
            cpu: Sampler::cpu(config).unwrap(),
            device,
        }
    }

    fn admit(&mut self, params: &SamplingParams, prompt: &[TokenId]) -> Pair {
        (self.cuda.admit(params, prompt).unwrap(), self.cpu.admit(params, prompt).unwrap())
    }

    fn release(&mut self, (cuda, cpu): Pair) {
        assert_eq!(self.cuda.release(cuda).unwrap(), self.cpu.release(cpu).unwrap());
    }

    /// Runs a step on both, from misaligned device memory, and returns what both gave.
    fn step<T: Element + bytemuck::Pod>(
        &mut self,
        rows: &[T],
        owners: &[Pair],
        drafts: &[TokenId],
    ) -> Vec<Seen> {
        self.masked_step(rows, owners, drafts, &[])
    }

    /// As [`step`](Self::step), with a grammar mask for each row unless `masks` is empty.
    fn masked_step<T: Element + bytemuck::Pod>(
        &mut self,
        rows: &[T],
        owners: &[Pair],
        drafts: &[TokenId],
        masks: &[u32],
    ) -> Vec<Seen> {
        let (on_device, on_cpu): (Vec<_>, Vec<_>) = owners.iter().copied().unzip();
        let stride = rows.len() / owners.len();
        let expected = self.cpu.submit(Logits::new(rows, stride).unwrap(), shaped(&on_cpu, drafts, masks));
        let expected = seen(&mut self.cpu, expected.unwrap());
        let buffer = self.device.upload_misaligned(rows, 3);
        let ticket = submit(&mut self.cuda, &buffer, owners.len(), shaped(&on_device, drafts, masks));
        assert_eq!(seen(&mut self.cuda, ticket), expected);
        expected
    }

    /// The drafts that all come true in `span` rows of a request, as far as it runs. It needs a free slot.
    fn true_drafts<T: Element>(
        &mut self,
        pair: Pair,
        rows: &[T],
        span: usize,
        masks: &[u32],
    ) -> Vec<TokenId> {
        let state = self.cpu.state(pair.1).unwrap().clone();
        let (slots, width, words) =
            ([self.cpu.resume(&state).unwrap()], rows.len() / span, masks.len() / span);
        let next = |row: usize| {
            let step = shaped(&slots, &[], &masks[row * words..][..words]);
            let ticket = self.cpu.submit(Logits::new(&rows[row * width..][..width], width).unwrap(), step);
            seen(&mut self.cpu, ticket.unwrap())[0].tokens.first().copied().unwrap_or(0)
        };
        let drafts = (0..span - 1).map(next).collect();
        self.cpu.release(slots[0]).unwrap();
        drafts
    }
}

fn shaped<'a>(slots: &'a [Slot], drafts: &'a [TokenId], masks: &'a [u32]) -> Step<'a> {
    let step = Step::new(slots).with_drafts(drafts);
    if masks.is_empty() { step } else { step.with_masks(GrammarMasks::new(masks, masks.len() / slots.len())) }
}

fn submit<'a, T: Element + bytemuck::Pod>(
    sampler: &mut Sampler,
    logits: &Buffer<T>,
    rows: usize,
    step: impl Into<Step<'a>>,
) -> Ticket {
    let slice = logits.slice();
    sampler.submit(Logits::from_device(&slice, rows, slice.len() / rows).unwrap(), step).unwrap()
}

fn seen(sampler: &mut Sampler, ticket: Ticket) -> Vec<Seen> {
    sampler.wait(ticket).unwrap().map(|outcome| Seen::from(&outcome)).collect()
}

fn real_rows(first: usize, rows: usize, width: usize) -> Vec<f32> {
    (first..first + rows).flat_map(|row| common::real_row_of_width(row % common::REAL_ROWS, width)).collect()
}

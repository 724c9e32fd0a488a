//! `replay`: samples recorded rows in batches, without a model.

mod case;

use std::collections::HashMap;
use std::path::PathBuf;

use logitguard::limits::MAX_RANKS;
use logitguard::shards::Threads;
use logitguard::{Edit, GrammarMasks, Outcome, Sampler, SamplerConfig, SamplingParams, Step, TokenId};
use serde::Serialize;
use serde_json::Value;

use crate::failure::{Exit, Failure, LineError, Status};
use crate::jsonl::{self, Lines};
use crate::misplaced::Misplaced;
use crate::setup::SamplerArgs;
use case::{Case, CaseReader, Shape, own_part};

/// Cases that are read at a time, to be sorted into steps by their shape.
const WINDOW: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines of cases ("-" is standard input)
    file: PathBuf,
    /// Split each row evenly over this many ranks, which are threads; the output is the same
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    shards: Option<u16>,
    #[command(flatten)]
    sampler: SamplerArgs,
}

#[derive(Clone, Default, Serialize)]
struct OutputLine {
    name: Value,
    token: Option<TokenId>,
    nan_count: usize,
    top_logprobs: Vec<(TokenId, f32)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_logprobs: Option<Vec<(TokenId, f32)>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kept: Option<Vec<TokenId>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    corrupt_ranks: Vec<usize>,
    error: Option<LineError>,
    #[serde(skip)]
    number: usize,
}

pub fn run(args: &Args) -> Exit {
    // A bad flag is bad usage, not a fault of each case.
    Sampler::new(
        args.sampler.backend(),
        args.sampler.configure(SamplerConfig::new(1)).with_zero_token_ids([]),
    )?;
    let (lines, mut reader) = (Lines::read(&args.file)?, CaseReader::new(&args.file));
    let (mut lines, mut status) = (lines.objects().peekable(), Status::AllWell);
    let mut misplaced = Misplaced::new(SamplingParams::keys().map(|(name, _)| name));
    while lines.peek().is_some() {
        let mut outputs = Vec::new();
        let mut by_shape: HashMap<Shape, Vec<(usize, Case)>> = HashMap::new();
        for (number, line) in lines.by_ref().take(WINDOW.max(args.sampler.max_batch())) {
            let line = line.inspect(|line| misplaced.warn(number, line));
            let name = line.as_ref().ok().and_then(|line| line.get("name")).cloned().unwrap_or_default();
            let mut output = OutputLine { name, number, ..OutputLine::default() };
            match line.and_then(|line| reader.read(line).map_err(LineError::refused)) {
                Ok((shape, case)) => by_shape.entry(shape).or_default().push((outputs.len(), case)),
                Err(error) => output.error = Some(error),
            }
            outputs.push(output);
        }
        for (shape, cases) in by_shape {
            match args.shards {
                None => sample((&args.sampler, None), &shape, &cases, &mut outputs)?,
                Some(ranks) => sample_in_shards((&args.sampler, ranks.into()), &shape, &cases, &mut outputs)?,
            }
        }
        for mut output in outputs {
            if let Some(error) = &mut output.error {
                status = status.max(error.report(output.number));
            }
            jsonl::print(&output)?;
        }
    }
    Ok(status)
}

/// As [`sample`], on a thread for each rank. The outputs are rank 0's.
fn sample_in_shards(
    (args, ranks): (&SamplerArgs, usize),
    shape: &Shape,
    cases: &[(usize, Case)],
    outputs: &mut [OutputLine],
) -> Result<(), Failure> {
    std::thread::scope(|scope| {
        let mut group = Threads::group(ranks);
        for threads in group.drain(1..) {
            let mut unused = vec![OutputLine::default(); outputs.len()];
            // If a rank fails alone, it leaves the group, and rank 0 fails too.
            std::thread::Builder::new()
                .spawn_scoped(scope, move || _ = sample((args, Some(threads)), shape, cases, &mut unused))
                .map_err(logitguard::Error::Thread)?;
        }
        sample((args, group.pop()), shape, cases, outputs)
    })
}

/// Samples cases of one shape. Each comes with the index of its output.
fn sample(
    (args, rank): (&SamplerArgs, Option<Threads>),
    shape: &Shape,
    cases: &[(usize, Case)],
    outputs: &mut [OutputLine],
) -> Result<(), Failure> {
    let mut sampler = match shape.sampler(args, rank) {
        Ok(sampler) => sampler,
        Err(error) => {
            cases.iter().for_each(|&(index, _)| outputs[index].error = Some(LineError::refused(&error)));
            return Ok(());
        }
    };
    for batch in cases.chunks(args.max_batch()) {
        let (mut slots, mut indices, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        let (stride, mut words, mut masked) = (shape.width.div_ceil(32), Vec::new(), Vec::new());
        let (mut raw_rows, mut edits, mut redraws) = (Vec::new(), Vec::new(), Vec::new());
        for (index, case) in batch {
            match case.admit(&mut sampler) {
                Ok(slot) => {
                    if let Some(mask) = &case.grammar_mask {
                        words.extend(mask.iter().copied().chain(std::iter::repeat(0)).take(stride));
                        masked.push(slots.len());
                    }
                    edits.extend(case.edits.iter().map(|&(id, delta)| Edit::new(slots.len(), id, delta)));
                    redraws.push(case.redraws);
                    raw_rows.extend_from_slice(&case.raw_row);
                    slots.push(slot);
                    indices.push(*index);
                    rows.extend_from_slice(&case.row);
                }
                Err(error) => outputs[*index].error = Some(LineError::refused(error)),
            }
        }
        let step = Step::new(&slots).with_masks(GrammarMasks::new(&words, stride).for_rows(&masked));
        let step = step.with_edits(&edits).with_redraws(&redraws);
        let ids = sampler.shard();
        let logits = |bytes, dtype| own_part(bytes, dtype, slots.len(), shape.width, &ids);
        let ticket = match shape.raw_dtype {
            Some(raw) => {
                sampler.submit_processed(logits(&raw_rows, raw)?, logits(&rows, shape.dtype)?, step)?
            }
            None => sampler.submit(logits(&rows, shape.dtype)?, step)?,
        };
        for (outcome, index) in sampler.wait(ticket)?.zip(indices) {
            outputs[index].fill(&outcome, sampler.release(outcome.slot())?.params());
        }
    }
    Ok(())
}

impl OutputLine {
    fn fill(&mut self, outcome: &Outcome, params: &SamplingParams) {
        (self.nan_count, self.corrupt_ranks) =
            (outcome.nan_count(), outcome.corrupt_ranks().iter().collect());
        match outcome.tokens() {
            Err(fault) => self.error = Some(fault.into()),
            Ok([]) => self.error = Some(LineError::refused("output_token_ids already reaches max_tokens")),
            Ok([token, ..]) => {
                self.token = Some(*token);
                self.top_logprobs =
                    outcome.logprobs().first().map_or(Vec::new(), |logprobs| logprobs.top().to_vec());
                let Some(details) = outcome.details().first() else { return };
                (self.entropy, self.kept) = (details.entropy(), details.kept().map(<[_]>::to_vec));
                self.token_logprobs =
                    (!params.logprob_token_ids().is_empty()).then(|| details.token_logprobs().to_vec());
            }
        }
    }
}

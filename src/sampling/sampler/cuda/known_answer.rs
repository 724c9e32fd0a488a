//! The check that a new sampler makes of its device: a short step, which must equal the CPU's.

use crate::backend::logprobs::Logprobs;
use crate::base::arith::philox::random_word;
use crate::base::{Error, Result, TokenId};
use crate::cuda::Stream;
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::end::End;
use crate::rules::params::{LogprobsMode, SamplingParams};
use crate::sampling::sampler::Sampler;

/// Odd, so that rows are misaligned, and enough for two blocks to share the weighing of one.
const VOCAB_SIZE: usize = 2101;

type Answer = (Vec<TokenId>, Vec<Logprobs>, Option<End>);

pub(super) fn check(stream: &Stream) -> Result<()> {
    let config = SamplerConfig::new(VOCAB_SIZE).with_max_slots(4).with_max_rows(4);
    let expected = answers(Sampler::cpu(config.clone())?)?;
    let actual = answers(Sampler::cuda_unchecked(config, stream)?)?;
    match expected.iter().zip(&actual).find(|(expected, actual)| expected != actual) {
        None => Ok(()),
        Some((expected, actual)) => {
            let cause = format_args!("the device gave {actual:?} where the CPU gave {expected:?}");
            Err(Error::device("checking a known answer", cause))
        }
    }
}

fn answers(mut sampler: Sampler) -> Result<Vec<Answer>> {
    let seeded = SamplingParams::new().with_seed(0x1234_5678_9abc_def0).with_logprobs(3);
    let processed = seeded.clone().with_logprobs_mode(LogprobsMode::Processed);
    let requests = [
        seeded.with_max_tokens(1),
        processed.with_temperature(1.7).with_top_k(40).with_top_p(0.9).with_repetition_penalty(1.3),
        SamplingParams::greedy(),
        SamplingParams::greedy(),
    ];
    let prompt: Vec<TokenId> = (0..VOCAB_SIZE as u32).step_by(3).collect();
    let slots = requests.iter().map(|params| sampler.admit(params, &prompt)).collect::<Result<Vec<_>>>()?;
    let mut logits: Vec<f32> =
        (0..4 * VOCAB_SIZE as u32).map(|id| (random_word(1, id, 0) >> 40) as f32 / 2e6 - 4.0).collect();
    logits[4 * VOCAB_SIZE - 1] = f32::NAN;
    let ticket = sampler.submit(Logits::new(&logits, VOCAB_SIZE)?, &slots)?;
    let outcomes = sampler.wait(ticket)?;
    Ok(outcomes.map(|it| (it.tokens_despite_fault().to_vec(), it.logprobs().to_vec(), it.end())).collect())
}

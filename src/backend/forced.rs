//! A row whose token is forced. It is judged and described like any other, but nothing is drawn from it.

use super::row::{Outputs, RowInput, RowWorker, Sampled};
use crate::base::TokenId;
use crate::rules::params::LogprobsMode;
use crate::rules::wanted::Wanted;

#[cold]
pub(super) fn sample(
    worker: &mut dyn RowWorker,
    input: &RowInput<'_>,
    token: TokenId,
    out: Outputs<'_>,
) -> Sampled {
    let (wanted, Outputs { logprobs, details }) = (input.wanted, out);
    let of_raw_row = match wanted.mode {
        LogprobsMode::Raw => Wanted { kept: None, ..wanted },
        LogprobsMode::Processed => Wanted { entropy: wanted.entropy, ..Wanted::default() },
    };
    let plain = RowInput::greedy(input.row, input.nan_policy);
    let scored = RowInput { raw: input.raw, scored: Some(token), wanted: of_raw_row, ..plain };
    let sampled = worker.sample(&scored, Outputs { logprobs, details });
    if sampled.1.is_ok() {
        describe(token, &wanted, Outputs { logprobs, details });
    }
    sampled
}

/// Adds what does not depend on the row. What the token was drawn from is that one token.
pub(super) fn describe(token: TokenId, wanted: &Wanted<'_>, Outputs { logprobs, details }: Outputs<'_>) {
    details.kept.extend(wanted.kept.map(|_| token));
    if wanted.mode == LogprobsMode::Processed {
        (logprobs.logprob, logprobs.rank) = (0.0, 1);
        logprobs.top.extend(wanted.top.filter(|&top| top > 0).map(|_| (token, 0.0)));
        details
            .token_logprobs
            .extend(wanted.token_ids.iter().filter(|&&id| id == token).map(|_| (token, 0.0)));
    }
}

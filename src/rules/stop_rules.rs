//! The token-level stop rules, in their order of precedence.
//!
//! Each looks at a bounded suffix of the history and keeps no state, so the cost of a token does
//! not grow with the output, and a rollback, a fork or a pause cannot leave a rule out of date.

use super::config::SamplerConfig;
use super::end::{End, Fault, Finish};
use super::params::{RepetitionDetection, StopScope, StopWord};
use super::state::RequestState;
use crate::base::TokenId;

/// How the request ends at `token`, which is the last of its history.
pub(super) fn check(state: &RequestState, token: TokenId, config: &SamplerConfig) -> Option<End> {
    let (params, output) = (&state.params, state.output());
    let past_min_tokens = output.len() > params.min_tokens();

    if !params.ignore_eos() && config.eos_token_ids().contains(&token) {
        return Some(End::Finish(Finish::Eos));
    }
    if params.stop_token_ids().contains(&token) {
        return Some(End::Finish(Finish::StopToken(token)));
    }
    if past_min_tokens
        && !params.ignore_eos()
        && let Some(index) = params.stop_words().iter().position(|word| ends_in_word(state, token, word))
    {
        return Some(End::Finish(Finish::StopWord(index)));
    }
    let run_length = config.degenerate_tokens().run_length();
    if config.guarded_ids(params.ignore_eos()).contains(&token) && ends_in_copies(output, 1, run_length) {
        return Some(End::Fault(Fault::DegenerateRun { token_id: token, run_length }));
    }
    if past_min_tokens && params.repetition_detection().is_some_and(|rule| ends_in_loop(output, rule)) {
        return Some(End::Finish(Finish::Repetition));
    }
    (state.room(config) == 0).then_some(End::Finish(Finish::Length))
}

fn ends_in_word(state: &RequestState, token: TokenId, word: &StopWord) -> bool {
    let history = match word.scope() {
        StopScope::Spanning => &state.tokens,
        StopScope::GeneratedOnly => state.output(),
    };
    word.token_ids().last() == Some(&token) && history.ends_with(word.token_ids())
}

fn ends_in_loop(output: &[TokenId], rule: RepetitionDetection) -> bool {
    rule.pattern_sizes().any(|size| ends_in_copies(output, size, rule.min_count()))
}

/// Whether `tokens` ends in `count` copies of a pattern of `size` tokens.
fn ends_in_copies(tokens: &[TokenId], size: usize, count: usize) -> bool {
    let Some(start) = tokens.len().checked_sub(size * count) else { return false };
    let tail = &tokens[start..];
    // It repeats every `size` tokens exactly if it equals itself shifted by `size`.
    tail[size..] == tail[..tail.len() - size]
}

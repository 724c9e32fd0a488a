//! The token-level stop rules, in their order of precedence.
//!
//! Each looks at a bounded suffix of the history, so the cost of a token does not grow with the output. Only
//! loop detection keeps counters (`loops.rs`), and they follow from the tokens too. So a rollback, a fork or a
//! pause cannot leave a rule out of date.

use super::config::SamplerConfig;
use super::end::{End, Fault, Finish};
use super::params::{StopScope, StopWord};
use super::state::RequestState;
use crate::base::TokenId;

/// How the request ends at `token`, which is the last of its history.
pub(super) fn check(
    state: &RequestState,
    token: TokenId,
    in_loop: bool,
    config: &SamplerConfig,
) -> Option<End> {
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
    if config.guarded_ids(params.ignore_eos()).contains(&token) && ends_in_run(output, token, run_length) {
        return Some(End::Fault(Fault::DegenerateRun { token_id: token, run_length }));
    }
    if past_min_tokens && in_loop {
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

fn ends_in_run(output: &[TokenId], token: TokenId, length: usize) -> bool {
    output.iter().rev().take(length).take_while(|&&id| id == token).count() == length
}

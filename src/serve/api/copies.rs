//! Limits the data that is copied for each sequence of a request. A request may have 128 sequences, so
//! a body within the size limit could otherwise take gigabytes of memory.

use super::fields::invalid;
use super::sampling::Sampling;
use crate::generating::engine::Request;
use crate::rules::params::StopWord;
use crate::serve::Server;
use crate::wire::Failure;

/// One logprob in a reply takes about as much memory as this many entries of a list.
const LOGPROB_ENTRIES: usize = 16;

/// Every sequence has its own stop rules, masks and biases.
pub(super) fn check_lists(server: &Server, sampling: &Sampling, sequences: usize) -> Result<(), Failure> {
    let params = &sampling.params;
    let words = (sampling.stop.iter().map(String::len))
        .chain(params.bad_words().iter().map(Vec::len))
        .chain(params.stop_words().iter().map(StopWord::token_ids).map(<[_]>::len));
    let entries = words.map(|len| len + 1).sum::<usize>()
        + params.allowed_token_ids().map_or(0, <[_]>::len)
        + params.stop_token_ids().len()
        + params.logit_bias().len();
    check("the stop strings and lists of tokens", entries, sequences, server.max_body_bytes)
}

/// On Completions, every choice repeats the logprobs of its prompt.
pub(super) fn check_prompt_logprobs(server: &Server, requests: &[Request]) -> Result<(), Failure> {
    let logprobs = |request: &Request| match request.prompt_logprobs() {
        Some(top) => request.prompt().len().saturating_mul(top.saturating_add(1)),
        None => 0,
    };
    let entries = requests.iter().map(logprobs).fold(0, usize::saturating_add);
    check("the prompt's logprobs", entries, requests[0].n(), server.max_body_bytes / LOGPROB_ENTRIES)
}

/// The first copy is free, so that this never refuses a single sequence.
fn check(what: &str, entries: usize, copies: usize, limit: usize) -> Result<(), Failure> {
    if entries.saturating_mul(copies - 1) <= limit {
        return Ok(());
    }
    let most = 1 + limit / entries;
    let cause = format_args!(
        "got {copies} sequences that each repeat {what} ({entries} entries), expected at most {most}"
    );
    Err(invalid("n", cause))
}

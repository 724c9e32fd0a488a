//! The output of one sequence: stop strings, and what may be streamed when.
//!
//! What has been streamed cannot be taken back. So text that may be the start of a stop is held back until
//! later tokens settle it, and so are trailing copies of a guarded id, which may grow into a degenerate run.

use std::sync::Arc;

use super::{Choice, Delta, Request, RequestError, RequestId};
use crate::backend::details::Details;
use crate::backend::logprobs::Logprobs;
use crate::backend::witness::Witness;
use crate::base::limits::MAX_WORD_TOKENS;
use crate::base::{Error, Result, TokenId};
use crate::generating::text::beginnings::Beginnings;
use crate::generating::text::{Detokenizer, StopStrings, Vocabulary};
use crate::rules::config::SamplerConfig;
use crate::rules::end::{End, Finish};
use crate::rules::params::{StopScope, StopWord};
use crate::sampling::sampler::Outcome;

#[derive(Clone)]
pub(super) struct Stream {
    detokenizer: Detokenizer,
    /// The stop words of each scope, followed here only to hold back their text. The sampler matches them.
    words: [Beginnings<TokenId>; 2],
    stop_words: Arc<[StopWord]>,
    guarded_ids: Vec<TokenId>,
    /// Copies of one guarded id at the end of the output.
    run: usize,
    token_ids: Vec<TokenId>,
    logprobs: Vec<Logprobs>,
    details: Vec<Details>,
    /// For a sequence that will be audited: those of any scored prompt tokens, and of the output.
    pub witnesses: Option<Vec<Witness>>,
    /// Whether its one token is no part of the answer.
    pub prompt_only: bool,
    /// The text that has been streamed.
    text: String,
    streamed_tokens: usize,
    nan_count: u64,
    corrupted: bool,
    finish: Option<Finish>,
}

impl Stream {
    pub fn new(
        request: &Request,
        vocabulary: Option<&Arc<Vocabulary>>,
        config: &SamplerConfig,
    ) -> Result<Self> {
        if vocabulary.is_none() && !request.stop.is_empty() {
            return Err(Error::invalid("stop", "stop strings", "none, as the engine has no vocabulary"));
        }
        let params = &request.params;
        let detokenizer = Detokenizer::new(vocabulary.cloned().unwrap_or_default())
            .with_stops(StopStrings::new(&request.stop)?)
            .with_include_stop_str_in_output(request.include_stop_str_in_output())
            .with_skip_special_tokens(request.skip_special_tokens())
            .with_min_tokens(params.min_tokens())
            .with_prompt(&request.prompt, request.echo());
        let beginnings = |scope| {
            let words =
                params.stop_words().iter().filter(|word| word.scope() == scope && !params.ignore_eos());
            Beginnings::new(words.map(|word| word.token_ids().into()))
        };
        let mut spanning = beginnings(StopScope::Spanning);
        let tail = &request.prompt[request.prompt.len().saturating_sub(MAX_WORD_TOKENS)..];
        tail.iter().for_each(|&token| spanning.push(token));
        Ok(Self {
            detokenizer,
            words: [spanning, beginnings(StopScope::GeneratedOnly)],
            stop_words: params.shared_stop_words(),
            guarded_ids: config.guarded_ids(params.ignore_eos()).to_vec(),
            run: 0,
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            details: Vec::new(),
            witnesses: None,
            prompt_only: request.prompt_only(),
            text: String::new(),
            streamed_tokens: 0,
            nan_count: 0,
            corrupted: false,
            finish: None,
        })
    }

    pub fn generated(&self) -> usize {
        self.token_ids.len()
    }

    /// Notes a corrupt row that the request goes on past.
    pub fn note_corruption(&mut self, nan_count: usize) {
        self.nan_count += nan_count as u64;
        self.corrupted = true;
    }

    /// Takes in an outcome, token by token. A stop string loses to the token-level stops on the same
    /// token, and wins over everything else on that token or after it.
    pub fn take_in(&mut self, outcome: &Outcome) -> Result<(), RequestError> {
        let tokens = outcome.tokens_despite_fault();
        let stop_tokens = match outcome.finish() {
            Some(Finish::Eos | Finish::StopToken(_)) => Some(1),
            Some(Finish::StopWord(index)) => Some(self.stop_words[index].token_ids().len()),
            _ => None,
        };
        for (index, &token) in tokens.iter().enumerate() {
            // Row by row, since the sampler also judges the draft rows past a stop string.
            if let Some(nan_count) = outcome.corruption_at(index) {
                self.note_corruption(nan_count);
            }
            let repeats = if self.token_ids.last() == Some(&token) { self.run } else { 0 };
            self.run = if self.guarded_ids.contains(&token) { repeats + 1 } else { 0 };
            self.words.iter_mut().for_each(|word| word.push(token));
            self.token_ids.push(token);
            self.logprobs.extend(outcome.logprobs().get(index).cloned());
            self.witnesses.iter_mut().for_each(|all| all.extend(outcome.witnesses().get(index)));
            self.details.extend(outcome.details().get(index).cloned());
            if self.prompt_only {
                (self.streamed_tokens, self.finish) = (1, Some(Finish::Length));
                return Ok(());
            }
            if let Some(matched) = stop_tokens.filter(|_| index + 1 == tokens.len()) {
                self.detokenizer.push_stop_token(token, matched);
            } else if let Some(stop) = self.detokenizer.push(token) {
                self.finish = Some(Finish::StopString(stop));
                return Ok(());
            }
        }
        match outcome.end() {
            Some(End::Fault(fault)) => return Err(fault.into()),
            Some(End::Finish(finish)) => self.finish = Some(finish),
            None => {}
        }
        Ok(())
    }

    /// What has been settled since the last delta, if anything has.
    pub fn delta(&mut self, id: RequestId, index: usize) -> Option<Delta> {
        let (held, text) = match self.finish {
            Some(_) => (0, self.detokenizer.finish()),
            None => {
                let in_word = self.words.iter().map(|words| words.tail().len()).max().unwrap_or(0);
                (self.run, self.detokenizer.read_holding(self.run.max(in_word)))
            }
        };
        let new = self.streamed_tokens..self.token_ids.len() - held;
        self.streamed_tokens = new.end;
        self.text.push_str(&text);
        (!new.is_empty() || !text.is_empty() || self.finish.is_some()).then(|| Delta {
            id,
            index,
            token_ids: self.token_ids[new.clone()].to_vec(),
            logprobs: self.logprobs.get(new.clone()).unwrap_or_default().to_vec(),
            details: self.details.get(new).unwrap_or_default().to_vec(),
            text,
            finish: self.finish,
        })
    }

    /// The whole output and any witnesses, after the delta that carried `finish`.
    pub fn into_choice(self, finish: Finish) -> (Choice, Vec<Witness>) {
        let Self { token_ids, text, logprobs, details, nan_count, corrupted, witnesses, .. } = self;
        (
            Choice { token_ids, text, logprobs, details, finish, nan_count, corrupted },
            witnesses.unwrap_or_default(),
        )
    }
}

//! An admitted request: its history, and the rules that follow from its parameters.

use super::config::SamplerConfig;
use super::end::{End, Fault, Finish};
use super::filters::Filter;
use super::loops::Loops;
use super::penalties::Penalties;
use super::state::RequestState;
use super::{masks, stop_rules};
use crate::base::arith::philox::random_word;
use crate::base::{Error, Result, TokenId, check_ids, in_default_mode};

/// Output tokens for which admission makes room, so that steps need not allocate. Longer outputs
/// double their buffers.
pub(crate) const RESERVED_OUTPUT: usize = 8192;

pub(crate) struct Request {
    pub state: RequestState,
    pub filter: Filter,
    pub penalties: Option<Penalties>,
    /// `allowed_token_ids` as a bit set.
    pub allowed: Option<Vec<u64>>,
    pub loops: Loops,
}

impl Request {
    pub fn new(mut state: RequestState, config: &SamplerConfig) -> Result<Self> {
        state.params.validate(config)?;
        config.check_prompt(state.prompt())?;
        check_ids("output", state.output(), config.vocab_size())?;
        if state.tokens.len() > config.max_seq_len() {
            let expected = format_args!("at most max_seq_len ({})", config.max_seq_len());
            return Err(Error::invalid("history", format_args!("{} tokens", state.tokens.len()), expected));
        }
        let room = state.room(config);
        if room == 0 {
            state.end.get_or_insert(End::Finish(Finish::Length));
        }
        let reserved = room.min(RESERVED_OUTPUT);
        state.tokens.reserve(reserved);
        Ok(in_default_mode(|| Self {
            filter: Filter::new(&state.params, config.vocab_size()),
            penalties: Penalties::new(&state, config.vocab_size(), reserved),
            allowed: state.params.allowed_token_ids().map(|ids| masks::bit_set(ids, config.vocab_size())),
            loops: Loops::new(state.params.repetition_detection(), state.output()),
            state,
        }))
    }

    /// The random word for the next token.
    pub fn random_word(&self) -> u64 {
        random_word(self.state.seed(), self.state.output().len() as u32, self.state.child_index)
    }

    /// Adds a generated token to a running request, and applies the stop rules to it.
    pub fn push(&mut self, token: TokenId, config: &SamplerConfig) {
        self.state.tokens.push(token);
        if let Some(penalties) = &mut self.penalties {
            penalties.count(token);
        }
        let in_loop = self.loops.push(self.state.output());
        self.state.end = stop_rules::check(&self.state, token, in_loop, config);
    }

    /// Ends the request with the first `tokens` of its history. The panic may have come half way through
    /// [`push`](Self::push), so all that follows from the history is worked out again.
    pub fn fail_after_panic(&mut self, tokens: usize, config: &SamplerConfig) {
        self.state.tokens.truncate(tokens);
        self.state.end = Some(End::Fault(Fault::Internal));
        if let Ok(request) = Self::new(self.state.clone(), config) {
            *self = request;
        }
    }

    /// Keeps the first `len` generated tokens. Dropping the last token also undoes the request's end, unless
    /// a history that was resumed past its length limit still leaves no room.
    pub fn truncate(&mut self, len: usize, config: &SamplerConfig) {
        if len >= self.state.output().len() {
            return;
        }
        for token in self.state.tokens.drain(self.state.prompt_len + len..) {
            if let Some(penalties) = &mut self.penalties {
                penalties.uncount(token);
            }
        }
        self.loops.recount(self.state.output());
        self.state.end = (self.state.room(config) == 0).then_some(End::Finish(Finish::Length));
    }
}

//! An admitted request: its history, and the rules that follow from its parameters.

use super::config::SamplerConfig;
use super::end::{End, Fault, Finish};
use super::filters::Filter;
use super::loops::Loops;
use super::params::SamplingParams;
use super::penalties::Penalties;
use super::repeats::Repeats;
use super::state::RequestState;
use super::thinking::Thinking;
use super::{masks, stop_rules};
use crate::base::arith::philox::{coin, redrawn_word};
use crate::base::limits::{MAX_MARKER_TOKENS, MAX_RUN_LENGTH, MAX_WORD_TOKENS};
use crate::base::{Error, Result, TokenId, check_ids, in_default_mode};

/// Output tokens for which admission makes room, so that steps need not allocate. Longer outputs
/// double their buffers.
pub(crate) const RESERVED_OUTPUT: usize = 8192;

/// A hash of a few logits of a row. Its lowest bit says whether they vary enough to tell the row from any other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn new(hash: u64, is_telling: bool) -> Self {
        Self(hash << 1 | u64::from(is_telling))
    }

    pub fn is_telling(self) -> bool {
        self.0 & 1 == 1
    }
}

pub(crate) struct Request {
    pub state: RequestState,
    pub filter: Filter,
    pub penalties: Option<Box<Penalties>>,
    /// The tokens that the parameters allow, as a bit set.
    pub allowed: Option<Vec<u64>>,
    pub loops: Loops,
    pub repeats: Option<Repeats>,
    pub thinking: Option<Box<Thinking>>,
    /// Generated tokens that the state leaves out. Only a request [for one token](Self::for_one_token) has any.
    pub skipped: usize,
    /// Of the raw row that gave the last token, if it was probed and the history has not been edited since.
    pub last_fingerprint: Fingerprint,
}

impl Request {
    pub fn new(mut state: RequestState, config: &SamplerConfig) -> Result<Self> {
        state.params.validate(config)?;
        config.check_prompt(state.prompt())?;
        check_ids("output", state.output(), config.vocab_size())?;
        if state.tokens.len() > config.max_seq_len() {
            let expected = format!("at most max_seq_len ({})", config.max_seq_len());
            return Err(Error::invalid("history", format_args!("{} tokens", state.tokens.len()), expected));
        }
        let room = state.room(config);
        if room == 0 {
            state.end.get_or_insert(End::Finish(Finish::Length));
        }
        let reserved = room.min(RESERVED_OUTPUT);
        state.tokens.reserve(reserved);
        let penalties = in_default_mode(|| Penalties::sliding(&state, config.vocab_size(), reserved))?;
        Ok(Self::with_penalties(state, penalties, config))
    }

    fn with_penalties(state: RequestState, penalties: Option<Penalties>, config: &SamplerConfig) -> Self {
        in_default_mode(|| Self {
            filter: Filter::new(&state.params, config.vocab_size()),
            penalties: penalties.map(Box::new),
            allowed: masks::allowed_set(&state.params, config.vocab_size()),
            loops: Loops::new(state.params.repetition_detection(), state.output()),
            repeats: Repeats::new(&state.params, &state.tokens),
            thinking: (state.params.needs_markers().and(config.thinking_markers()))
                .map(|markers| Box::new(Thinking::new(&state, markers, config.vocab_size()))),
            skipped: 0,
            last_fingerprint: Fingerprint::default(),
            state,
        })
    }

    /// A request that will draw only the token after `position` generated ones, which `history` ends in.
    ///
    /// Apart from the penalties, most rules look only at the last tokens. So the state gets only those, and its
    /// limits on length are lowered by what it leaves out.
    pub fn for_one_token(
        params: &SamplingParams,
        history: &[TokenId],
        position: usize,
        config: &SamplerConfig,
    ) -> Result<Self> {
        params.validate(config)?;
        let (prompt, output) = history.split_at(history.len().saturating_sub(position));
        config.check_prompt_len(prompt.len())?;
        let penalties = in_default_mode(|| Penalties::new(params, (prompt, output), config.vocab_size(), 1))?;

        let rule = params.repetition_detection().unwrap_or_default();
        let seen = (rule.pattern_sizes().end() * rule.min_count()).max(MAX_WORD_TOKENS).max(MAX_RUN_LENGTH);
        let seen = seen.max(in_default_mode(|| Repeats::reach(params)).saturating_add(MAX_MARKER_TOKENS));
        // An incident must hold the whole history, and a thinking block may have begun anywhere.
        let is_whole = config.keep_faulted_rows() || params.needs_markers().is_some();
        let tail = if is_whole { history } else { &history[history.len().saturating_sub(seen)..] };
        // The first test runs on vectors.
        if tail.iter().fold(false, |past, &id| past | (id >= config.vocab_size() as u32)) {
            check_ids("the history", tail, config.vocab_size())?;
        }
        let skipped = position - output.len().min(tail.len());
        let most = params.max_tokens().unwrap_or(usize::MAX).min(config.max_seq_len() - prompt.len());
        let lowered = (params.clone().with_max_tokens(most.saturating_sub(skipped)))
            .with_min_tokens(params.min_tokens().min(most).saturating_sub(skipped));

        let mut state = RequestState::new(lowered, &[]);
        state.tokens.reserve_exact(tail.len() + 1);
        state.tokens.extend_from_slice(tail);
        state.prompt_len = tail.len().saturating_sub(output.len());
        state.end = (position >= most).then_some(End::Finish(Finish::Length));
        Ok(Self { skipped, ..Self::with_penalties(state, penalties, config) })
    }

    fn position(&self) -> u32 {
        (self.skipped + self.state.output().len()) as u32
    }

    /// The random word for the next token.
    pub fn random_word(&self, redraws: u32) -> u64 {
        redrawn_word(self.state.seed(), self.position(), redraws, self.state.child_index)
    }

    /// XTC's coin for the next token.
    pub fn coin(&self) -> u32 {
        coin(self.state.seed(), self.position(), self.state.child_index)
    }

    /// The filter for the next token.
    pub fn current_filter(&self) -> &Filter {
        self.thinking.as_ref().filter(|it| it.block_start().is_some()).map_or(&self.filter, |it| &it.filter)
    }

    /// The next token, if a thinking block is being closed.
    pub fn forced(&self, config: &SamplerConfig) -> Option<TokenId> {
        self.thinking.as_ref()?.forced(&self.state.tokens, config.thinking_markers()?)
    }

    /// Adds tokens that were chosen elsewhere, up to the first that ends the request.
    pub fn append(&mut self, tokens: &[TokenId], config: &SamplerConfig) {
        for &token in tokens {
            if self.state.end.is_some() {
                break;
            }
            self.push(token, config);
        }
    }

    /// Adds a generated token to a running request, and applies the stop rules to it.
    pub fn push(&mut self, token: TokenId, config: &SamplerConfig) {
        self.state.tokens.push(token);
        if let Some(penalties) = &mut self.penalties {
            penalties.push(&self.state);
        }
        if let Some(repeats) = &mut self.repeats {
            repeats.push(&self.state.params, &self.state.tokens);
        }
        let mut in_loop = self.loops.push(self.state.output());
        if let (Some(thinking), Some(markers)) = (&mut self.thinking, config.thinking_markers()) {
            in_loop = thinking.push(&self.state.tokens, in_loop, markers);
        }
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
            if let Some(penalties @ Penalties { window: None, .. }) = self.penalties.as_deref_mut() {
                penalties.uncount(token);
            }
        }
        in_default_mode(|| {
            if self.penalties.as_ref().is_some_and(|penalties| penalties.window.is_some()) {
                let reserved = self.state.room(config).min(RESERVED_OUTPUT);
                let penalties = Penalties::sliding(&self.state, config.vocab_size(), reserved);
                self.penalties = penalties.expect("every id of the history has been checked").map(Box::new);
            }
            self.repeats = Repeats::new(&self.state.params, &self.state.tokens);
        });
        self.loops.recount(self.state.output());
        if let (Some(thinking), Some(markers)) = (&mut self.thinking, config.thinking_markers()) {
            thinking.recount(&self.state, markers);
        }
        self.state.end = (self.state.room(config) == 0).then_some(End::Finish(Finish::Length));
    }
}

impl RequestState {
    /// As [`with_output`](Self::with_output), but stop rules and the guard against degenerate runs judge each
    /// token, as they would in a sampler with `config`. What follows the first match is cut, and
    /// [`end`](Self::end) shows that match.
    ///
    /// ```
    /// # use logitguard::{End, Finish, RequestState, SamplerConfig, SamplingParams};
    /// let config = SamplerConfig::new(8).with_eos_token_ids([7]);
    /// let state = RequestState::new(SamplingParams::new(), &[1]).with_checked_output(&[2, 7, 3], &config)?;
    /// assert_eq!((state.output(), state.end()), (&[2, 7][..], Some(End::Finish(Finish::Eos))));
    /// # Ok::<(), logitguard::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting or a parameter out of range, or an id past the vocabulary;
    /// [`Error::PromptTooLong`].
    pub fn with_checked_output(self, output: &[TokenId], config: &SamplerConfig) -> Result<Self> {
        config.validate()?;
        check_ids("output", output, config.vocab_size())?;
        let mut request = Request::new(self.with_output(&[]), config)?;
        // Nothing is drawn, so no token need be counted.
        request.penalties = None;
        request.append(output, config);
        request.state.tokens.shrink_to_fit();
        Ok(request.state)
    }
}

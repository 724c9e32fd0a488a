//! What a client asks of the engine.

use super::{Grammar, LogitsProcessor};
use crate::base::TokenId;
use crate::rules::params::SamplingParams;

/// A prompt, its sampling parameters, and the options that concern text or several sequences.
///
/// ```
/// # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
/// # use toy::Counting;
/// use logitguard::engine::{Engine, EngineConfig, Request};
/// use logitguard::text::Vocabulary;
/// use logitguard::{Finish, SamplingParams};
///
/// let vocabulary = Vocabulary::new(["a", "b", "c", "d", "e", "f", "g", "</s>"]);
/// let mut engine = Engine::new(Counting::default(), EngineConfig::new().with_vocabulary(vocabulary.into()))?;
/// let handle = engine.submit(Request::new([0], SamplingParams::greedy()).with_stop(["de"]))?;
/// let choice = &engine.wait(&handle)?.choices[0];
/// assert_eq!((choice.text.as_str(), choice.finish), ("bc", Finish::StopString(0)));
/// # Ok::<(), logitguard::BoxError>(())
/// ```
pub struct Request {
    pub(super) prompt: Vec<TokenId>,
    pub(super) params: SamplingParams,
    pub(super) stop: Vec<String>,
    pub(super) grammar: Option<Box<dyn Grammar>>,
    pub(super) processor: Option<LogitsProcessor>,
    n: usize,
    prompt_logprobs: Option<usize>,
    echo: bool,
    prompt_only: bool,
    include_stop_str_in_output: bool,
    skip_special_tokens: bool,
    verify: bool,
}

impl Request {
    /// A request for one sequence that continues `prompt`.
    pub fn new(prompt: impl Into<Vec<TokenId>>, params: SamplingParams) -> Self {
        Self {
            prompt: prompt.into(),
            params,
            stop: Vec::new(),
            grammar: None,
            processor: None,
            n: 1,
            prompt_logprobs: None,
            echo: false,
            prompt_only: false,
            include_stop_str_in_output: false,
            skip_special_tokens: true,
            verify: false,
        }
    }

    settings! {
        /// Sequences to generate. They share the prompt's KV cache, and fail together. Default: 1.
        n, with_n: usize;
        /// Asks for the raw logprob and rank of each token of the prompt but the first, and for this
        /// many of the best tokens at its position. Default: no.
        prompt_logprobs, with_prompt_logprobs: Option<usize> as impl Into<Option<usize>>;
        /// Whether the text begins with the prompt. No stop rule sees it as output. Default: no.
        echo, with_echo: bool;
        /// Whether each sequence ends with the prompt, as [`Finish::Length`](crate::Finish::Length) with no token. That
        /// scores a text, with `prompt_logprobs`. The prompt must still leave room for one token, and the sampling
        /// parameters are ignored. Default: no.
        prompt_only, with_prompt_only: bool;
        /// Whether the text keeps the stop string, stop word or stop token that ended it. Default: no.
        include_stop_str_in_output, with_include_stop_str_in_output: bool;
        /// Whether the text leaves out control tokens. Default: yes.
        skip_special_tokens, with_skip_special_tokens: bool;
        /// Whether each sequence must pass an [audit](crate::runner::Audit) before it counts as finished. That costs a
        /// prefill of its prompt and output. It streams as usual, but its last delta waits for the verdict. Default: no.
        verify, with_verify: bool;
    }

    /// Ends a sequence at the first of these strings in its output.
    #[must_use]
    pub fn with_stop(mut self, stop: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.stop = stop.into_iter().map(Into::into).collect();
        self
    }

    /// Lets `grammar` decide which tokens may come next.
    #[must_use]
    pub fn with_grammar(mut self, grammar: impl Grammar + 'static) -> Self {
        self.grammar = Some(Box::new(grammar));
        self
    }

    /// Has `processor` change the logits before each draw.
    #[must_use]
    pub fn with_processor(mut self, processor: LogitsProcessor) -> Self {
        self.processor = Some(processor);
        self
    }

    getters! {
        /// The prompt.
        ref prompt: &[TokenId];
        /// The sampling parameters.
        ref params: &SamplingParams;
        /// The stop strings.
        ref stop: &[String];
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request")
            .field("prompt_tokens", &self.prompt.len())
            .field("params", &self.params)
            .field("stop", &self.stop)
            .field("n", &self.n)
            .finish_non_exhaustive()
    }
}

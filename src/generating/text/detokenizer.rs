//! Turns one sequence's tokens into text as they come.

use std::cmp::Reverse;
use std::sync::Arc;

use super::hidden_stops::{Found, HiddenStops};
use super::{StopStrings, Vocabulary};
use crate::base::TokenId;

/// Turns tokens into a stream of valid UTF-8 that never has to be taken back.
///
/// An unfinished character and the possible start of a stop string are held back until later tokens
/// settle them, so the pieces join up to the same text however often it is read. Bytes that are not
/// UTF-8 become U+FFFD.
///
/// ```
/// use logitguard::text::{Detokenizer, StopStrings, Vocabulary};
///
/// let vocabulary = Vocabulary::new(["Hi ", "Tom", "?"]);
/// let mut text = Detokenizer::new(vocabulary.into()).with_stops(StopStrings::new(["Tom:"])?);
/// text.push(0);
/// text.push(1);
/// assert_eq!(text.read(), "Hi ");
/// text.push(2);
/// assert_eq!(text.finish(), "Tom?");
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Detokenizer {
    vocabulary: Arc<Vocabulary>,
    stops: StopStrings,
    hidden_stops: HiddenStops,
    include_stop_str_in_output: bool,
    skip_special_tokens: bool,
    min_tokens: usize,
    /// An echoed prompt, then the output.
    bytes: Vec<u8>,
    /// The length of `bytes` before any token, and after each.
    ends: Vec<usize>,
    /// How much of `bytes` has been given out.
    read: usize,
    /// Whether any text, the prompt's included, has gone by.
    begun: bool,
    stopped: Option<usize>,
}

impl Detokenizer {
    /// Starts a text.
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self {
            vocabulary,
            stops: StopStrings::default(),
            hidden_stops: HiddenStops::default(),
            include_stop_str_in_output: false,
            skip_special_tokens: true,
            min_tokens: 0,
            bytes: Vec::new(),
            ends: vec![0],
            read: 0,
            begun: false,
            stopped: None,
        }
    }

    /// Ends the text at the first of `stops`. Set before any token is pushed. A string may hold the name of
    /// a control token, even if the text leaves those out.
    #[must_use]
    pub fn with_stops(mut self, stops: StopStrings) -> Self {
        (self.hidden_stops, self.stops) = (HiddenStops::new(stops.clone()), stops);
        self
    }

    settings! {
        /// Whether the text keeps the stop string that ended it. Default: no.
        include_stop_str_in_output, with_include_stop_str_in_output: bool;
        /// Whether control tokens are left out. Default: yes.
        skip_special_tokens, with_skip_special_tokens: bool;
        /// A stop string counts only if it ends after this many tokens. Default: 0.
        min_tokens, with_min_tokens: usize;
    }

    /// Says what the output continues, which decides whether a leading space is kept. With `echo`
    /// the text begins with the prompt; stop strings never match in it. This has no effect once a
    /// token has been pushed.
    #[must_use]
    pub fn with_prompt(mut self, prompt: &[TokenId], echo: bool) -> Self {
        if self.ends.len() == 1 {
            for &token in prompt {
                if echo || !self.begun {
                    self.extend(token);
                }
            }
            self.bytes.truncate(if echo { usize::MAX } else { self.read });
            self.ends[0] = self.bytes.len();
        }
        self
    }

    /// Adds a token. If a stop string has ended the text, returns its index; later tokens are ignored.
    pub fn push(&mut self, token: TokenId) -> Option<usize> {
        if self.stopped.is_none() {
            let start = self.bytes.len();
            self.extend(token);
            let (shown, length) = (&self.bytes[start..], self.bytes.len() - self.ends[0]);
            let plain = self.stops.push(shown).map(|found| Found {
                index: found.index(),
                from_end: [found.bytes().start, found.bytes().end].map(|at| length.saturating_sub(at)),
            });
            let is_hidden = self.is_hidden(token);
            let hidden = self
                .hidden_stops
                .push(if is_hidden { self.vocabulary.bytes(token) } else { shown }, is_hidden);
            let first = plain.into_iter().chain(hidden).min_by_key(|it| (Reverse(it.from_end[1]), it.index));
            if let Some(found) = first.filter(|_| self.ends.len() > self.min_tokens) {
                let cut = found.from_end[usize::from(self.include_stop_str_in_output)];
                self.bytes.truncate(self.bytes.len().saturating_sub(cut).max(self.read));
                self.stopped = Some(found.index);
            }
            self.ends.push(self.bytes.len());
        }
        self.stopped
    }

    /// Adds the token at which a token-level rule stopped the request, where `matched` tokens made the match:
    /// 1 for EOS or a stop token, or a stop word's length. Their text is cut like a stop string's, unless it
    /// has been read: hold it back with [`read_holding`](Self::read_holding). Call [`finish`](Self::finish)
    /// next.
    pub fn push_stop_token(&mut self, token: TokenId, matched: usize) {
        if self.stopped.is_some() {
            return;
        }
        if self.include_stop_str_in_output {
            self.extend(token);
        } else {
            self.bytes.truncate(self.ends[self.ends.len().saturating_sub(matched.max(1))].max(self.read));
            self.ends.iter_mut().for_each(|end| *end = self.bytes.len().min(*end));
        }
    }

    pub(crate) fn is_hidden(&self, token: TokenId) -> bool {
        self.skip_special_tokens && self.vocabulary.is_special(token)
    }

    fn extend(&mut self, token: TokenId) {
        if self.is_hidden(token) {
            return;
        }
        let mut bytes = self.vocabulary.bytes(token);
        if !self.begun && !bytes.is_empty() {
            self.begun = true;
            if self.vocabulary.strips_leading_space() {
                bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
            }
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// The text that has been settled since the last read.
    #[must_use = "the text is given only once"]
    pub fn read(&mut self) -> String {
        self.read_holding(0)
    }

    /// As [`read`](Self::read), but also holds back the text of the last `tokens` tokens.
    #[must_use = "the text is given only once"]
    pub fn read_holding(&mut self, tokens: usize) -> String {
        let holds = self.stopped.is_none() && !self.include_stop_str_in_output;
        let held = if holds { self.stops.pending().max(self.hidden_stops.pending()) } else { 0 };
        let end = self.ends[(self.ends.len() - 1).saturating_sub(tokens)]
            .min(self.bytes.len().saturating_sub(held));
        let unread = &self.bytes[self.read..end.max(self.read)];
        self.take(unread.len() - unfinished_character(unread))
    }

    /// All the text that has not been read, for a sequence that has ended well.
    #[must_use = "the text is given only once"]
    pub fn finish(&mut self) -> String {
        self.take(self.bytes.len() - self.read)
    }

    fn take(&mut self, len: usize) -> String {
        self.read += len;
        String::from_utf8_lossy(&self.bytes[self.read - len..self.read]).into_owned()
    }
}

/// How many of the last bytes are the start of a character that more bytes could complete.
fn unfinished_character(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}

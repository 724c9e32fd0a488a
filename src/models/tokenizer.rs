//! From text and conversations to token ids.

use std::path::Path;
use std::sync::Arc;

use super::chat::ChatTemplate;
use super::named_tokens::{self, NamedTokens};
use super::special_tokens::SpecialTokens;
use super::{EncodeError, LoadError, Message, conversation, files, token_bytes};
use crate::base::TokenId;
use crate::base::limits::MAX_VOCAB_SIZE;
use crate::generating::text::Vocabulary;

/// A model's tokenizer and chat template, from
/// [`Checkpoint::load_tokenizer`](super::Checkpoint::load_tokenizer). Clones share their memory.
#[derive(Clone)]
pub struct Tokenizer {
    encoder: Arc<tokenizers::Tokenizer>,
    template: Option<Arc<ChatTemplate>>,
    special: Arc<SpecialTokens>,
    vocabulary: Arc<Vocabulary>,
    trust_special_tokens: bool,
}

impl Tokenizer {
    pub(super) fn load(dir: &Path, encoder: Arc<tokenizers::Tokenizer>) -> Result<Self, LoadError> {
        let vocabulary = Arc::new(token_bytes::vocabulary(&encoder, id_range(&encoder))?);
        let template = ChatTemplate::load(dir)?.map(Arc::new);
        let special = SpecialTokens::new(&encoder, template.iter().flat_map(|it| it.quoted()))
            .map_err(|cause| LoadError::invalid(&dir.join(files::TOKENIZER), cause))?;
        Ok(Self { encoder, template, special: Arc::new(special), vocabulary, trust_special_tokens: false })
    }

    /// Whether the name of a special token in a message becomes that token, as in transformers. It is off
    /// by default, since whoever writes a message could then forge a turn.
    #[must_use]
    pub fn with_trust_special_tokens(mut self, trust: bool) -> Self {
        self.trust_special_tokens = trust;
        self
    }

    /// Encodes a text to be completed, with the special tokens that the tokenizer puts around it.
    ///
    /// # Errors
    /// [`EncodeError::Tokenizer`] if the tokenizer cannot represent the text.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>, EncodeError> {
        self.ids(text, true)
    }

    /// Encodes a conversation by the model's chat template, ready for the assistant's next turn.
    /// Special tokens come only from the template: the name of one in a message is encoded as text,
    /// unless [`with_trust_special_tokens`](Self::with_trust_special_tokens) is set.
    ///
    /// # Errors
    /// [`EncodeError::NoChatTemplate`]; [`EncodeError::ChatTemplate`] if the template is malformed
    /// or refuses the conversation; [`EncodeError::SpecialTokenInMessage`]; and as [`encode`](Self::encode).
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<TokenId>, EncodeError> {
        let template = self.template.as_ref().ok_or(EncodeError::NoChatTemplate)?;
        if self.trust_special_tokens {
            // The template writes the special tokens itself; adding them again would double the BOS.
            return self.ids(&template.render(messages)?, false);
        }
        conversation::encode(&self.encoder, &self.special, template, messages)
    }

    /// The bytes of every token.
    pub fn vocabulary(&self) -> Arc<Vocabulary> {
        Arc::clone(&self.vocabulary)
    }

    pub(crate) fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, EncodeError> {
        match self.encoder.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(cause) => Err(EncodeError::Tokenizer(cause.to_string())),
        }
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.vocabulary.len())
    }
}

/// Reads `tokenizer.json`, if there is one.
pub(super) fn read_encoder(dir: &Path) -> Result<Option<tokenizers::Tokenizer>, LoadError> {
    let path = dir.join(files::TOKENIZER);
    let Some(text) = files::read_optional(&path)? else { return Ok(None) };
    let invalid = |cause| LoadError::invalid(&path, cause);
    // tokenizers panics on some malformed files, so their syntax is checked first.
    serde_json::from_str::<serde::de::IgnoredAny>(&text)
        .map_err(|cause| files::not_json(&path, &text, &cause))?;
    let parse = |text: &str| {
        std::panic::catch_unwind(|| tokenizers::Tokenizer::from_bytes(text))
            .unwrap_or_else(|_| Err("the tokenizers library cannot read it".into()))
            .map_err(invalid)
    };
    let mut encoder = parse(&text)?;
    // The weights need no such file, so a damaged one is for `Tokenizer::load` to report.
    let named = NamedTokens::read(dir).ok();
    if let Some(missing) = named.as_ref().map(|it| it.missing_from(&encoder)).filter(|it| !it.is_empty()) {
        encoder =
            parse(&named_tokens::with_added(&text, &encoder, &missing).map_err(|it| invalid(it.into()))?)?;
        let given = |token: &serde_json::Value| encoder.token_to_id(token["content"].as_str()?);
        if let Some((id, _)) = missing.iter().find(|&(&id, token)| given(token) != Some(id)) {
            let cause = format_args!("token {id} of added_tokens_decoder cannot be given that id");
            return Err(LoadError::invalid(&dir.join(files::TOKENIZER_CONFIG), cause));
        }
    }
    // Settings left over from training would cut or pad a prompt without a word.
    encoder.with_padding(None).with_truncation(None).map_err(invalid)?;
    match id_range(&encoder) {
        1..=MAX_VOCAB_SIZE => Ok(Some(encoder)),
        ids => Err(invalid(format!("it spans {ids} ids, expected 1 to {MAX_VOCAB_SIZE}").into())),
    }
}

/// One past the highest id, which exceeds the count of tokens where ids are skipped.
pub(super) fn id_range(encoder: &tokenizers::Tokenizer) -> usize {
    let added = encoder.get_added_vocabulary().get_added_tokens_decoder().keys().copied();
    encoder.get_vocab(false).into_values().chain(added).max().map_or(0, |id| id as usize + 1)
}

//! The tokens that `tokenizer_config.json` names, which `tokenizer.json` may lack.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::{LoadError, files};
use crate::base::TokenId;

pub(super) struct NamedTokens {
    pub config: Value,
    /// `special_tokens_map.json`.
    older: Value,
}

impl NamedTokens {
    pub fn read(dir: &Path) -> Result<Self, LoadError> {
        let config = files::read_optional_object(&dir.join(files::TOKENIZER_CONFIG))?;
        // Its damage matters only to a template, which reports it.
        Ok(Self {
            config,
            older: files::read_optional_object(&dir.join(files::SPECIAL_TOKENS)).unwrap_or_default(),
        })
    }

    /// The text of the token with a role such as `eos_token`. It is a string, or an object that holds one.
    pub fn text(&self, role: &str) -> Option<&str> {
        [&self.config[role], &self.older[role]]
            .into_iter()
            .find_map(|it| it.as_str().or_else(|| it["content"].as_str()))
    }

    /// The entries of `added_tokens_decoder` that `encoder` lacks. Where the two conflict, `encoder` wins.
    pub fn missing_from(&self, encoder: &tokenizers::Tokenizer) -> BTreeMap<TokenId, &Value> {
        let added = encoder.get_added_vocabulary().get_added_tokens_decoder();
        let listed = self.config["added_tokens_decoder"].as_object().into_iter().flatten();
        let missing = listed.filter_map(|(id, token)| {
            let (id, content) = (id.parse().ok()?, token["content"].as_str().filter(|it| !it.is_empty())?);
            let fits =
                encoder.token_to_id(content).map_or(encoder.id_to_token(id).is_none(), |own| own == id);
            (fits && !added.contains_key(&id)).then_some((id, token))
        });
        missing.collect()
    }
}

/// The `text` of `tokenizer.json`, which gave `encoder`, with `missing` among its added tokens.
pub(super) fn with_added(
    text: &str,
    encoder: &tokenizers::Tokenizer,
    missing: &BTreeMap<TokenId, &Value>,
) -> serde_json::Result<String> {
    let mut file: serde_json::Map<_, _> = serde_json::from_str(text)?;
    let mut added = BTreeMap::new();
    for (&id, token) in encoder.get_added_vocabulary().get_added_tokens_decoder() {
        added.insert(id, serde_json::to_value(token)?);
    }
    for (&id, token) in missing {
        let flag = |name: &str| token[name] == true;
        let normalized = token["normalized"].as_bool().unwrap_or(!flag("special"));
        let token = json!({
            "content": token["content"], "special": flag("special"), "normalized": normalized,
            "single_word": flag("single_word"), "lstrip": flag("lstrip"), "rstrip": flag("rstrip"),
        });
        added.insert(id, token);
    }
    // The library numbers added tokens itself, unless the model's vocabulary gives them their ids.
    let mut vocab = file.get_mut("model").and_then(|model| model.get_mut("vocab")?.as_object_mut());
    for (&id, token) in &mut added {
        token["id"] = id.into();
        if let (Some(vocab), Some(content)) = (&mut vocab, token["content"].as_str()) {
            vocab.insert(content.to_owned(), id.into());
        }
    }
    file.insert("added_tokens".to_owned(), added.into_values().collect());
    serde_json::to_string(&file)
}

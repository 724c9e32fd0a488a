//! Which models declare which degenerate tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::DegenerateTokens;
use crate::base::{Error, Result, TokenId};

type Rule = Arc<dyn Fn(&ConfigFields) -> Result<DegenerateTokens> + Send + Sync>;

/// Declarations of degenerate tokens, keyed on the top-level `model_type` of `config.json`.
///
/// Built in: `deepseek_v41` declares its `pad_token_id` and the last id of its vocabulary, and
/// `kimi_k3` the last id alone. The tokenizer is never asked, as it may name another pad token.
///
/// ```
/// use logitguard::{DegenerateRegistry, DegenerateTokens};
///
/// let mut registry = DegenerateRegistry::new();
/// registry.register("mine", |config| DegenerateTokens::new(config.token_id("pad_token_id")?));
/// let declared = registry.declared(r#"{"model_type": "mine", "pad_token_id": 3}"#)?;
/// assert_eq!(declared.token_ids(), [3]);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone)]
pub struct DegenerateRegistry {
    rules: BTreeMap<String, Rule>,
}

impl DegenerateRegistry {
    /// The built-in declarations.
    pub fn new() -> Self {
        let mut registry = Self { rules: BTreeMap::new() };
        registry.register("deepseek_v41", |config| {
            DegenerateTokens::new(config.token_id("pad_token_id")?.into_iter().chain(config.last_token_id()?))
        });
        registry.register("kimi_k3", |config| DegenerateTokens::new(config.last_token_id()?));
        registry
    }

    /// Adds or replaces the declaration of `model_type`.
    pub fn register(
        &mut self,
        model_type: impl Into<String>,
        rule: impl Fn(&ConfigFields) -> Result<DegenerateTokens> + Send + Sync + 'static,
    ) {
        self.rules.insert(model_type.into(), Arc::new(rule));
    }

    /// What the model with this `config.json` declares: nothing, unless its type is registered.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the text is not a JSON object, or a field that the rule reads is
    /// malformed.
    pub fn declared(&self, config_json: &str) -> Result<DegenerateTokens> {
        let fields = serde_json::from_str(config_json.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::invalid("config.json", error, "a JSON object"))?;
        let config = ConfigFields(Value::Object(fields));
        let rule = config.0["model_type"].as_str().and_then(|model_type| self.rules.get(model_type));
        rule.map_or_else(|| Ok(DegenerateTokens::default()), |rule| rule(&config))
    }
}

impl Default for DegenerateRegistry {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for DegenerateRegistry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.rules.keys()).finish()
    }
}

/// A model's `config.json`. A field is looked up in `text_config` first, then at the top.
#[derive(Debug)]
pub struct ConfigFields(Value);

impl ConfigFields {
    /// The id in `field`. A field that is missing, null or negative holds none.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it holds anything but a 32-bit whole number.
    pub fn token_id(&self, field: &str) -> Result<Option<TokenId>> {
        let places = [&self.0["text_config"][field], &self.0[field]];
        let Some(value) = places.into_iter().find(|value| !value.is_null()) else { return Ok(None) };
        if value.as_i64().is_some_and(i64::is_negative) {
            return Ok(None);
        }
        match value.as_u64().map(TokenId::try_from) {
            Some(Ok(id)) => Ok(Some(id)),
            _ => {
                Err(Error::invalid("config.json", format_args!("{field} = {value}"), "a 32-bit whole number"))
            }
        }
    }

    /// The last id of the vocabulary, if the config has a `vocab_size`.
    ///
    /// # Errors
    /// As [`token_id`](Self::token_id).
    pub fn last_token_id(&self) -> Result<Option<TokenId>> {
        Ok(self.token_id("vocab_size")?.and_then(|size| size.checked_sub(1)))
    }
}

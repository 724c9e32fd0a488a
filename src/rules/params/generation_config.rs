//! What a model's makers recommend in its `generation_config.json`.

use serde::de::{Deserialize, DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{ParamOverrides, SamplingParams};
use crate::base::limits::{MAX_STOP_IDS, MAX_VOCAB_SIZE};
use crate::base::{Error, Result, TokenId};
use crate::rules::config::SamplerConfig;

const FILE: &str = "generation_config.json";
/// The parameters that the file can give.
const KEYS: [&str; 19] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_n_sigma",
    "typical_p",
    "xtc_probability",
    "xtc_threshold",
    "samplers",
    "repetition_penalty",
    "repeat_last_n",
    "no_repeat_ngram_size",
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "thinking_token_budget",
    "thinking_params",
];

/// A model's sampling defaults and extra EOS ids, from its `generation_config.json`.
///
/// ```
/// use logitguard::GenerationConfig;
///
/// let config = GenerationConfig::parse(r#"{"temperature": 0.6, "top_k": 20, "eos_token_id": [7, 9]}"#)?;
/// // The model's defaults first, then what the request sets.
/// let params = config.sampling_params()?.with_top_k(5);
/// assert_eq!((params.temperature(), params.top_k()), (0.6, 5));
/// assert_eq!(config.eos_token_ids(), [7, 9]);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    eos_token_ids: Vec<TokenId>,
    fields: Map<String, Value>,
}

impl GenerationConfig {
    /// Reads the file's text. Fields that are null or unknown are ignored.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is not a JSON object, or `eos_token_id` is neither an id nor a list of them.
    pub fn parse(json: &str) -> Result<Self> {
        let fields: Map<_, _> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::invalid(FILE, error, "a JSON object"))?;
        Ok(Self { eos_token_ids: eos_token_ids(fields.get("eos_token_id").unwrap_or(&Value::Null))?, fields })
    }

    /// The ids that end a sequence, besides those of `config.json`.
    pub fn eos_token_ids(&self) -> &[TokenId] {
        &self.eos_token_ids
    }

    /// Parameters with the file's temperature, filters, `repetition_penalty`, DRY, n-gram and thinking settings,
    /// and all else off. `"do_sample": false` sets the temperature to 0.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a value of the wrong type, or one that is out of range.
    pub fn sampling_params(&self) -> Result<SamplingParams> {
        let mut params = SamplingParams::new();
        for name in KEYS {
            let Some(value) = self.fields.get(name) else { continue };
            let read = |value: &Value| ParamOverrides::deserialize(json!({name: value}));
            // Python writes some counts as 20.0.
            let whole = value.as_f64().filter(|it| it.fract() == 0.0).map(|it| json!(it as i64));
            let given = read(value).or_else(|error| whole.map_or(Err(error), |whole| read(&whole)));
            params =
                given.map_err(|error| wrong(name, value, &expectation(name, value, &error)))?.over(params);
        }
        params.validate_without_model(&SamplerConfig::new(MAX_VOCAB_SIZE)).map_err(|error| match error {
            Error::Invalid { field, value, expected } => wrong(field, value, &expected),
            other => other,
        })?;
        let greedy = self.field("do_sample", "true or false")? == Some(false);
        Ok(if greedy { params.with_temperature(0.0) } else { params })
    }

    fn field<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let value = self.fields.get(name).unwrap_or(&Value::Null);
        Deserialize::deserialize(value).map_err(|_| wrong(name, value, expected))
    }
}

/// What a key should have held in place of `value`.
fn expectation(name: &str, value: &Value, error: &serde_json::Error) -> String {
    match name {
        "samplers" | "dry_sequence_breakers" | "thinking_params" => format!("another value: {error}"),
        _ if value.as_f64().is_some_and(|it| it < 0.0 && it.fract() == 0.0) => "a number from 0 up".into(),
        _ if value.is_number() => "a whole number".into(),
        _ => "a number".into(),
    }
}

fn wrong(name: &str, value: impl std::fmt::Display, expected: &str) -> Error {
    Error::invalid(FILE, format_args!("{name} = {value}"), expected)
}

/// The `eos_token_id` of either config file: null, one id or a list of them.
pub(crate) fn eos_token_ids(field: &Value) -> Result<Vec<TokenId>> {
    let ids = match field {
        Value::Null => &[],
        Value::Array(ids) => ids.as_slice(),
        id => std::slice::from_ref(id),
    };
    if ids.len() > MAX_STOP_IDS {
        let (got, expected) = (format!("{} ids", ids.len()), format_args!("at most {MAX_STOP_IDS}"));
        return Err(Error::invalid("eos_token_id", got, expected));
    }
    let ids = ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect::<Option<_>>();
    ids.ok_or_else(|| Error::invalid("eos_token_id", field, "a token id or a list of them"))
}

//! What a model's makers recommend in its `generation_config.json`.

use serde::de::{Deserialize, DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{ParamOverrides, SamplingParams};
use crate::base::limits::{MAX_STOP_IDS, MAX_VOCAB_SIZE};
use crate::base::{Error, Result, TokenId};
use crate::rules::config::SamplerConfig;

const FILE: &str = "generation_config.json";
/// The parameters that the file can give.
const KEYS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];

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

    /// Parameters with the file's `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, and
    /// all else off. `"do_sample": false` sets the temperature to 0.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a value of the wrong type, or one that admission would refuse.
    pub fn sampling_params(&self) -> Result<SamplingParams> {
        let mut params = SamplingParams::new();
        for name in KEYS {
            let Some(number) = self.field::<f64>(name, "a number")? else { continue };
            let value =
                if name == "top_k" && number.fract() == 0.0 { json!(number as i64) } else { json!(number) };
            let given = ParamOverrides::deserialize(json!({name: value}));
            params = given.map_err(|_| wrong(name, number, "a whole number"))?.over(params);
        }
        params.validate(&SamplerConfig::new(MAX_VOCAB_SIZE)).map_err(|error| match error {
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

//! A baseline and its JSON. Users keep these files, so every version that was ever written must parse.

use serde_json::{Map, Value, json};

use super::outputs::Hashes;
use super::{BaselineError, EntryId, Environment, Origin};

const VERSION: u64 = 1;
pub(super) const HASH_SUFFIX: &str = "_sha";

/// The recorded hashes of a suite, and where they come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Baseline {
    pub(super) origin: Origin,
    pub(super) entries: Vec<Entry>,
}

/// The hashes of one prompt in one mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(super) id: EntryId,
    pub(super) hashes: Hashes,
}

impl Entry {
    /// The prompt and the mode.
    pub fn id(&self) -> &EntryId {
        &self.id
    }

    /// The SHA-256 of an output, in lower-case hexadecimal. The name has no `_sha`.
    pub fn hash(&self, output: &str) -> Option<&str> {
        self.hashes.get(output).map(String::as_str)
    }

    fn parse(value: &Value, at: &str) -> Result<Self, BaselineError> {
        let fields = Fields::of(value, at)?;
        let id = EntryId {
            prompt_id: fields.get("prompt_id", "a string", Value::as_str)?.to_owned(),
            async_mode: fields.get("async_mode", "true or false", Value::as_bool)?,
        };
        let is_hash = |text: &&str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut hashes = Hashes::new();
        for key in fields.object.keys() {
            if let Some(name) = key.strip_suffix(HASH_SUFFIX) {
                let hash = fields
                    .get(key, "a SHA-256 of 64 hexadecimal digits", |it| it.as_str().filter(is_hash))?;
                hashes.insert(name.to_owned(), hash.to_ascii_lowercase());
            }
        }
        Ok(Self { id, hashes })
    }

    fn to_value(&self) -> Value {
        let mut value = json!({ "prompt_id": self.id.prompt_id, "async_mode": self.id.async_mode });
        for (name, hash) in &self.hashes {
            value[format!("{name}{HASH_SUFFIX}")] = hash.as_str().into();
        }
        value
    }
}

impl Baseline {
    getters! {
        /// The model, the commit and the environment.
        ref origin: &Origin;
        /// The entries in the file's order. Duplicates are kept, for a check to report.
        ref entries: &[Entry];
    }

    /// Reads the contents of a file: UTF-8 or, with a byte order mark, UTF-16. Unknown keys are
    /// ignored, except that every key of `env` is a fact and every key that ends in `_sha` is a hash.
    ///
    /// # Errors
    /// [`BaselineError::NewerVersion`]; [`BaselineError::Malformed`], which names the place, for a file
    /// that is empty or truncated, repeats a key, lacks one, or holds an invalid value.
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self, BaselineError> {
        let value = super::json::parse(bytes.as_ref()).map_err(BaselineError::Malformed)?;
        let fields = Fields::of(&value, "")?;
        // The version comes first, since a later format may have none of the other keys.
        let found = fields.get("format_version", "an integer from 1", version)?;
        if found > VERSION {
            return Err(BaselineError::NewerVersion { found, newest: VERSION });
        }
        let model = fields.get("model", "a string", Value::as_str)?;
        let facts = fields.get("env", "an object", Value::as_object)?.iter().map(|(key, value)| {
            (key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        });
        let mut origin = Origin::new(model, Environment(facts.collect()));
        if let Some(commit) = value["commit"].as_str() {
            origin = origin.with_commit(commit);
        }
        let results = fields.get("results", "a list", Value::as_array)?.iter().enumerate();
        let entries = results.map(|(index, entry)| Entry::parse(entry, &format!("results[{index}]")));
        Ok(Self { origin, entries: entries.collect::<Result<_, _>>()? })
    }

    /// The contents of its file, with a line for each hash so that a diff shows what changed.
    pub fn to_json(&self) -> String {
        let value = json!({
            "format_version": VERSION,
            "model": self.origin.model(),
            "commit": self.origin.commit(),
            "env": self.origin.env().0,
            "results": self.entries.iter().map(Entry::to_value).collect::<Value>(),
        });
        format!("{value:#}\n")
    }
}

/// JSON has one kind of number, and some tools write 1 back as 1.0.
fn version(value: &Value) -> Option<u64> {
    value.as_f64().filter(|&number| number >= 1.0 && number.fract() == 0.0).map(|number| number as u64)
}

/// An object that knows its place in the file, for errors. The top level's place is empty.
struct Fields<'a> {
    object: &'a Map<String, Value>,
    at: &'a str,
}

impl<'a> Fields<'a> {
    fn of(value: &'a Value, at: &'a str) -> Result<Self, BaselineError> {
        let place = if at.is_empty() { "the top level" } else { at };
        let object = value.as_object().ok_or_else(|| unexpected(place, Some(value), "an object"))?;
        Ok(Self { object, at })
    }

    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T, BaselineError> {
        let (value, dot) = (self.object.get(key), if self.at.is_empty() { "" } else { "." });
        value.and_then(read).ok_or_else(|| unexpected(&format!("{}{dot}{key}", self.at), value, expected))
    }
}

fn unexpected(place: &str, value: Option<&Value>, expected: &str) -> BaselineError {
    let found = match value {
        None => "missing".into(),
        Some(Value::Array(_)) => "a list".into(),
        Some(Value::Object(_)) => "an object".into(),
        Some(scalar) => scalar.to_string(),
    };
    BaselineError::malformed(format_args!("{place} is {found:.100}, expected {expected}"))
}

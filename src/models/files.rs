//! The files of a checkpoint folder, and how the small ones are read.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Component, Path};

use serde_json::Value;

use super::LoadError;

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The text of a file: UTF-8 or, with a byte order mark, UTF-16.
pub(super) fn read_text(path: &Path) -> Result<String, LoadError> {
    let bytes = std::fs::read(path).map_err(|cause| LoadError::io(path, cause))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => {
            let cause = format!("it is not {}", encoding.name());
            Err(LoadError::io(path, std::io::Error::new(ErrorKind::InvalidData, cause)))
        }
    }
}

/// As [`read_text`], for a file that may be absent. A dangling link is damage, not absence.
pub(super) fn read_optional(path: &Path) -> Result<Option<String>, LoadError> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        _ => read_text(path).map(Some),
    }
}

/// Parses the JSON object that `path` held.
pub(super) fn parse_object(path: &Path, text: &str) -> Result<Value, LoadError> {
    serde_json::from_str(text).map(Value::Object).map_err(|cause| not_json(path, text, &cause))
}

pub(super) fn not_json(path: &Path, text: &str, cause: &serde_json::Error) -> LoadError {
    match text.trim() {
        "" => LoadError::invalid(path, "it is empty"),
        _ => LoadError::invalid(path, format_args!("not a JSON object: {cause}")),
    }
}

/// The JSON object in a file, or null if there is no such file.
pub(super) fn read_optional_object(path: &Path) -> Result<Value, LoadError> {
    read_optional(path)?.map_or(Ok(Value::Null), |text| parse_object(path, &text))
}

/// The names of the files that hold the weights: the single file if it is there, else the shards
/// of the index.
pub(super) fn weight_files(dir: &Path) -> Result<BTreeSet<String>, LoadError> {
    let path = dir.join(WEIGHTS_INDEX);
    if dir.join(WEIGHTS).exists() || !path.exists() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let index = parse_object(&path, &read_text(&path)?)?;
    let Some(map) = index["weight_map"].as_object().filter(|map| !map.is_empty()) else {
        return Err(LoadError::invalid(&path, "it has no weight_map"));
    };
    let stays_inside = |name: &&str| {
        !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
    };
    map.values()
        .map(|shard| match shard.as_str().filter(stays_inside) {
            Some(name) => Ok(name.to_owned()),
            None => Err(LoadError::invalid(&path, format_args!("shard {shard} is not inside the folder"))),
        })
        .collect()
}

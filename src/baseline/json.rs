//! Reads JSON as editors save it, and refuses what could be read in two ways.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// UTF-8 or, with a byte order mark, UTF-16.
pub(super) fn parse(bytes: &[u8]) -> Result<Value, String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return Err(format!("the file is truncated inside a character, or is not {}", encoding.name()));
    }
    if text.trim_ascii().is_empty() {
        return Err("the file is empty".into());
    }
    let explain = |error: serde_json::Error| match error {
        _ if error.is_eof() => format!("the file is truncated: {error}"),
        _ if error.is_syntax() => format!("the file is not JSON: {error}"),
        _ => error.to_string(),
    };
    serde_json::from_str::<UniqueKeys>(&text).map_err(explain)?;
    serde_json::from_str(&text).map_err(explain)
}

/// Any JSON in which no object repeats a key. [`Value`] would silently keep the last copy, so a
/// bad merge could hide a hash or a whole list of results.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($type:ty)?)),*) => {$(
        fn $visit<E: Error>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let mut seen = BTreeSet::new();
        while let Some(key) = map.next_key::<String>()? {
            if let Some(key) = seen.replace(key) {
                return Err(A::Error::custom(format_args!("duplicate key {key:?}")));
            }
            map.next_value::<Self>()?;
        }
        Ok(self)
    }
}

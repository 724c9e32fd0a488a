//! A request's fields, taken one by one. Null counts as absent, and unknown fields are ignored.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::wire::Failure;

pub(super) struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, Failure> {
        let broken = |cause: &dyn Display| {
            Failure::new(400, "invalid_request", format_args!("the body is not a JSON object: {cause}"))
        };
        match serde_json::from_slice(body).map_err(|cause| broken(&cause))? {
            Value::Object(fields) => Ok(Self(fields)),
            _ => Err(broken(&"it is another kind of value")),
        }
    }

    /// Looks at a field, or at one inside it: `text.format`.
    pub fn peek(&self, path: &str) -> Option<&Value> {
        let mut names = path.split('.');
        let outer = self.0.get(names.next()?)?;
        names.try_fold(outer, |value, name| value.get(name)).filter(|value| !value.is_null())
    }

    pub fn put(&mut self, name: &str, value: Value) {
        self.0.insert(name.to_owned(), value);
    }

    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Failure> {
        self.take_value(name).map(|value| typed(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        self.take(name)?.ok_or_else(|| invalid(name, "it is required"))
    }
}

pub(super) fn typed<T: DeserializeOwned>(name: &str, value: Value) -> Result<T, Failure> {
    serde_json::from_value(value).map_err(|cause| invalid(name, cause))
}

pub(super) fn invalid(name: &str, cause: impl Display) -> Failure {
    Failure::new(400, "invalid_request", format_args!("invalid {name}: {cause}")).with_param(name)
}

pub(super) fn unsupported(name: &str, what: impl Display) -> Failure {
    Failure::new(400, "unsupported", format_args!("this server does not support {what}")).with_param(name)
}

//! JSON that is written straight from its source. As a `serde_json::Value`, a reply with logprobs would take
//! over ten times the memory of its text, so only the parts of a fixed size are built as one.

use serde::{Serialize, Serializer};

/// A list of an iterator's items, each of which is made, written and dropped in turn.
pub(super) struct List<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// An object of an iterator's names and values.
pub(super) struct Pairs<I>(pub I);

impl<K: Serialize, V: Serialize, I: Iterator<Item = (K, V)> + Clone> Serialize for Pairs<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.clone())
    }
}

/// An object of one field.
pub(super) struct Field<V>(pub &'static str, pub V);

impl<V: Serialize> Serialize for Field<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([(self.0, &self.1)])
    }
}

#[derive(Serialize)]
pub(super) struct Joined<A, B> {
    #[serde(flatten)]
    first: A,
    #[serde(flatten)]
    second: B,
}

/// For whatever is written as an object. `None` counts as one without fields.
pub(super) trait Object: Serialize + Sized {
    /// Adds the fields of another object, whose names must be new.
    fn join<B: Serialize>(self, second: B) -> Joined<Self, B> {
        Joined { first: self, second }
    }

    /// Adds one field, whose name must be new.
    fn with<V: Serialize>(self, name: &'static str, value: V) -> Joined<Self, Field<V>> {
        self.join(Field(name, value))
    }

    fn to_json(&self) -> String {
        let mut json = serde_json::to_string(self).expect("only objects are joined");
        json.shrink_to_fit();
        json
    }
}

impl<T: Serialize> Object for T {}

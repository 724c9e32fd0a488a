//! `logit_bias`. JSON has no number for -inf, so text formats spell that bias `"-inf"`.

use std::collections::BTreeMap;

use crate::base::TokenId;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Biases(pub BTreeMap<TokenId, f32>);

impl From<BTreeMap<TokenId, f32>> for Biases {
    fn from(biases: BTreeMap<TokenId, f32>) -> Self {
        Self(biases)
    }
}

impl From<Biases> for BTreeMap<TokenId, f32> {
    fn from(biases: Biases) -> Self {
        biases.0
    }
}

impl std::fmt::Debug for Biases {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(feature = "serde")]
pub(crate) use spelled::Delta;

#[cfg(feature = "serde")]
mod spelled {
    use serde::de::{Error, Unexpected, Visitor};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{BTreeMap, Biases, TokenId};

    /// A number that may be -inf.
    pub(crate) struct Delta(pub f32);

    impl Serialize for Delta {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            match self.0 == f32::NEG_INFINITY && serializer.is_human_readable() {
                true => serializer.serialize_str("-inf"),
                false => serializer.serialize_f32(self.0),
            }
        }
    }

    impl<'de> Deserialize<'de> for Delta {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            match deserializer.is_human_readable() {
                true => deserializer.deserialize_any(DeltaVisitor).map(Self),
                false => f32::deserialize(deserializer).map(Self),
            }
        }
    }

    struct DeltaVisitor;

    impl Visitor<'_> for DeltaVisitor {
        type Value = f32;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a number, or \"-inf\"")
        }

        fn visit_f64<E>(self, number: f64) -> Result<f32, E> {
            Ok(number as f32)
        }

        fn visit_i64<E>(self, number: i64) -> Result<f32, E> {
            Ok(number as f32)
        }

        fn visit_u64<E>(self, number: u64) -> Result<f32, E> {
            Ok(number as f32)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<f32, E> {
            if text == "-inf" {
                Ok(f32::NEG_INFINITY)
            } else {
                Err(E::invalid_type(Unexpected::Str(text), &self))
            }
        }
    }

    impl Serialize for Biases {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(self.0.iter().map(|(id, &bias)| (id, Delta(bias))))
        }
    }

    impl<'de> Deserialize<'de> for Biases {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let biases = BTreeMap::<TokenId, Delta>::deserialize(deserializer)?;
            Ok(Self(biases.into_iter().map(|(id, Delta(bias))| (id, bias)).collect()))
        }
    }
}

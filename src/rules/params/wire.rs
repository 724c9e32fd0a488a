//! Parameters as they are written down. A key that is missing or null takes its default, and an
//! unknown key is an error. Stored request state holds this layout, so its order is fixed.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{LogprobsMode, RepetitionDetection, SamplingParams, StopScope, StopWord};
use crate::base::TokenId;

macro_rules! wire_format {
    (defaulted { $($field:ident: $type:ty,)* } optional { $($option:ident: $inner:ty,)* }) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields, expecting = "an object of sampling parameters")]
        struct Wire {
            $($field: Option<$type>,)*
            $($option: Option<$inner>,)*
        }

        impl Serialize for SamplingParams {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Self { $($field,)* $($option,)* } = self.clone();
                Wire { $($field: Some($field),)* $($option,)* }.serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for SamplingParams {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let (wire, default) = (Wire::deserialize(deserializer)?, Self::default());
                Ok(Self { $($field: wire.$field.unwrap_or(default.$field),)* $($option: wire.$option,)* })
            }
        }
    };
}

wire_format! {
    defaulted {
        temperature: f32,
        top_k: i64,
        top_p: f32,
        min_p: f32,
        repetition_penalty: f32,
        frequency_penalty: f32,
        presence_penalty: f32,
        logit_bias: BTreeMap<TokenId, f32>,
        bad_words: Vec<Vec<TokenId>>,
        logprobs_mode: LogprobsMode,
        min_tokens: usize,
        ignore_eos: bool,
        stop_token_ids: Vec<TokenId>,
        stop_words: Vec<StopWord>,
    }
    optional {
        seed: u64,
        allowed_token_ids: Vec<TokenId>,
        logprobs: usize,
        max_tokens: usize,
        repetition_detection: RepetitionDetection,
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "StopWord", deny_unknown_fields)]
struct ScopedWord {
    token_ids: Vec<TokenId>,
    #[serde(default)]
    scope: StopScope,
}

impl Serialize for StopWord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ScopedWord::serialize(self, serializer)
    }
}

/// In text formats, a plain list of ids is a spanning word.
impl<'de> Deserialize<'de> for StopWord {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(WordVisitor)
        } else {
            ScopedWord::deserialize(deserializer)
        }
    }
}

struct WordVisitor;

impl<'de> Visitor<'de> for WordVisitor {
    type Value = StopWord;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of token ids, or an object with token_ids and scope")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<StopWord, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(StopWord::spanning)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<StopWord, A::Error> {
        ScopedWord::deserialize(MapAccessDeserializer::new(fields))
    }
}

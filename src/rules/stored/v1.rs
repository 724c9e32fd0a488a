//! Version 1 of the stored formats, and its migration to the present types.
//!
//! These types are frozen: binary formats go by the order of fields and variants, and text formats by their
//! names. When a present type grows, its conversion here stops compiling, and must give `None` for what is new.

use std::collections::BTreeMap;
use std::mem::replace;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::base::TokenId;
use crate::rules::end;
use crate::rules::params::{
    LogprobsMode, LoopAction, RepetitionDetection, SamplingParams, StopScope, StopWord,
};
use crate::rules::state::RequestState;

/// Version 2 has the same fields, with the present parameters and end.
#[derive(Serialize, Deserialize)]
#[serde(rename = "V1", deny_unknown_fields)]
pub(super) struct State<P = Params, E = End> {
    params: P,
    child_index: u32,
    prompt_token_ids: Vec<TokenId>,
    output_token_ids: Vec<TokenId>,
    nan_count: u64,
    corrupted: bool,
    end: Option<E>,
}

impl<P, E: Into<end::End>> State<P, E> {
    pub fn new(state: &RequestState, params: P, end: Option<E>) -> Self {
        let RequestState { child_index, nan_count, corrupted, params: _, tokens: _, prompt_len: _, end: _ } =
            *state;
        let (prompt_token_ids, output_token_ids) = (state.prompt().to_vec(), state.output().to_vec());
        Self { params, child_index, prompt_token_ids, output_token_ids, nan_count, corrupted, end }
    }

    pub fn migrate(self, params: fn(P) -> Result<SamplingParams, String>) -> Result<RequestState, String> {
        let Self { child_index, nan_count, corrupted, end, .. } = self;
        let params = params(self.params)?;
        params.seed().ok_or("the request state has no seed")?;
        let state = RequestState::new(params, &self.prompt_token_ids).with_output(&self.output_token_ids);
        Ok(RequestState { child_index, nan_count, corrupted, end: end.map(Into::into), ..state })
    }
}

/// Every field is an `Option`, and `None` stands for the default.
macro_rules! params {
    (defaulted { $($field:ident: $type:ty,)* } optional { $($option:ident: $inner:ty,)* }) => {
        #[derive(Default, Serialize, Deserialize)]
        #[serde(rename = "Wire", deny_unknown_fields, expecting = "an object of sampling parameters")]
        pub(super) struct Params {
            $($field: Option<$type>,)*
            $($option: Option<$inner>,)*
        }

        impl Params {
            /// `None` if a parameter or an action that version 1 lacks is set, or a bias is below its range.
            pub fn new(params: &SamplingParams) -> Option<Self> {
                let (mut rest, defaults) = (params.clone(), SamplingParams::new());
                let stored = Self {
                    $($field: Some(replace(&mut rest.$field, defaults.$field).into()),)*
                    $($option: rest.$option.take().map(Into::into),)*
                };
                let has_action = params.repetition_detection.is_some_and(|rule| rule.action != LoopAction::Stop);
                let has_ban = params.logit_bias().any(|(_, bias)| bias < -100.0);
                (rest == SamplingParams::new() && !has_action && !has_ban).then_some(stored)
            }

            /// Parameters of version 2, given as JSON, in a form that old releases refuse. See [`Mode::V2`].
            pub fn carrying(keys: String) -> Self {
                Self { logprobs_mode: Some(Mode::V2(keys)), ..Self::default() }
            }

            pub fn migrate(self) -> Result<SamplingParams, String> {
                if let Some(Mode::V2(keys)) = &self.logprobs_mode {
                    return serde_json::from_str(keys).map_err(|error| error.to_string());
                }
                let mut params = SamplingParams::new();
                $(params.$field = self.$field.map_or(params.$field, Into::into);)*
                $(params.$option = self.$option.map(Into::into);)*
                Ok(params)
            }
        }
    };
}

params! {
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
        logprobs_mode: Mode,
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
        repetition_detection: LoopRule,
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "LogprobsMode", rename_all = "snake_case")]
enum Mode {
    #[serde(alias = "raw_logprobs")]
    Raw,
    #[serde(alias = "processed_logprobs")]
    Processed,
    /// Bare parameters have no version tag. This is their only enum, so it is the one place where every
    /// binary format can mark a newer version, such that a reader of version 1 is sure to refuse it.
    V2(String),
}

impl From<LogprobsMode> for Mode {
    fn from(mode: LogprobsMode) -> Self {
        match mode {
            LogprobsMode::Raw => Self::Raw,
            LogprobsMode::Processed => Self::Processed,
        }
    }
}

impl From<Mode> for LogprobsMode {
    fn from(mode: Mode) -> Self {
        if matches!(mode, Mode::Processed) { Self::Processed } else { Self::Raw }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename = "RepetitionDetection", default, deny_unknown_fields)]
pub(super) struct LoopRule {
    max_pattern_size: usize,
    min_pattern_size: usize,
    min_count: usize,
}

impl From<RepetitionDetection> for LoopRule {
    fn from(
        RepetitionDetection { max_pattern_size, min_pattern_size, min_count, action: _ }: RepetitionDetection,
    ) -> Self {
        Self { max_pattern_size, min_pattern_size, min_count }
    }
}

impl From<LoopRule> for RepetitionDetection {
    fn from(rule: LoopRule) -> Self {
        Self::new(rule.min_pattern_size..=rule.max_pattern_size, rule.min_count)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum End {
    Finish(Finish),
    Fault(Fault),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Finish {
    Eos,
    StopToken(TokenId),
    StopWord(usize),
    StopString(usize),
    Repetition,
    Length,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fault {
    NanLogits { count: usize },
    InfLogits,
    NoCandidates,
    DegenerateRun { token_id: TokenId, run_length: usize },
    Device,
}

/// Writes the conversions both ways, for the ends that version 1 has.
macro_rules! ends {
    ($($kind:ident::$variant:ident $fields:tt),*; newer: $newer:pat) => {
        impl End {
            /// `None` for an end that version 1 lacks.
            pub fn new(end: end::End) -> Option<Self> {
                match end {
                    $(end::End::$kind(end::$kind::$variant $fields) => Some(Self::$kind($kind::$variant $fields)),)*
                    $newer => None,
                }
            }
        }

        impl From<End> for end::End {
            fn from(end: End) -> Self {
                match end {
                    $(End::$kind($kind::$variant $fields) => Self::$kind(end::$kind::$variant $fields),)*
                }
            }
        }
    };
}

ends! {
    Finish::Eos {}, Finish::StopToken(id), Finish::StopWord(index), Finish::StopString(index),
    Finish::Repetition {}, Finish::Length {},
    Fault::NanLogits { count }, Fault::InfLogits {}, Fault::NoCandidates {},
    Fault::DegenerateRun { token_id, run_length }, Fault::Device {};
    newer: end::End::Fault(end::Fault::Internal | end::Fault::BadEdit | end::Fault::TooManyKept { .. }
        | end::Fault::FlatLogits | end::Fault::DeadLogits | end::Fault::StaleLogits | end::Fault::AuditMismatch { .. })
}

/// A stop word is written in this form wherever it stands.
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

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list of token ids, or an object with token_ids and scope")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<StopWord, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(StopWord::spanning)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<StopWord, A::Error> {
        ScopedWord::deserialize(MapAccessDeserializer::new(fields))
    }
}

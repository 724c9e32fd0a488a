//! How parameters and request state are written down, so that what one release stores opens in every later one.
//!
//! A value is written as version 1 while it holds nothing newer, so that old releases can read it too.
//! `v1.rs` has that layout, frozen. Version 2 holds the parameters as JSON keys, which are left out at their
//! defaults, also inside a binary format. A new parameter therefore needs no change here.

mod v1;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::end::End;
use super::params::{ChangedKeys, LoopAction, ParamOverrides, RepetitionDetection, SamplingParams};
use super::state::RequestState;
use crate::base::in_default_mode;

impl SamplingParams {
    pub(crate) fn is_of_version_1(&self) -> bool {
        v1::Params::new(self).is_some()
    }
}

impl Serialize for SamplingParams {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match v1::Params::new(self) {
            Some(stored) => stored.serialize(serializer),
            None if serializer.is_human_readable() => ChangedKeys(self).serialize(serializer),
            None => {
                let keys = serde_json::to_string(&ChangedKeys(self)).map_err(ser::Error::custom)?;
                v1::Params::carrying(keys).serialize(serializer)
            }
        }
    }
}

impl<'de> Deserialize<'de> for SamplingParams {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The rounding mode would change how a number in text is read.
        in_default_mode(|| {
            if deserializer.is_human_readable() {
                return Ok(ParamOverrides::deserialize(deserializer)?.over(Self::new()));
            }
            v1::Params::deserialize(deserializer)?.migrate().map_err(de::Error::custom)
        })
    }
}

/// `repetition_detection` in a text format. In a binary one it keeps the layout of version 1.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename = "RepetitionDetection", default, deny_unknown_fields)]
struct LoopKeys {
    max_pattern_size: usize,
    min_pattern_size: usize,
    min_count: usize,
    action: Option<LoopAction>,
}

impl Serialize for RepetitionDetection {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { max_pattern_size, min_pattern_size, min_count, action } = *self;
        if action == LoopAction::Stop {
            return v1::LoopRule::from(*self).serialize(serializer);
        }
        if !serializer.is_human_readable() {
            return Err(ser::Error::custom(
                "a binary format holds a loop's action only within SamplingParams",
            ));
        }
        LoopKeys { max_pattern_size, min_pattern_size, min_count, action: Some(action) }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RepetitionDetection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return v1::LoopRule::deserialize(deserializer).map(Self::from);
        }
        let LoopKeys { max_pattern_size, min_pattern_size, min_count, action } =
            LoopKeys::deserialize(deserializer)?;
        Ok(Self { max_pattern_size, min_pattern_size, min_count, action: action.unwrap_or_default() })
    }
}

/// The version is the outermost tag, so that text and binary formats both read it first.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "it lasts only while one state is read or written")]
enum Versioned {
    V1(v1::State),
    V2(v1::State<SamplingParams, End>),
}

impl Serialize for RequestState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let end = self.end.map_or(Some(None), |end| v1::End::new(end).map(Some));
        match v1::Params::new(self.params()).zip(end) {
            Some((params, end)) => Versioned::V1(v1::State::new(self, params, end)),
            None => Versioned::V2(v1::State::new(self, self.params().clone(), self.end)),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RequestState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match in_default_mode(|| Versioned::deserialize(deserializer))? {
            Versioned::V1(stored) => stored.migrate(v1::Params::migrate),
            Versioned::V2(stored) => stored.migrate(Ok),
        }
        .map_err(de::Error::custom)
    }
}

//! `repetition_detection`: which loops a request looks for, and what it does about one.

/// Acts when a request's output ends in `min_count` copies of one pattern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RepetitionDetection {
    pub(in crate::rules) max_pattern_size: usize,
    pub(in crate::rules) min_pattern_size: usize,
    pub(in crate::rules) min_count: usize,
    pub(in crate::rules) action: LoopAction,
}

/// What a loop does to its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum LoopAction {
    /// The request ends with [`Finish::Repetition`](crate::Finish).
    #[default]
    Stop,
    /// Inside a thinking block, the block's end is forced and the request goes on. Outside one, it ends.
    EndThinking,
}

impl RepetitionDetection {
    /// Looks for at least two copies (`min_count`) of a pattern with one of `pattern_sizes` tokens.
    /// A smallest size of 0 means 1; a largest size of 0 turns detection off.
    pub fn new(pattern_sizes: std::ops::RangeInclusive<usize>, min_count: usize) -> Self {
        let (min_pattern_size, max_pattern_size) = pattern_sizes.into_inner();
        Self { max_pattern_size, min_pattern_size, min_count, action: LoopAction::Stop }
    }

    /// The sizes of pattern that are looked for.
    pub fn pattern_sizes(&self) -> std::ops::RangeInclusive<usize> {
        self.min_pattern_size.max(1)..=self.max_pattern_size
    }

    /// The copies that make a loop.
    pub fn min_count(&self) -> usize {
        self.min_count
    }

    settings! {
        /// What a loop does. Default: it ends the request.
        action, with_action: LoopAction;
    }

    pub(crate) fn ends_thinking(&self) -> bool {
        self.action == LoopAction::EndThinking && self.max_pattern_size > 0
    }
}

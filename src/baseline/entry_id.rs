//! The name of one prompt in one mode, which files, reports and errors all use.

use std::fmt;

/// Names an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    pub(super) prompt_id: String,
    pub(super) async_mode: bool,
}

impl EntryId {
    getters! {
        /// The name of the prompt.
        ref prompt_id: &str;
        /// Whether steps overlap.
        async_mode: bool;
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompt_id={} async_mode={}", self.prompt_id.escape_debug(), self.async_mode)
    }
}

//! The name of one prompt in one mode, which files, reports and errors all use.

use std::fmt;

/// Names an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    pub(super) prompt_id: String,
    pub(super) async_mode: bool,
}

impl EntryId {
    /// The name of the prompt.
    pub fn prompt_id(&self) -> &str {
        &self.prompt_id
    }

    /// Whether steps overlap.
    pub fn async_mode(&self) -> bool {
        self.async_mode
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompt_id={} async_mode={}", self.prompt_id.escape_debug(), self.async_mode)
    }
}

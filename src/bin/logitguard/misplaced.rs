//! Warns of parameters that stand at the top of a line of input, where they have no effect.

use crate::jsonl::Object;
use crate::stderr::note;

/// The keys of `params` that have had no warning yet. Each gets one, however long the file.
pub struct Misplaced(Vec<&'static str>);

impl Misplaced {
    pub fn new(keys: impl Iterator<Item = &'static str>) -> Self {
        Self(keys.collect())
    }

    pub fn warn(&mut self, number: usize, line: &Object) {
        for key in self.0.extract_if(.., |key| line.get(*key).is_some_and(|value| !value.is_null())) {
            note(format_args!(
                "warning: line {number}: {key} is ignored at the top of this line and any later one; \
                 put it inside \"params\""
            ));
        }
    }
}

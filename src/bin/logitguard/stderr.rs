//! Progress, warnings and errors.

use std::io::Write;

/// Writes a line. Progress that cannot be shown is no reason to stop, so unlike `eprintln!` it never panics.
pub fn note(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

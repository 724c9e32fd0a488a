//! The limits of docs/limits.md, alone and all together, and ten times past them.
//!
//! The count of memory covers the whole process, so this binary holds one test. The caps on time are
//! many times what is needed: they catch a cost of the wrong order. `--nocapture` shows the figures.

mod caps;
mod requests;
mod settings;

#[test]
fn every_limit_is_cheap_to_reach_and_to_refuse() {
    requests::reach_and_pass_the_limits();
    settings::reach_and_pass_the_limits();
}

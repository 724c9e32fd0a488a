// Layer 2
//! What a request is, and what its parameters mean. Every backend follows these rules.

pub(crate) mod config;
pub(crate) mod degenerate;
pub(crate) mod edits;
pub(crate) mod end;
pub(crate) mod filters;
mod loops;
pub(crate) mod masks;
pub(crate) mod matches;
pub(crate) mod params;
pub(crate) mod penalties;
pub(crate) mod repeats;
pub(crate) mod request;
pub(crate) mod state;
mod stop_rules;
#[cfg(feature = "serde")]
mod stored;
pub(crate) mod thinking;
pub(crate) mod wanted;

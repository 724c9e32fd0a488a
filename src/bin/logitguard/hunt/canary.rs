//! The greedy question with a known answer.

use std::fmt;
use std::time::Instant;

use serde::Serialize;
use serde_json::json;

use super::args::Args;
use super::classify::{self, Verdict};
use super::client::Client;
use super::clock::seconds;
use super::reply::{Problem, excerpt};

const FIRST_MAX_TOKENS: u32 = 32;
const LAST_MAX_TOKENS: u32 = 2048;

/// One canary and what became of it.
#[derive(Clone, Serialize)]
pub struct Canary {
    pub verdict: Verdict,
    reason: &'static str,
    sent_sec: f64,
    latency_sec: f64,
    text: Option<String>,
    error: Option<String>,
    #[serde(skip)]
    pub problem: Option<Problem>,
}

/// The server's words are quoted with escapes, so that they cannot drive the terminal.
impl fmt::Display for Canary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.reason, self.text.as_deref().or(self.error.as_deref()).unwrap_or_default())
    }
}

pub struct Prober<'a> {
    args: &'a Args,
    client: Client,
    started: Instant,
    max_tokens: u32,
    was_right: bool,
}

impl<'a> Prober<'a> {
    pub fn new(args: &'a Args, client: Client, started: Instant) -> Self {
        Self { args, client, started, max_tokens: FIRST_MAX_TOKENS, was_right: false }
    }

    pub fn was_right(&self) -> bool {
        self.was_right
    }

    pub async fn ask(&mut self) -> Canary {
        let sent = Instant::now();
        let body = json!({"max_tokens": self.max_tokens, "temperature": 0});
        let reply = self.client.chat(&self.args.canary_prompt, body).await;
        let (verdict, reason) = classify::canary(&reply, &self.args.canary_expect, self.was_right);
        self.was_right |= verdict == Verdict::Healthy;
        // A reasoning model needs more tokens to reach its answer. A server that babbles gets no more.
        if verdict == Verdict::Inconclusive && reply.as_ref().is_ok_and(|answer| answer.cut_short) {
            self.max_tokens = (self.max_tokens * 4).min(LAST_MAX_TOKENS);
        }
        Canary {
            verdict,
            reason,
            sent_sec: seconds(sent - self.started),
            latency_sec: seconds(sent.elapsed()),
            text: reply.as_ref().ok().map(|answer| excerpt(answer.text())),
            error: reply.as_ref().err().map(|failed| excerpt(&failed.message)),
            problem: reply.err().map(|failed| failed.problem),
        }
    }
}

//! The workers that keep the server busy. A suspicious reply brings the next canary forward, but only a
//! canary can trip the hunt.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::classify::is_suspicious;
use super::client::Client;
use super::clock::seconds;
use super::reply::{Failed, Problem, Reply, excerpt};
use super::workload::Request;
use crate::stderr::note;

const TEMPERATURE: f64 = 0.8;
/// Keeps a worker from spinning on a server that fails at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const SUSPECTS_KEPT: usize = 16;

#[derive(Clone, Default, Serialize)]
pub struct Tally {
    #[serde(skip)]
    pub sent: u64,
    pub answered: u64,
    pub suspicious: u64,
    pub failed: u64,
    pub corruption_errors: u64,
    pub ignore_eos_rejected: bool,
    pub last_error: Option<String>,
    suspects: VecDeque<Suspect>,
}

/// A request with a suspicious reply. It is kept because it has left `in_flight` by the time a canary trips.
#[derive(Clone, Serialize)]
struct Suspect {
    #[serde(flatten)]
    request: Request,
    reply: String,
}

#[derive(Serialize)]
pub struct InFlight {
    #[serde(flatten)]
    request: Request,
    age_sec: f64,
}

pub struct Load {
    client: Client,
    seed: u64,
    tally: Mutex<Tally>,
    /// When each request in flight was sent, by index.
    in_flight: Mutex<BTreeMap<u64, Instant>>,
    suspicion: Notify,
    answered: Notify,
}

impl Load {
    pub fn new(client: Client, seed: u64) -> Arc<Self> {
        Arc::new(Self {
            client,
            seed,
            tally: Mutex::default(),
            in_flight: Mutex::default(),
            suspicion: Notify::new(),
            answered: Notify::new(),
        })
    }

    /// Each worker sends one request, and more until `deadline`. Dropping the set hangs up on them all.
    pub fn start(self: &Arc<Self>, workers: u16, deadline: Instant) -> JoinSet<()> {
        (0..workers).map(|_| Arc::clone(self).work(deadline)).collect()
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().clone()
    }

    pub fn in_flight(&self) -> Vec<InFlight> {
        let describe = |(&index, sent): (&u64, &Instant)| InFlight {
            request: Request::new(self.seed, index),
            age_sec: seconds(sent.elapsed()),
        };
        self.in_flight.lock().iter().map(describe).collect()
    }

    /// Resolves once a reply is suspicious, or finds the server down. Several in a row wake it only once.
    pub async fn suspicion(&self) {
        self.suspicion.notified().await;
    }

    pub async fn first_answer(&self) {
        while self.tally.lock().answered == 0 {
            self.answered.notified().await;
        }
    }

    async fn work(self: Arc<Self>, deadline: Instant) {
        loop {
            let request = self.begin();
            let reply = self.send(&request).await;
            self.end(request, &reply);
            if reply.is_err() {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            if Instant::now() >= deadline {
                return;
            }
        }
    }

    fn begin(&self) -> Request {
        let mut tally = self.tally.lock();
        let index = tally.sent;
        tally.sent += 1;
        self.in_flight.lock().insert(index, Instant::now());
        Request::new(self.seed, index)
    }

    async fn send(&self, request: &Request) -> Reply {
        let plain =
            json!({"max_tokens": request.max_tokens, "temperature": TEMPERATURE, "seed": request.seed});
        let rejected = self.tally.lock().ignore_eos_rejected;
        if !rejected {
            let mut extended = plain.clone();
            extended["ignore_eos"] = json!(true);
            match self.client.chat(&request.prompt, extended).await {
                // Not every server names the field that it refuses, so try again without `ignore_eos`.
                Err(Failed { status: Some(400 | 422), problem: Problem::Rejected, .. }) => {}
                reply => return reply,
            }
        }
        let reply = self.client.chat(&request.prompt, plain).await;
        if reply.is_ok() && !std::mem::replace(&mut self.tally.lock().ignore_eos_rejected, true) {
            note("warning: the server rejects ignore_eos; the load goes on without it");
        }
        reply
    }

    fn end(&self, request: Request, reply: &Reply) {
        self.in_flight.lock().remove(&request.index);
        let mut tally = self.tally.lock();
        let suspect = match reply {
            Ok(answer) => {
                let suspicious = is_suspicious(answer);
                tally.answered += 1;
                tally.suspicious += u64::from(suspicious);
                self.answered.notify_one();
                suspicious.then(|| answer.text())
            }
            Err(failed) => {
                let corrupt = failed.problem == Problem::Corruption;
                tally.failed += 1;
                tally.corruption_errors += u64::from(corrupt);
                tally.last_error = Some(excerpt(&failed.message));
                if failed.problem == Problem::Down {
                    // Ask for a canary now, or a quick restart could go unseen between two of them.
                    self.suspicion.notify_one();
                }
                corrupt.then_some(failed.message.as_str())
            }
        };
        if let Some(text) = suspect {
            if tally.suspects.len() == SUSPECTS_KEPT {
                tally.suspects.pop_front();
            }
            tally.suspects.push_back(Suspect { request, reply: excerpt(text) });
            self.suspicion.notify_one();
        }
    }
}

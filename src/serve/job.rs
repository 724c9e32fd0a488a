//! A job is one HTTP request. The engine's thread writes to its `Outbox` without ever blocking, and the
//! HTTP handler reads its `Inbox`. Its *place* is the permit that counts it against the queue's limit.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use crate::generating::engine::{Delta, Request, RequestHandle};
use crate::wire::Failure;

/// The deltas that a stream may fall behind by, beyond what its socket holds.
const BACKLOG: usize = 16_384;

/// For each prompt, the handle that holds its completion.
pub(super) type Answer = Result<Vec<RequestHandle>, Failure>;

/// One request for each prompt, on their way to the engine. They fail together.
pub(super) struct Job {
    pub requests: Vec<Request>,
    pub admitted: oneshot::Sender<Result<(), Failure>>,
    pub outbox: Outbox,
}

pub(super) struct Outbox {
    place: Arc<OwnedSemaphorePermit>,
    deltas: Option<mpsc::Sender<Delta>>,
    /// A channel of its own, so that a full backlog of deltas cannot block it.
    answer: oneshot::Sender<Answer>,
}

/// Dropping it cancels the job.
pub(super) struct Inbox {
    /// Held by both ends, so that the queue's bound also covers replies that wait to be read.
    _place: Arc<OwnedSemaphorePermit>,
    pub deltas: mpsc::Receiver<Delta>,
    answer: oneshot::Receiver<Answer>,
}

pub(super) fn mailbox(place: OwnedSemaphorePermit, streamed: bool) -> (Outbox, Inbox) {
    let (place, deltas, answer) = (Arc::new(place), mpsc::channel(BACKLOG), oneshot::channel());
    let outbox = Outbox { place: Arc::clone(&place), deltas: streamed.then_some(deltas.0), answer: answer.0 };
    (outbox, Inbox { _place: place, deltas: deltas.1, answer: answer.1 })
}

impl Outbox {
    pub fn is_abandoned(&self) -> bool {
        self.answer.is_closed()
    }

    pub fn send(&self, delta: Delta) -> Result<(), Failure> {
        let Some(deltas) = &self.deltas else { return Ok(()) };
        match deltas.try_send(delta) {
            Err(mpsc::error::TrySendError::Full(_)) => {
                Err(Failure::new(408, "slow_reader", format_args!("the client fell {BACKLOG} events behind")))
            }
            _ => Ok(()),
        }
    }

    pub fn close(self, answer: Answer) {
        // Freed before the answer goes out, or the client's next request could find the queue still full.
        drop(self.place);
        let _ = self.answer.send(answer);
    }
}

impl Inbox {
    pub async fn answer(self) -> Answer {
        self.answer.await.unwrap_or_else(|_| Err(shutting_down()))
    }
}

/// What a client is told after a panic.
pub(super) fn broken() -> Failure {
    Failure::new(500, "internal_error", "the request could not be processed")
}

pub(super) fn shutting_down() -> Failure {
    Failure::new(503, "shutting_down", "the server is shutting down")
}

//! Reads a request's body, within limits on its size, on its time and on the bodies held at once.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::Shared;
use super::lanes::{LANES, lane_of};
use crate::wire::Failure;

const UPLOAD_TIME: Duration = Duration::from_secs(30);
const DISCARD_TIME: Duration = Duration::from_secs(2);
/// Bodies of the last lane that may be in memory at once.
const LARGE_BODIES: usize = 256;

/// For each lane, a permit for each body that may be arriving or waiting to be parsed.
pub(super) struct Quota([Arc<Semaphore>; LANES]);

impl Quota {
    /// Only the number of connections bounds the smallest bodies.
    pub fn new(places: usize) -> Self {
        let permits = [usize::MAX, places, places, places.min(LARGE_BODIES)];
        Self(permits.map(|count| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)))))
    }
}

#[derive(Default)]
pub(super) struct Upload {
    bytes: Vec<u8>,
    /// Its lane, and the permit that counts it there.
    held: Option<(usize, OwnedSemaphorePermit)>,
}

impl Upload {
    /// `axum::body::to_bytes` would drop a body that is too large, before [`discard`].
    pub async fn read(body: &mut BodyDataStream, shared: &Shared) -> Result<Self, Failure> {
        let declared = usize::try_from(HttpBody::size_hint(body).lower()).unwrap_or(usize::MAX);
        let mut upload = Self::default();
        upload.make_room(declared, shared)?;
        let read = async {
            while let Some(chunk) = body.next().await {
                let chunk =
                    chunk.map_err(|_| Failure::new(400, "invalid_request", "the body cannot be read"))?;
                upload.make_room(declared.max(upload.bytes.len() + chunk.len()), shared)?;
                upload.bytes.extend_from_slice(&chunk);
            }
            Ok(upload)
        };
        timeout(UPLOAD_TIME, read)
            .await
            .map_err(|_| Failure::new(408, "request_timeout", "the body took too long to arrive"))?
    }

    /// A body of undeclared length changes lanes as it grows.
    fn make_room(&mut self, size: usize, shared: &Shared) -> Result<(), Failure> {
        let (limit, lane) = (shared.server.max_body_bytes, lane_of(size));
        if size > limit {
            return Err(Failure::new(
                413,
                "request_too_large",
                format_args!("the body is over {limit} bytes"),
            ));
        }
        if self.held.as_ref().is_none_or(|held| held.0 != lane) {
            let crowded = |_| Failure::new(429, "overloaded", "too many bodies of this size are waiting");
            let permit = Arc::clone(&shared.bodies.0[lane]).try_acquire_owned().map_err(crowded)?;
            self.held = Some((lane, permit));
        }
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads what is left of a body, for a short while. Closing a socket with unread bytes resets it, and a
/// client that is still sending would see the reset instead of our refusal.
pub(super) fn discard(mut body: BodyDataStream) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.next().await {} }));
    }
}

//! Reads a request's body, within limits on its size, on its time and on the bodies held at once.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::Shared;
use super::lanes::lane_of;
use crate::wire::Failure;

const UPLOAD_TIME: Duration = Duration::from_secs(30);
const DISCARD_TIME: Duration = Duration::from_secs(2);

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
            let crowded = || Failure::new(429, "overloaded", "too many bodies of this size are waiting");
            self.held = Some((lane, shared.bodies.try_enter(lane).ok_or_else(crowded)?));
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

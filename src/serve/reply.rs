//! HTTP replies: whole, streamed or failed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::Shared;
use super::api::{Format, rough_size};
use super::job::Inbox;
use crate::generating::engine::{Completion, RequestHandle};
use crate::wire::{Api, Failure};

/// A stream that waits in the queue sends a comment this often, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// Deltas that are ready go out together, up to this many.
const DELTAS_PER_WRITE: usize = 64;

pub(super) fn json(status: StatusCode, body: String) -> Response {
    (status, [("content-type", "application/json")], body).into_response()
}

pub(super) fn failed(api: Api, failure: &Failure) -> Response {
    count(failure);
    let status = StatusCode::from_u16(failure.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = (status, failure.body(api)).into_response();
    let extra = match status {
        StatusCode::UNAUTHORIZED => Some(("www-authenticate", "Bearer")),
        StatusCode::TOO_MANY_REQUESTS => Some(("retry-after", "1")),
        // The rest of the body may never be read, and then the connection cannot be used again.
        StatusCode::PAYLOAD_TOO_LARGE | StatusCode::REQUEST_TIMEOUT => Some(("connection", "close")),
        _ => None,
    };
    for (name, value) in failure.headers().chain(extra) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Waits for a job's answer, and turns it into text in the lane for its size.
pub(super) async fn write(
    shared: &Shared,
    inbox: Inbox,
    text: impl FnOnce(&[&Completion]) -> String + Send + 'static,
) -> Result<String, Failure> {
    fn completions(handles: &[RequestHandle]) -> Vec<&Completion> {
        handles.iter().filter_map(|handle| handle.result()?.ok()).collect()
    }
    let handles = inbox.answer().await?;
    shared.writers.run(rough_size(&completions(&handles)), move || text(&completions(&handles))).await
}

/// The body owns the inbox, so a connection that closes cancels the job.
pub(super) fn streamed(shared: Arc<Shared>, mut format: Box<dyn Format>, inbox: Inbox) -> Response {
    let start = Some(format.start()).filter(|events| !events.is_empty());
    let rest = stream::unfold(Some((shared, format, inbox)), |state| async move {
        let (shared, mut format, mut inbox) = state?;
        loop {
            let mut deltas = Vec::new();
            let ready = inbox.deltas.recv_many(&mut deltas, DELTAS_PER_WRITE);
            let events: String = match tokio::time::timeout(KEEP_ALIVE, ready).await {
                Ok(0) => break,
                Ok(_) => deltas.iter().map(|delta| format.delta(delta)).collect(),
                Err(_) => ": keep-alive\n\n".to_owned(),
            };
            if !events.is_empty() {
                return Some((events, Some((shared, format, inbox))));
            }
        }
        // Shared with the writer's thread, since a failure needs it back.
        let format = Arc::new(Mutex::new(format));
        let writer = Arc::clone(&format);
        let end = write(&shared, inbox, move |completions| writer.lock().end(completions)).await;
        let end = end.unwrap_or_else(|failure| {
            count(&failure);
            failure.stream_end(format.lock().stream())
        });
        Some((end, None))
    });
    let headers =
        [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(stream::iter(start).chain(rest).map(Ok::<_, Infallible>))).into_response()
}

fn count(failure: &Failure) {
    metrics::counter!("logitguard_http_failures_total", "code" => failure.code().to_owned()).increment(1);
}

//! What each route does, and the checks that come before it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Router;
use axum::body::BodyDataStream;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::sync::oneshot;

use super::driver::Command;
use super::job::{Job, broken, mailbox, shutting_down};
use super::upload::{Upload, discard};
use super::{Shared, api, reply};
use crate::base::Error;
use crate::running::health::Health;
use crate::wire::{Api, Failure};

type Reply = Result<Response, Failure>;

#[derive(Clone, Copy, PartialEq)]
enum Route<'a> {
    Generate(Api),
    CountTokens,
    Models,
    Model(&'a str),
    Health,
    ResetHealth,
    Metrics,
}

impl<'a> Route<'a> {
    fn find(path: &'a str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Generate(Api::ChatCompletions),
            "/v1/completions" => Self::Generate(Api::Completions),
            "/v1/responses" => Self::Generate(Api::Responses),
            "/v1/messages" => Self::Generate(Api::Messages),
            "/v1/messages/count_tokens" => Self::CountTokens,
            "/v1/models" => Self::Models,
            "/health" => Self::Health,
            "/health/reset" => Self::ResetHealth,
            "/metrics" => Self::Metrics,
            _ => Self::Model(path.strip_prefix("/v1/models/")?),
        })
    }

    fn methods(self) -> &'static [&'static str] {
        match self {
            Self::Generate(_) | Self::CountTokens | Self::ResetHealth => &["POST"],
            // OPTIONS is what HAProxy's checks send by default.
            Self::Health => &["GET", "HEAD", "OPTIONS"],
            Self::Models | Self::Model(_) | Self::Metrics => &["GET", "HEAD"],
        }
    }
}

/// One handler for all paths, so that every refusal has the shape that its client understands.
pub(super) fn router(shared: Arc<Shared>) -> Router {
    Router::new().fallback(handle).with_state(shared)
}

async fn handle(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let reply = AssertUnwindSafe(route(shared, &head, &mut body)).catch_unwind().await;
    discard(body);
    let api = if head.uri.path().starts_with("/v1/messages") { Api::Messages } else { Api::Completions };
    reply.unwrap_or_else(|_| Err(broken())).unwrap_or_else(|failure| reply::failed(api, &failure))
}

async fn route(shared: Arc<Shared>, head: &Parts, body: &mut BodyDataStream) -> Reply {
    match Route::find(head.uri.path()) {
        route if route != Some(Route::Health) && !is_authorised(&shared, &head.headers) => {
            Err(Failure::new(401, "invalid_api_key", "the API key is missing or wrong"))
        }
        None => Err(Failure::new(404, "not_found", "there is no such route")),
        Some(route) if !route.methods().contains(&head.method.as_str()) => {
            Err(Failure::new(405, "method_not_allowed", format_args!("use {}", route.methods()[0])))
        }
        Some(Route::Generate(api)) => generate(shared, api, body).await,
        Some(Route::CountTokens) => count_tokens(shared, body).await,
        Some(Route::Models) => Ok(reply::json(StatusCode::OK, models(&shared).to_string())),
        Some(Route::Model(name)) => api::check_model(&shared.server, &name.replace("%2F", "/"))
            .map(|()| reply::json(StatusCode::OK, model(&shared).to_string())),
        Some(Route::Health) => Ok(health(&shared)),
        Some(Route::ResetHealth) => reset_health(&shared).await,
        Some(Route::Metrics) => metrics(&shared),
    }
}

fn is_authorised(shared: &Shared, headers: &HeaderMap) -> bool {
    let Some(key) = &shared.server.api_key else { return true };
    let bearer = headers.get("authorization").and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
    });
    let plain = headers.get("x-api-key").map(|value| value.as_bytes());
    // The time taken shows at most whether the length is right, never how many bytes are.
    bearer.into_iter().chain(plain).any(|given| given.ct_eq(key.as_bytes()).into())
}

async fn generate(shared: Arc<Shared>, api: Api, body: &mut BodyDataStream) -> Reply {
    let upload = Upload::read(body, &shared).await?;
    if shared.draining.load(Ordering::Relaxed) {
        return Err(shutting_down());
    }
    if let Health::Unhealthy(reason) = &*shared.health.lock() {
        return Err(Error::Unhealthy(reason.clone()).into());
    }
    let full = || Failure::new(429, "overloaded", "the queue is full");
    if shared.places.available_permits() == 0 {
        return Err(full());
    }
    let (size, context) = (upload.bytes().len(), Arc::clone(&shared));
    let parse = move || api::parse(api, upload.bytes(), &context.server, &context.sizes);
    let api::Call { requests, streamed, format } = shared.parsers.run(size, parse).await??;

    // Taken only now, so that large bodies that wait to be parsed do not fill the queue.
    let place = Arc::clone(&shared.places).try_acquire_owned().map_err(|_| full())?;
    let (outbox, inbox) = mailbox(place, streamed);
    ask(&shared, |admitted| Command::Submit(Job { requests, admitted, outbox })).await?;
    if streamed {
        return Ok(reply::streamed(shared, format, inbox));
    }
    let body = reply::write(&shared, inbox, move |completions| format.whole(completions)).await?;
    Ok(reply::json(StatusCode::OK, body))
}

async fn count_tokens(shared: Arc<Shared>, body: &mut BodyDataStream) -> Reply {
    let (upload, context) = (Upload::read(body, &shared).await?, Arc::clone(&shared));
    let count =
        shared.parsers.run(upload.bytes().len(), move || api::count_tokens(upload.bytes(), &context.server));
    Ok(reply::json(StatusCode::OK, count.await??))
}

/// Sends a command to the engine's thread, which answers between two steps.
async fn ask(
    shared: &Shared,
    command: impl FnOnce(oneshot::Sender<Result<(), Failure>>) -> Command,
) -> Result<(), Failure> {
    let (reply, answer) = oneshot::channel();
    let _ = shared.commands.send(command(reply));
    answer.await.unwrap_or_else(|_| Err(shutting_down()))
}

/// It has the fields of both OpenAI's and Anthropic's API, as has the list.
fn model(shared: &Shared) -> serde_json::Value {
    let (name, started) = (&shared.server.model_name, jiff::Timestamp::from_second(shared.started as i64));
    json!({
        "id": name, "object": "model", "created": shared.started, "owned_by": "logitguard",
        "type": "model", "display_name": name, "created_at": started.unwrap_or_default().to_string(),
    })
}

fn models(shared: &Shared) -> serde_json::Value {
    let name = &shared.server.model_name;
    json!({"object": "list", "data": [model(shared)], "has_more": false, "first_id": name, "last_id": name})
}

fn health(shared: &Shared) -> Response {
    let (code, status, reason) = match shared.health.lock().clone() {
        Health::Unhealthy(reason) => (StatusCode::SERVICE_UNAVAILABLE, "unhealthy", Some(reason)),
        _ if shared.draining.load(Ordering::Relaxed) => {
            (StatusCode::SERVICE_UNAVAILABLE, "draining", Some("the server is shutting down".to_owned()))
        }
        Health::Suspect(reason) => (StatusCode::OK, "suspect", Some(reason)),
        Health::Healthy => (StatusCode::OK, "healthy", None),
    };
    reply::json(code, json!({"status": status, "reason": reason}).to_string())
}

async fn reset_health(shared: &Shared) -> Reply {
    ask(shared, Command::ResetHealth).await?;
    Ok(health(shared))
}

fn metrics(shared: &Shared) -> Reply {
    let off = || Failure::new(404, "not_found", "this server records no metrics");
    let render = shared.server.metrics.as_ref().ok_or_else(off)?;
    Ok(([("content-type", "text/plain; version=0.0.4; charset=utf-8")], render()).into_response())
}

//! One chat request, bounded in time and in size.

use std::error::Error;
use std::io::{self, ErrorKind};

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde_json::{Value, json};

use super::args::Args;
use super::endpoint::Endpoint;
use super::reply::{self, Failed, Problem, Reply};

/// Hundreds of times the size of any answer that we ask for.
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    endpoint: Endpoint,
    model: String,
    api_key: Option<String>,
}

impl Client {
    pub fn new(endpoint: Endpoint, args: &Args) -> Result<Self, String> {
        let api_key = args.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let mut headers = HeaderMap::new();
        if let Some(key) = api_key {
            let mut value = HeaderValue::from_str(&format!("Bearer {key}"))
                .map_err(|_| "--api-key holds a character that a header cannot")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("logitguard-hunt/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .timeout(args.timeout)
            // The load goes to the server that was named and to no other.
            .redirect(reqwest::redirect::Policy::none());
        if endpoint.is_local() {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| format!("cannot set up HTTP: {}", causes(&error)))?;
        Ok(Self { http, endpoint, model: args.model.clone(), api_key: api_key.map(str::to_owned) })
    }

    /// Sends `prompt` as the user's message, beside the other fields in the object `body`.
    pub async fn chat(&self, prompt: &str, mut body: Value) -> Reply {
        body["model"] = json!(self.model);
        body["messages"] = json!([{"role": "user", "content": prompt}]);
        let mut response =
            self.http.post(self.endpoint.url()).json(&body).send().await.map_err(unanswered)?;
        let status = response.status().as_u16();
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unanswered)? {
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                let message = format!("HTTP {status} with a body of over {MAX_BODY_BYTES} bytes");
                return Err(Failed { problem: Problem::Rejected, status: Some(status), message });
            }
            bytes.extend_from_slice(&chunk);
        }
        reply::parse(status, &String::from_utf8_lossy(&bytes)).map_err(|mut failed| {
            // Some servers quote the key that they refuse.
            if let (Some(key), 401 | 403) = (&self.api_key, status) {
                failed.message = failed.message.replace(key, "[key]");
            }
            failed
        })
    }
}

fn unanswered(error: reqwest::Error) -> Failed {
    let (problem, message) = if error.is_timeout() {
        (Problem::TimedOut, "no answer within --timeout-sec".to_owned())
    } else {
        let refused = chain(&error)
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == ErrorKind::ConnectionRefused);
        (if refused { Problem::Down } else { Problem::Unreachable }, causes(&error.without_url()))
    };
    Failed { problem, status: None, message }
}

/// reqwest's own message is the same for most failures: what happened is in its sources.
fn causes(error: &(dyn Error + 'static)) -> String {
    chain(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

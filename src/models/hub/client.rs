//! The two requests that a download needs: what a file is, and its bytes.
//!
//! The hf-hub crate makes them too, but would add some ninety crates to the build.

use std::io::{self, Read};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{HeaderValue, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Trouble, settings};

const ATTEMPTS: u32 = 3;
const MAX_REDIRECTS: u32 = 10;

/// A file as the hub describes it. The commit and the tag are safe as file names.
pub(super) struct Entry {
    url: String,
    pub commit: String,
    /// Names the contents, across commits.
    pub tag: String,
    pub size: Option<u64>,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    authorization: Option<HeaderValue>,
    timeout: Duration,
}

impl Client {
    pub fn new() -> Result<Self, Trouble> {
        if let Some(name) = settings::offline() {
            return Err(Trouble::NoAnswer(format!("{name} is set")));
        }
        let timeout = settings::timeout().map_err(Trouble::Refused)?;
        let authorization = settings::token().map(|token| format!("Bearer {token}").try_into()).transpose();
        let authorization = authorization
            .map_err(|_| Trouble::Refused("the token holds a character that a header cannot".into()))?;
        let config = Agent::config_builder()
            .user_agent(concat!("logitguard/", env!("CARGO_PKG_VERSION")))
            // Company networks add their own certificates to the system's.
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout));
        Ok(Self { agent: config.build().new_agent(), endpoint: settings::endpoint(), authorization, timeout })
    }

    /// `None` if the hub has no such repository, revision or file.
    pub fn look_up(&self, id: &str, revision: &str, file: &str) -> Result<Option<Entry>, Trouble> {
        let file = file.split('/').map(escape).collect::<Vec<_>>().join("/");
        let mut url = format!("{}/{id}/resolve/{}/{file}", self.endpoint, escape(revision));
        for _ in 0..MAX_REDIRECTS {
            let response = self.send("HEAD", &url, 0)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let name = |value: &str| Some(escape(value)).filter(|name| name.contains(|c| c != '.'));
            let moved = response.status().is_redirection();
            // A large file redirects to a storage host, which knows nothing of commits.
            let described = !moved || header("x-linked-etag").is_some() && header("x-linked-size").is_some();
            match header("location") {
                _ if response.status() == StatusCode::NOT_FOUND => return Ok(None),
                Some(path) if !described && path.starts_with('/') => {
                    url = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + path;
                }
                Some(other) if !described && header("x-repo-commit").is_none() => url = other.to_owned(),
                _ => {
                    let tag = header("x-linked-etag").or(header("etag"));
                    let tag = tag.and_then(|tag| name(tag.trim_start_matches("W/").trim_matches('"')));
                    let (commit, tag) = header("x-repo-commit").and_then(name).zip(tag).ok_or_else(|| {
                        Trouble::NoAnswer("the answer lacks a commit or an ETag, so it is not a hub's".into())
                    })?;
                    let size = header("x-linked-size").or(header("content-length").filter(|_| !moved));
                    return Ok(Some(Entry {
                        url,
                        commit,
                        tag,
                        size: size.and_then(|size| size.parse().ok()),
                    }));
                }
            }
        }
        Err(Trouble::NoAnswer("too many redirects".into()))
    }

    pub fn open(&self, entry: &Entry) -> Result<impl Read + use<>, Trouble> {
        let response = self.send("GET", &entry.url, MAX_REDIRECTS)?;
        match response.status() {
            StatusCode::OK => Ok(response.into_body().into_reader()),
            status => Err(Trouble::Refused(format!("the hub answered {status}"))),
        }
    }

    /// Explains an error of a reader from [`open`](Self::open).
    pub fn broken(&self, error: io::Error) -> Trouble {
        self.failed(error.into())
    }

    /// Gives a success, a redirect or a 404, and tries again after what may soon pass.
    fn send(&self, method: &str, url: &str, redirects: u32) -> Result<Response<Body>, Trouble> {
        // The token goes to the hub alone.
        let is_hub = url.split('/').take(3).eq(self.endpoint.split('/').take(3));
        let mut attempt = 1;
        loop {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(value) = self.authorization.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", value);
            }
            let request =
                request.body(()).map_err(|error| Trouble::Refused(format!("HF_ENDPOINT: {error}")))?;
            let request = self.agent.configure_request(request).max_redirects(redirects).build();
            let trouble = match self.agent.run(request) {
                Ok(response) => match (response.status(), response.status().as_u16()) {
                    (_, ..=399 | 404) => return Ok(response),
                    (status, 408 | 429 | 500..) => Trouble::NoAnswer(format!("the hub answered {status}")),
                    (status, 401 | 403) => {
                        return Err(Trouble::Refused(format!(
                            "the hub answered {status}; check the id, and set HF_TOKEN if the model is gated or private"
                        )));
                    }
                    (status, _) => return Err(Trouble::Refused(format!("the hub answered {status}"))),
                },
                Err(error @ ureq::Error::Timeout(_)) => return Err(self.failed(error)),
                Err(error) => self.failed(error),
            };
            if attempt == ATTEMPTS {
                return Err(trouble);
            }
            std::thread::sleep(Duration::from_millis(200) * attempt);
            attempt += 1;
        }
    }

    fn failed(&self, error: ureq::Error) -> Trouble {
        Trouble::NoAnswer(match error {
            ureq::Error::Timeout(_) => format!("no answer for {} s", self.timeout.as_secs()),
            error => error.to_string(),
        })
    }
}

fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

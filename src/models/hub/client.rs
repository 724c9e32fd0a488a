//! The two requests that a download needs: what a file is, and its bytes.
//!
//! The hf-hub crate makes them too, but would add dozens of crates to the build.

use std::io::{self, Read};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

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
            .user_agent("logitguard")
            // Company networks add their own certificates to the system's.
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            // `send` must see each address, to choose its proxy and whether it gets the token.
            .max_redirects(0)
            .accept_encoding("identity")
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout));
        Ok(Self { agent: config.build().new_agent(), endpoint: settings::endpoint(), authorization, timeout })
    }

    /// `None` if the hub has no such file. A mirror may say the same of a repository or a revision that it lacks.
    pub fn look_up(&self, id: &str, revision: &str, file: &str) -> Result<Option<Entry>, Trouble> {
        let file = file.split('/').map(escape).collect::<Vec<_>>().join("/");
        let url = format!("{}/{id}/resolve/{}/{file}", self.endpoint, escape(revision));
        // A large file redirects to a storage host, which knows nothing of commits.
        let is_described = |response: &Response<Body>| {
            header(response, "x-linked-size").is_some()
                || header(response, "x-repo-commit").is_some()
                    && header(response, "location").is_some_and(|to| !to.starts_with('/'))
        };
        let (url, response) = self.follow("HEAD", url, 0, is_described)?;
        let header = |name| header(&response, name);
        if response.status() == StatusCode::NOT_FOUND {
            return match header("x-error-code") {
                None | Some("EntryNotFound") => Ok(None),
                Some(code) => {
                    Err(Trouble::NoAnswer(format!("the hub answered {code} at revision {revision}")))
                }
            };
        }
        let name = |value: &str| Some(escape(value)).filter(|name| name.contains(|c| c != '.'));
        let tag = header("x-linked-etag").or(header("etag"));
        let tag = tag.and_then(|tag| name(tag.trim_start_matches("W/").trim_matches('"')));
        let Some((commit, tag)) = header("x-repo-commit").and_then(name).zip(tag) else {
            return Err(Trouble::NoAnswer(
                "the answer lacks a commit or an ETag, so it is not a hub's".into(),
            ));
        };
        let is_commit = revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_commit && !commit.eq_ignore_ascii_case(revision) {
            return Err(Trouble::NoAnswer(format!("the hub answered with commit {commit}, not {revision}")));
        }
        let size =
            header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        Ok(Some(Entry { url, commit, tag, size: size.and_then(|size| size.parse().ok()) }))
    }

    /// The file's bytes, but for the first `skipped`.
    pub fn open(&self, entry: &Entry, skipped: u64) -> Result<impl Read + use<>, Trouble> {
        let (_, response) = self.follow("GET", entry.url.clone(), skipped, |_| false)?;
        match (response.status(), skipped) {
            (StatusCode::OK, 0) | (StatusCode::PARTIAL_CONTENT, 1..) => {
                Ok(response.into_body().into_reader())
            }
            (status, _) => Err(Trouble::Refused(format!("the hub answered {status}"))),
        }
    }

    /// Explains an error of a reader from [`open`](Self::open).
    pub fn broken(&self, error: io::Error) -> Trouble {
        self.failed(error.into())
    }

    /// Follows redirects, up to one that `suffices`. Returns the last address with its answer.
    fn follow(
        &self,
        method: &str,
        mut url: String,
        skipped: u64,
        suffices: impl Fn(&Response<Body>) -> bool,
    ) -> Result<(String, Response<Body>), Trouble> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(method, &url, skipped)?;
            url = match header(&response, "location") {
                Some(_) if !response.status().is_redirection() || suffices(&response) => {
                    return Ok((url, response));
                }
                Some(path) if path.starts_with('/') => origin(&url) + path,
                Some(other) => other.to_owned(),
                None => return Ok((url, response)),
            };
        }
        Err(Trouble::NoAnswer("too many redirects".into()))
    }

    /// Gives a success, a redirect or a 404, and tries again after what may soon pass.
    fn send(&self, method: &str, url: &str, skipped: u64) -> Result<Response<Body>, Trouble> {
        // The token goes to the hub alone.
        let is_hub = origin(url) == origin(&self.endpoint);
        let mut attempt = 1;
        loop {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(value) = self.authorization.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", value);
            }
            if skipped > 0 {
                request = request.header("range", format!("bytes={skipped}-"));
            }
            let request =
                request.body(()).map_err(|error| Trouble::NoAnswer(format!("bad address: {error}")))?;
            let proxy = settings::proxy(request.uri()).map(|proxy| Proxy::new(&proxy)).transpose();
            let proxy = proxy.map_err(|error| self.failed(error))?;
            let trouble = match self.agent.run(self.agent.configure_request(request).proxy(proxy).build()) {
                Ok(response) => {
                    let answer = format!("the hub answered {}", response.status());
                    let advice = "check the id, and set HF_TOKEN if the model is gated or private";
                    match response.status().as_u16() {
                        ..=399 | 404 => return Ok(response),
                        408 | 429 | 500.. => Trouble::NoAnswer(answer),
                        401 => return Err(Trouble::NoAnswer(format!("{answer}; {advice}"))),
                        403 => return Err(Trouble::Refused(format!("{answer}; {advice}"))),
                        _ => return Err(Trouble::Refused(answer)),
                    }
                }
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

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, the host and the port.
fn origin(url: &str) -> String {
    url.split('/').take(3).collect::<Vec<_>>().join("/")
}

fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

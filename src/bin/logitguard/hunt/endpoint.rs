//! From the URL that an operator has at hand to the chat route.

use std::fmt;
use std::net::IpAddr;

use reqwest::Url;

#[derive(Clone)]
pub struct Endpoint(Url);

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self, String> {
        const FORM: &str = "--url must look like http://HOST:PORT or https://HOST";
        let mut url = Url::parse(text).map_err(|error| format!("{FORM}: {error}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(FORM.to_owned());
        }
        let path = url.path().trim_end_matches('/');
        let path = match path {
            _ if path.ends_with("/chat/completions") => path.to_owned(),
            _ if path.ends_with("/v1") => format!("{path}/chat/completions"),
            _ => format!("{path}/v1/chat/completions"),
        };
        url.set_path(&path);
        Ok(Self(url))
    }

    pub fn url(&self) -> Url {
        self.0.clone()
    }

    /// Whether this is the local machine, which must bypass any proxy: there, `localhost` is the proxy.
    pub fn is_local(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
        match host.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => host == "localhost" || host.ends_with(".localhost"),
        }
    }
}

/// Leaves out the user, the password and the query, since reports get passed around.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.origin().ascii_serialization(), self.0.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_url_leads_to_the_chat_route() {
        for prefix in ["", "/team"] {
            for path in ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/chat/completions/"] {
                let endpoint = Endpoint::parse(&format!("http://localhost:1{prefix}{path}")).unwrap();
                assert_eq!(endpoint.url().path(), format!("{prefix}/v1/chat/completions"));
            }
        }
    }

    #[test]
    fn secrets_in_the_url_are_sent_but_not_shown() {
        let endpoint = Endpoint::parse("https://me:secret@llm.example/chat/completions?key=secret").unwrap();
        assert_eq!(endpoint.url().query(), Some("key=secret"));
        assert_eq!(endpoint.to_string(), "https://llm.example/chat/completions");
    }

    #[test]
    fn only_this_machine_is_local() {
        let is_local = |host| Endpoint::parse(&format!("http://{host}:1")).unwrap().is_local();
        assert!(
            ["LocalHost", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"].into_iter().all(is_local)
        );
        assert!(!["localhost.example", "192.0.2.1"].into_iter().any(is_local));
    }
}

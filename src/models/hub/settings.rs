//! The hub's environment variables, with the meanings that Python's `huggingface_hub` gives them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use ureq::http::Uri;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;

/// The folder that holds all cached repositories.
pub(super) fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Option<String> {
    if text("HF_HUB_DISABLE_IMPLICIT_TOKEN").as_deref().is_some_and(is_true) {
        return None;
    }
    let files = [path("HF_TOKEN_PATH"), Some(home().join("token"))];
    let mut stored =
        files.into_iter().flatten().filter_map(|file| trimmed(&super::files::read_text(&file).ok()?));
    text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| stored.next())
}

/// The variable that forbids requests, if one does. The first that is set decides.
pub(super) fn offline() -> Option<&'static str> {
    let mut set =
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().filter_map(|name| Some((name, text(name)?)));
    set.next().filter(|(_, value)| is_true(value)).map(|(name, _)| name)
}

/// The silence after which a download fails. Zero stands for the default.
pub(super) fn timeout() -> Result<Duration, String> {
    let given = text("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_default();
    let seconds = match given.parse::<u64>() {
        _ if given.is_empty() => DEFAULT_TIMEOUT_SECONDS,
        Ok(0) => DEFAULT_TIMEOUT_SECONDS,
        // A deadline that far off would overflow the clock.
        Ok(seconds) => seconds.try_into().unwrap_or(u32::MAX),
        Err(_) => {
            return Err(format!("HF_HUB_DOWNLOAD_TIMEOUT is `{given}`, which is no whole number of seconds"));
        }
    };
    Ok(Duration::from_secs(seconds.into()))
}

/// The proxy for one address. ureq's own choice ignores the scheme, and does not match subdomains in `NO_PROXY`.
pub(super) fn proxy(to: &Uri) -> Option<String> {
    let either_case = |name: &str| text(name).or_else(|| text(&name.to_ascii_uppercase()));
    let host = format!(".{}", to.host()?);
    let exempts =
        |name: &str| name == "*" || host.ends_with(&format!(".{}", name.trim_start_matches(['*', '.'])));
    if either_case("no_proxy").is_some_and(|names| names.split(',').map(str::trim).any(exempts)) {
        return None;
    }
    either_case(&format!("{}_proxy", to.scheme_str()?)).or_else(|| either_case("all_proxy"))
}

fn home() -> PathBuf {
    let caches = || {
        path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_else(env::temp_dir).join(".cache"))
    };
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// Docker and systemd pass `~` and `$HOME` on as they are written, so they are expanded here.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).as_ref().into())
}

fn text(name: &str) -> Option<String> {
    trimmed(&env::var(name).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn is_true(value: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

//! Finds a hub model in the standard cache, or downloads it there.
//!
//! hf-hub downloads, retries, locks and fills the cache. The rest is ours because hf-hub 1.0 ignores
//! `HF_HUB_OFFLINE`, sends its HEAD requests on a client that cannot be given a timeout, and looks in the
//! cache only through a client, which cannot be built on a machine without CA certificates.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError};

use super::LoadError;
use super::config::Config;
use super::files::{self, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS};
use super::files::{TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX};

/// Seconds of silence after which a download fails, unless `HF_HUB_DOWNLOAD_TIMEOUT` is set.
const STALL_SECONDS: u64 = 60;

/// How far the download of one file has come.
#[derive(Clone, Debug)]
pub struct DownloadProgress {
    file: String,
    bytes: u64,
    total: u64,
}

impl DownloadProgress {
    getters! {
        /// The file's name in the repository.
        ref file: &str;
        /// The bytes received so far.
        bytes: u64;
        /// The file's size, or zero if the hub did not give it.
        total: u64;
    }
}

/// Whether `text` reads as `owner/name` and not as a path.
pub(super) fn is_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !part.contains("--")
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
        && !Path::new(text).exists()
}

/// The folder of the cache that holds model `id`, downloaded first if need be.
pub(super) fn snapshot(id: &str, progress: &dyn Fn(&DownloadProgress)) -> Result<PathBuf, LoadError> {
    let root = hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")));
    let cached = Snapshot::current(&root).filter(Snapshot::is_usable);
    match cached {
        Some(cached) if cached.knows(TOKENIZER_CONFIG) && cached.knows(GENERATION_CONFIG) => Ok(cached.dir),
        // Other tools do not always record which files a repository lacks. Ask if that is possible.
        Some(cached) => download(id, &root, progress).or(Ok(cached.dir)),
        None => download(id, &root, progress),
    }
}

/// One commit of a repository in the cache.
struct Snapshot {
    dir: PathBuf,
    /// Holds an empty file for each name that the commit is known to lack.
    absent: PathBuf,
}

impl Snapshot {
    fn new(root: &Path, commit: &str) -> Self {
        Self { dir: root.join("snapshots").join(commit), absent: root.join(".no_exist").join(commit) }
    }

    fn current(root: &Path) -> Option<Self> {
        Some(Self::new(root, std::fs::read_to_string(root.join("refs/main")).ok()?.trim()))
    }

    /// A file is linked into a snapshot only once it is whole.
    fn has(&self, file: &str) -> bool {
        self.dir.join(file).is_file()
    }

    fn knows(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    fn is_usable(&self) -> bool {
        self.has(CONFIG)
            && self.knows(TOKENIZER)
            && files::weight_files(&self.dir).is_ok_and(|names| names.iter().all(|name| self.has(name)))
    }

    /// Not every mirror's 404 names the commit, and hf-hub records nothing then.
    fn record_absent(&self, file: &str) {
        // Without the record the next start asks again, which is only slower.
        let _ =
            std::fs::create_dir_all(&self.absent).and_then(|()| std::fs::write(self.absent.join(file), ""));
    }
}

fn download(id: &str, root: &Path, progress: &dyn Fn(&DownloadProgress)) -> Result<PathBuf, LoadError> {
    let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
    if ["1", "true", "yes", "on"].contains(&offline.as_str()) {
        return Err(failure(id, "HF_HUB_OFFLINE is set"));
    }
    let client = HFClient::builder().retry_max_attempts(3).build_sync();
    let hub = Hub { id, client: client.map_err(|error| failure(id, explain(&error)))?, progress };

    let path = hub.fetch(CONFIG, "main")?;
    let path = path.ok_or_else(|| failure(id, "the hub has no such model, or it has no config.json"))?;
    Config::parse(&path, &files::read_text(&path)?)?;
    // The rest comes from the same commit, even if the branch moves meanwhile.
    let commit = path.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    let snapshot = Snapshot::new(root, &commit);

    // The weights come last, so that whole weights imply a finished download.
    for file in [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOKENIZER] {
        if !snapshot.knows(file) && hub.fetch(file, &commit)?.is_none() {
            snapshot.record_absent(file);
        }
    }
    if hub.fetch(WEIGHTS, &commit)?.is_none() {
        hub.fetch(WEIGHTS_INDEX, &commit)?.ok_or_else(|| failure(id, "it has no safetensors weights"))?;
        for shard in files::weight_files(&snapshot.dir)? {
            hub.fetch(&shard, &commit)?.ok_or_else(|| failure(id, format!("it has no shard {shard}")))?;
        }
    }
    Ok(snapshot.dir)
}

struct Hub<'a> {
    id: &'a str,
    client: HFClientSync,
    progress: &'a dyn Fn(&DownloadProgress),
}

enum Event {
    Size(u64),
    Bytes(u64),
    /// Another process is downloading the same file.
    Waiting,
    Done(Result<PathBuf, HFError>),
}

impl Hub<'_> {
    /// Brings one file into the cache; `None` if the repository lacks it.
    fn fetch(&self, file: &str, revision: &str) -> Result<Option<PathBuf>, LoadError> {
        let fail = |cause: String| failure(self.id, format!("{file}: {cause}"));
        let events = self.start(file, revision).map_err(|error| fail(error.to_string()))?;
        let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let seconds = seconds.unwrap_or(STALL_SECONDS);

        let mut state = DownloadProgress { file: file.to_owned(), bytes: 0, total: 0 };
        let path = loop {
            match events.recv_timeout(Duration::from_secs(seconds)) {
                Ok(Event::Size(total)) => state.total = total,
                Ok(Event::Bytes(bytes)) => {
                    state.bytes = state.bytes.max(bytes);
                    (self.progress)(&state);
                }
                Ok(Event::Waiting) => {}
                Ok(Event::Done(Ok(path))) => break path,
                Ok(Event::Done(Err(HFError::EntryNotFound { .. }))) => return Ok(None),
                Ok(Event::Done(Err(error))) => return Err(fail(explain(&error))),
                Err(RecvTimeoutError::Timeout) => return Err(fail(format!("no answer for {seconds} s"))),
                Err(RecvTimeoutError::Disconnected) => return Err(fail("the download panicked".into())),
            }
        };

        // hf-hub stores whatever body it is sent, an error page or a short one included.
        let size = path.metadata().map_err(|cause| LoadError::io(&path, cause))?.len();
        if state.total != 0 && size != state.total {
            let blob = path.canonicalize();
            let _ = std::fs::remove_file(&path);
            let _ = blob.and_then(std::fs::remove_file);
            return Err(fail(format!("received {size} bytes of {}", state.total)));
        }
        Ok(Some(path))
    }

    /// Runs the download on a thread that the caller can give up on.
    fn start(&self, file: &str, revision: &str) -> std::io::Result<mpsc::Receiver<Event>> {
        let (owner, name) = hf_hub::split_id(self.id);
        let repo = self.client.model(owner, name);
        let (file, revision) = (file.to_owned(), revision.to_owned());
        let (sender, events) = mpsc::channel();
        std::thread::Builder::new().name("logitguard-download".into()).spawn(move || {
            loop {
                let request = repo.download_file().filename(&file).revision(&revision);
                match request.progress(Progress::new(Relay(sender.clone()))).send() {
                    Err(HFError::CacheLockTimeout { .. }) if sender.send(Event::Waiting).is_ok() => {}
                    result => return drop(sender.send(Event::Done(result))),
                }
            }
        })?;
        Ok(events)
    }
}

struct Relay(Sender<Event>);

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let event = match event {
            DownloadEvent::Start { total_bytes, .. } => Some(Event::Size(*total_bytes)),
            DownloadEvent::Progress { files } => files.last().map(|file| Event::Bytes(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => Some(Event::Bytes(*bytes_completed)),
            DownloadEvent::Complete => None,
        };
        if let Some(event) = event {
            // Nobody listens once the caller has given up.
            let _ = self.0.send(event);
        }
    }
}

fn failure(id: &str, cause: impl Into<String>) -> LoadError {
    LoadError::Download { id: id.to_owned(), cause: cause.into() }
}

/// A refused connection or a failed look-up is named only at the end of an error's chain.
fn explain(error: &HFError) -> String {
    if matches!(error, HFError::AuthRequired { .. } | HFError::Forbidden { .. }) {
        return format!("{error}; check the id, and set HF_TOKEN if the model is gated or private");
    }
    match std::iter::successors(error.source(), |&cause| cause.source()).last() {
        Some(root) => format!("{error}: {root}"),
        None => error.to_string(),
    }
}

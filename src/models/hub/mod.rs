//! Finds a hub model in the standard cache, or downloads it there.

mod cache;
mod client;
mod settings;

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use cache::{Cache, Snapshot};
use client::{Client, Entry};

use super::LoadError;
use super::config::Config;
use super::files::{self, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS};
use super::files::{TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX};

pub(super) const DEFAULT_REVISION: &str = "main";
/// A repository may lack any of these. Each can change the prompt, the sampling or where an answer ends.
const OPTIONAL: [&str; 5] = [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOKENIZER];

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

/// The folder of the cache that holds model `id`, downloaded first if need be, and what is in doubt about it.
pub(super) fn snapshot(
    id: &str,
    revision: &str,
    progress: &dyn Fn(&DownloadProgress),
) -> Result<(PathBuf, Option<String>), LoadError> {
    // It becomes a path in the cache.
    if revision.split(['/', '\\']).any(|part| part.is_empty() || part.starts_with('.')) {
        return Err(LoadError::unsupported(
            "revision",
            format_args!("`{revision}`"),
            "a branch, a tag or a commit",
        ));
    }
    let cache = Cache::of(id);
    let connect = || Ok(Hub { id, cache: &cache, client: Client::new()?, progress });
    let cached = cache.find(revision);
    if !cached.is_usable() {
        let failure =
            |trouble: Trouble| LoadError::Download { id: id.to_owned(), cause: trouble.to_string() };
        let hub = connect().map_err(failure)?;
        let snapshot = hub.fetch_config(revision).map_err(failure)?;
        let path = snapshot.dir.join(CONFIG);
        Config::parse(&path, &files::read_text(&path)?)?;
        // The weights come last, so that whole weights imply a finished download.
        hub.fetch_optional(&snapshot).and_then(|()| hub.fetch_weights(&snapshot)).map_err(failure)?;
        return Ok((snapshot.dir, None));
    }

    // Other tools fetch only what they need, and do not always record what a repository lacks.
    if OPTIONAL.iter().all(|file| cached.knows(file)) {
        return Ok((cached.dir, None));
    }
    // To a mirror without this commit, every file would look absent. The config shows that it has the commit.
    let completed =
        connect().and_then(|hub| hub.fetch_config(&cached.commit).and_then(|_| hub.fetch_optional(&cached)));
    let unknown = OPTIONAL.into_iter().filter(|file| !cached.knows(file)).collect::<Vec<_>>().join(", ");
    match completed {
        Ok(()) => Ok((cached.dir, None)),
        Err(Trouble::NoAnswer(cause)) => {
            let doubt = format!(
                "the cached {id} lacks {unknown}, and the hub could not be asked ({cause}). If the model has such a \
                 file, its prompts or defaults here differ from what its authors meant"
            );
            Ok((cached.dir, Some(doubt)))
        }
        Err(Trouble::Refused(cause)) => {
            Err(LoadError::Incomplete { id: id.to_owned(), files: unknown, cause })
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Trouble {
    /// The hub may not be asked, cannot be reached, is failing, wants a token or does not know the model.
    #[error("{0}")]
    NoAnswer(String),
    /// The hub withholds a file, or it cannot be stored.
    #[error("{0}")]
    Refused(String),
}

impl Trouble {
    fn with(self, file: &str) -> Self {
        match self {
            Self::NoAnswer(cause) => Self::NoAnswer(format!("{file}: {cause}")),
            Self::Refused(cause) => Self::Refused(format!("{file}: {cause}")),
        }
    }
}

struct Hub<'a> {
    id: &'a str,
    cache: &'a Cache,
    client: Client,
    progress: &'a dyn Fn(&DownloadProgress),
}

impl Hub<'_> {
    /// The other files come from the commit that this returns, even if the branch moves meanwhile.
    fn fetch_config(&self, revision: &str) -> Result<Snapshot, Trouble> {
        let entry = self.client.look_up(self.id, revision, CONFIG).map_err(|trouble| trouble.with(CONFIG))?;
        let entry = entry.ok_or_else(|| {
            Trouble::NoAnswer(format!(
                "the hub has no such model at revision {revision}, or it has no {CONFIG}"
            ))
        })?;
        let snapshot = self.cache.snapshot(&entry.commit);
        self.store(&snapshot, CONFIG, &entry)?;
        self.cache.record_ref(revision, &entry.commit)?;
        Ok(snapshot)
    }

    fn fetch_optional(&self, snapshot: &Snapshot) -> Result<(), Trouble> {
        for file in OPTIONAL {
            if !snapshot.knows(file) && !self.fetch(snapshot, file)? {
                snapshot.record_absent(file);
            }
        }
        Ok(())
    }

    fn fetch_weights(&self, snapshot: &Snapshot) -> Result<(), Trouble> {
        if self.fetch(snapshot, WEIGHTS)? {
            return Ok(());
        }
        if !self.fetch(snapshot, WEIGHTS_INDEX)? {
            return Err(Trouble::Refused("it has no safetensors weights".into()));
        }
        for shard in
            files::weight_files(&snapshot.dir).map_err(|error| Trouble::Refused(error.to_string()))?
        {
            if !self.fetch(snapshot, &shard)? {
                return Err(Trouble::Refused(format!("it has no shard {shard}")));
            }
        }
        Ok(())
    }

    /// Brings one file into the cache; false if the repository lacks it.
    fn fetch(&self, snapshot: &Snapshot, file: &str) -> Result<bool, Trouble> {
        if snapshot.has(file) {
            return Ok(true);
        }
        let entry =
            self.client.look_up(self.id, &snapshot.commit, file).map_err(|trouble| trouble.with(file))?;
        entry.map_or(Ok(false), |entry| self.store(snapshot, file, &entry).map(|()| true))
    }

    fn store(&self, snapshot: &Snapshot, file: &str, entry: &Entry) -> Result<(), Trouble> {
        if snapshot.has(file) {
            return Ok(());
        }
        let stored =
            self.cache.store(snapshot, file, (&entry.tag, entry.size), |out| self.copy(file, entry, out));
        // The file is known to exist, so nothing may go on without it.
        stored.map_err(|trouble| Trouble::Refused(format!("{file}: {trouble}")))
    }

    fn copy(&self, file: &str, entry: &Entry, out: &mut impl Write) -> Result<(), Trouble> {
        let mut state = DownloadProgress { file: file.to_owned(), bytes: 0, total: entry.size.unwrap_or(0) };
        let (mut body, mut opened_at, mut buffer) = (self.client.open(entry, 0)?, 0, vec![0; 1 << 18]);
        loop {
            match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(len) => {
                    let written = out.write_all(&buffer[..len]);
                    written.map_err(|cause| Trouble::Refused(format!("cannot write it: {cause}")))?;
                    state.bytes += len as u64;
                    (self.progress)(&state);
                }
                // A broken connection is resumed, for as long as each one brings something.
                Err(error) if state.bytes > opened_at => {
                    opened_at = state.bytes;
                    body = self.client.open(entry, opened_at).map_err(|_| self.client.broken(error))?;
                }
                Err(error) => return Err(self.client.broken(error)),
            }
        }
        match entry.size {
            Some(size) if size != state.bytes => {
                Err(Trouble::Refused(format!("received {} bytes of {size}", state.bytes)))
            }
            _ => Ok(()),
        }
    }
}

//! The layout of the standard cache, which Python tools read and write too.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{Trouble, files, settings};

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

/// One commit of a repository.
pub(super) struct Snapshot {
    pub commit: String,
    pub dir: PathBuf,
    /// Holds an empty file for each name that the commit is known to lack.
    absent: PathBuf,
}

impl Cache {
    pub fn of(id: &str) -> Self {
        let (all, name) = (settings::cache(), format!("models--{}", id.replace('/', "--")));
        Self { root: all.join(&name), locks: all.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot {
        let [dir, absent] = ["snapshots", ".no_exist"].map(|folder| self.root.join(folder).join(commit));
        Snapshot { commit: commit.to_owned(), dir, absent }
    }

    /// The commit that a branch or a tag was at when it was last fetched. Any other revision stands for itself.
    pub fn find(&self, revision: &str) -> Snapshot {
        let commit = fs::read_to_string(self.root.join("refs").join(revision));
        self.snapshot(commit.as_deref().map_or(revision, str::trim))
    }

    pub fn record_ref(&self, revision: &str, commit: &str) -> Result<(), Trouble> {
        if self.find(revision).commit == commit {
            return Ok(());
        }
        create(&self.root.join("refs").join(revision), |path| fs::write(path, commit))
    }

    /// Links `file` of `snapshot` to the contents that `tag` names. If the cache lacks those, or they have another
    /// size, `fill` writes them first. Processes that want the same contents take turns.
    pub fn store(
        &self,
        snapshot: &Snapshot,
        file: &str,
        (tag, size): (&str, Option<u64>),
        fill: impl FnOnce(&mut File) -> Result<(), Trouble>,
    ) -> Result<(), Trouble> {
        let _lock = create(&self.locks.join(format!("{tag}.lock")), |path| {
            File::create(path).and_then(|lock| lock.lock().map(|()| lock))
        })?;
        let blob = self.root.join("blobs").join(tag);
        if !blob.metadata().is_ok_and(|found| size.is_none_or(|size| size == found.len())) {
            let partial = blob.with_file_name(format!("{tag}.incomplete"));
            let mut written = create(&partial, |path| File::create(path))?;
            // Python would take what is left here for a download to resume.
            fill(&mut written).inspect_err(|_| drop(fs::remove_file(&partial)))?;
            create(&blob, |path| written.sync_all().and_then(|()| fs::rename(&partial, path)))?;
        }
        if !snapshot.has(file) {
            create(&snapshot.dir.join(file), |path| {
                // It may be a link whose contents are gone.
                let _ = fs::remove_file(path);
                #[cfg(unix)]
                return std::os::unix::fs::symlink(
                    "../".repeat(file.split('/').count() + 1) + "blobs/" + tag,
                    path,
                );
                #[cfg(not(unix))]
                fs::hard_link(&blob, path)
            })?;
        }
        Ok(())
    }
}

impl Snapshot {
    /// A file is linked into a snapshot only once it is whole.
    pub fn has(&self, file: &str) -> bool {
        self.dir.join(file).is_file()
    }

    /// Whether the file is here, or is known not to exist.
    pub fn knows(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    pub fn is_usable(&self) -> bool {
        self.has(files::CONFIG)
            && self.knows(files::TOKENIZER)
            && files::weight_files(&self.dir).is_ok_and(|names| names.iter().all(|name| self.has(name)))
    }

    pub fn record_absent(&self, file: &str) {
        // Without the record the next start asks again, which is only slower.
        let _ = create(&self.absent.join(file), |path| fs::write(path, ""));
    }
}

/// Makes the folder of `path`, and then has `make` create the file.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Trouble> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| make(path))
        .map_err(|cause| Trouble::Refused(format!("cannot write {}: {cause}", path.display())))
}

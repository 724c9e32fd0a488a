//! Baselines on disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use super::{Baseline, BaselineError};

/// Far above any baseline, and low enough that naming the weights by mistake costs nothing.
const MAX_BYTES: u64 = 64 << 20;

impl Baseline {
    /// Reads a file, as JSON whatever its extension.
    ///
    /// # Errors
    /// [`BaselineError::Io`]; otherwise as [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, BaselineError> {
        let mut bytes = Vec::new();
        if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
            return Err(BaselineError::malformed(format_args!("the file is over {} MiB", MAX_BYTES >> 20)));
        }
        Self::parse(bytes)
    }

    /// Writes a file atomically: a reader, or a crash, finds the old contents or the new. An existing
    /// file keeps its permissions, and a link to one is followed.
    ///
    /// # Errors
    /// [`BaselineError::Io`], also if `path` exists and is not a regular file. It is then untouched.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), BaselineError> {
        Ok(replace(path.as_ref(), self.to_json().as_bytes())?)
    }
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (target, permissions) = match fs::metadata(path) {
        Ok(old) if old.is_file() => (fs::canonicalize(path)?, Some(old.permissions())),
        // A rename would put a file in the place of a device or a pipe.
        Ok(_) => return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), None),
        Err(error) => return Err(error),
    };
    // Beside the target, since a rename is atomic only within one file system. `create_new` gives a new
    // baseline the usual permissions, where tempfile's own would be for its owner alone.
    let folder = target.parent().unwrap_or(Path::new(""));
    let mut draft =
        tempfile::Builder::new().prefix(".baseline-").make_in(folder, |path| File::create_new(path))?;
    draft.as_file_mut().write_all(bytes)?;
    permissions.map_or(Ok(()), |old| draft.as_file().set_permissions(old))?;
    draft.as_file().sync_all()?;
    Ok(draft.into_temp_path().persist(target)?)
}

//! Why a checkpoint did not load, or a prompt did not encode.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why a checkpoint could not be opened or loaded. The message includes the underlying cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The argument is neither a folder nor of the form of a hub id.
    #[error("no such folder: {}", path.display())]
    #[non_exhaustive]
    NoSuchFolder {
        /// What was given.
        path: PathBuf,
    },
    /// The model is not in the cache, and the hub did not deliver it.
    #[error("{id} is not a local folder, is not in the cache, and could not be downloaded: {cause}")]
    #[non_exhaustive]
    Download {
        /// The hub id.
        id: String,
        /// What went wrong.
        cause: String,
    },
    /// Another tool has cached the model without files that can change its prompts, and the hub withholds them.
    #[error(
        "the cached {id} lacks {files}, which can change its prompts: {cause}. HF_HUB_OFFLINE=1 uses it as it is"
    )]
    #[non_exhaustive]
    Incomplete {
        /// The hub id.
        id: String,
        /// The names of those files.
        files: String,
        /// What went wrong.
        cause: String,
    },
    /// A file is missing or unreadable.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
    /// A file is truncated or malformed, or holds an impossible value.
    #[error("{} is invalid: {cause}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The checkpoint needs something that is not implemented.
    #[error("unsupported {what}: got {found}, expected {supported}")]
    #[non_exhaustive]
    Unsupported {
        /// The kind of thing, such as `architecture`.
        what: &'static str,
        /// What the checkpoint has.
        found: String,
        /// What is implemented.
        supported: &'static str,
    },
    /// A tensor is missing, misshapen or too large to hold.
    #[error("tensor {name}: {cause}")]
    #[non_exhaustive]
    Tensor {
        /// Its name in the checkpoint.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The thread count is out of range, or the system refused a thread.
    #[error(transparent)]
    Threads(crate::base::Error),
    /// The model cannot run on the device.
    #[error(transparent)]
    Device(crate::base::Error),
}

impl LoadError {
    pub(super) fn io(path: &Path, cause: std::io::Error) -> Self {
        Self::Io { path: path.to_owned(), cause }
    }

    pub(super) fn invalid(path: &Path, cause: impl Display) -> Self {
        Self::Invalid { path: path.to_owned(), cause: cause.to_string() }
    }

    pub(super) fn unsupported(what: &'static str, found: impl Display, supported: &'static str) -> Self {
        Self::Unsupported { what, found: found.to_string(), supported }
    }

    pub(super) fn tensor(name: &str, cause: impl Display) -> Self {
        Self::Tensor { name: name.to_owned(), cause: cause.to_string() }
    }
}

/// Why a text or a conversation could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// The checkpoint has no chat template, as is usual for a base model.
    #[error("the model has no chat template in chat_template.jinja or tokenizer_config.json")]
    NoChatTemplate,
    /// The template is malformed, or it refused the conversation.
    #[error("the chat template failed: {0}")]
    ChatTemplate(String),
    /// The tokenizer refused the text.
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    /// A message holds the name of a special token, and with this chat template or tokenizer the name
    /// cannot be kept as text.
    #[error("a message holds the name of a special token, which this model cannot take as text: remove it")]
    SpecialTokenInMessage,
}

//! A model's files, found in a folder or fetched from the hub.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::chat::ChatTemplate;
use super::config::Config;
use super::cpu::Cpu;
use super::named_tokens::NamedTokens;
use super::weights::Weights;
use super::{DownloadProgress, Llama, LoadError, Tokenizer, files, hub, thinking, tokenizer};
use crate::rules::params::generation_config::GenerationConfig;
use crate::running::model::ModelSpec;

/// A checkpoint in the Hugging Face layout, all of whose files are on this machine.
pub struct Checkpoint {
    dir: PathBuf,
    config_json: String,
    config: Config,
    warning: Option<String>,
    /// The model needs the tokenizer's id range, and parsing it twice would slow every start.
    encoder: OnceLock<Option<Arc<tokenizers::Tokenizer>>>,
}

impl Checkpoint {
    /// Opens a local folder or, if there is none of that name, a hub id such as
    /// `HuggingFaceTB/SmolLM2-135M-Instruct`. A model in the Hugging Face cache opens without the
    /// network; any other is downloaded there.
    ///
    /// # Errors
    /// [`LoadError::NoSuchFolder`], [`LoadError::Download`] or [`LoadError::Incomplete`] if the files cannot be had.
    /// [`LoadError::Io`], [`LoadError::Invalid`] or [`LoadError::Unsupported`] for `config.json`,
    /// which is judged before any weights are downloaded.
    pub fn open(id_or_dir: impl AsRef<Path>) -> Result<Self, LoadError> {
        Self::open_with_progress(id_or_dir, |_| {})
    }

    /// As [`open`](Self::open), and calls `progress` as each file downloads.
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn open_with_progress(
        id_or_dir: impl AsRef<Path>,
        progress: impl Fn(&DownloadProgress) + Send + Sync + 'static,
    ) -> Result<Self, LoadError> {
        Self::open_revision(id_or_dir, None, progress)
    }

    /// As [`open_with_progress`](Self::open_with_progress), at a branch, a tag or a commit of a hub model.
    /// `None` is `main`.
    ///
    /// # Errors
    /// As [`open`](Self::open), and [`LoadError::Unsupported`] for a malformed revision or one of a local folder.
    pub fn open_revision(
        id_or_dir: impl AsRef<Path>,
        revision: Option<&str>,
        progress: impl Fn(&DownloadProgress),
    ) -> Result<Self, LoadError> {
        let given = id_or_dir.as_ref();
        let (dir, warning) = if given.is_dir() {
            if let Some(revision) = revision {
                return Err(LoadError::unsupported(
                    "revision",
                    revision,
                    "none, since the model is a local folder",
                ));
            }
            (given.to_owned(), None)
        } else if let Some(id) = given.to_str().filter(|id| hub::is_id(id)) {
            hub::snapshot(id, revision.unwrap_or(hub::DEFAULT_REVISION), &progress)?
        } else {
            return Err(LoadError::NoSuchFolder { path: given.into() });
        };
        if let Some(warning) = &warning {
            tracing::warn!("{warning}");
        }
        let path = dir.join(files::CONFIG);
        let config_json = files::read_text(&path)?;
        let config = Config::parse(&path, &config_json)?;
        Ok(Self { dir, config_json, config, warning, encoder: OnceLock::new() })
    }

    /// Set if the model comes from a cache that may lack some of its files, and the hub could not be asked.
    /// It is also logged through `tracing`.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    getters! {
        /// The folder that holds the files.
        ref dir: &Path;
        /// The text of `config.json`, without a byte order mark.
        ref config_json: &str;
    }

    /// The model's sampling defaults; none if it has no `generation_config.json`. A loaded model's
    /// [`ModelSpec`] already holds that file's EOS ids.
    ///
    /// # Errors
    /// [`LoadError::Io`] or [`LoadError::Invalid`] for a damaged file.
    pub fn generation_config(&self) -> Result<GenerationConfig, LoadError> {
        let path = self.dir.join(files::GENERATION_CONFIG);
        let Some(text) = files::read_optional(&path)? else { return Ok(GenerationConfig::default()) };
        // Bad syntax is reported as for the other files.
        files::parse_object(&path, &text)?;
        GenerationConfig::parse(&text).map_err(|cause| LoadError::invalid(&path, cause))
    }

    /// Reads the weights into a model that runs on `threads` threads, the caller's included.
    ///
    /// # Errors
    /// [`LoadError::Io`] or [`LoadError::Invalid`] for a missing, truncated or corrupt file,
    /// [`LoadError::Tensor`] for a missing or misshapen tensor, [`LoadError::Unsupported`] for
    /// quantised weights, and [`LoadError::Threads`].
    pub fn load_model(&self, threads: usize) -> Result<Llama, LoadError> {
        let (spec, weights) = (self.spec()?.with_batch_invariant(true), Weights::open(&self.dir)?);
        Llama::load(Cpu::new(threads).map_err(LoadError::Threads)?, self.config.clone(), spec, &weights)
    }

    /// Reads the weights into a model that runs candle's own operations on `device`. On CUDA its
    /// logits stay there, for a sampler on that device's stream. It is not batch-invariant.
    ///
    /// # Errors
    /// As [`load_model`](Self::load_model), with [`LoadError::Tensor`] if the weights do not fit on the
    /// device. [`LoadError::Device`] for Metal, or for CUDA without the `candle-0-11-cuda` feature.
    #[cfg(feature = "candle-0-11")]
    pub fn load_model_on_candle_0_11(&self, device: &candle_core::Device) -> Result<Llama, LoadError> {
        let (spec, weights) = (self.spec()?, Weights::open(&self.dir)?);
        let ops = super::portable::Portable::new(device).map_err(LoadError::Device)?;
        Llama::load(ops, self.config.clone(), spec, &weights)
    }

    /// The vocabulary, context, EOS ids and thinking markers, for those who run the weights with a model of their own.
    ///
    /// # Errors
    /// [`LoadError::Io`] or [`LoadError::Invalid`] for a damaged tokenizer or `generation_config.json`.
    pub fn spec(&self) -> Result<ModelSpec, LoadError> {
        let ids = self.encoder()?.map_or(usize::MAX, |encoder| tokenizer::id_range(encoder));
        let vocab_size = self.config.vocab_size.min(ids);

        let more = self.generation_config()?;
        let named = NamedTokens::read(&self.dir).ok();
        let named = self.encoder()?.and_then(|encoder| encoder.token_to_id(named?.text("eos_token")?));
        let mut eos = Vec::new();
        for &id in self.config.eos_token_ids.iter().chain(more.eos_token_ids()).chain(&named) {
            // An id that is never drawn ends nothing, and the sampler would refuse it.
            if (id as usize) < vocab_size && !eos.contains(&id) {
                eos.push(id);
            }
        }
        // The weights need no template, so a damaged one is for `load_tokenizer` to report.
        let template = ChatTemplate::load(&self.dir).ok().flatten();
        let markers =
            self.encoder()?.and_then(|encoder| thinking::markers(encoder, template.as_ref(), vocab_size));
        Ok(ModelSpec::new(vocab_size, self.config.max_seq_len)
            .with_eos_token_ids(eos)
            .with_thinking_markers(markers))
    }

    /// Reads the tokenizer and the chat template; `None` if there is no `tokenizer.json`.
    ///
    /// # Errors
    /// [`LoadError::Io`] or [`LoadError::Invalid`] for a damaged file, and
    /// [`LoadError::Unsupported`] for a decoder whose tokens have no fixed bytes.
    pub fn load_tokenizer(&self) -> Result<Option<Tokenizer>, LoadError> {
        self.encoder()?.map(|encoder| Tokenizer::load(&self.dir, Arc::clone(encoder))).transpose()
    }

    fn encoder(&self) -> Result<Option<&Arc<tokenizers::Tokenizer>>, LoadError> {
        if let Some(encoder) = self.encoder.get() {
            return Ok(encoder.as_ref());
        }
        let encoder = tokenizer::read_encoder(&self.dir)?.map(Arc::new);
        Ok(self.encoder.get_or_init(|| encoder).as_ref())
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({})", self.dir.display())
    }
}

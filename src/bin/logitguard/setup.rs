//! The flags that commands share, and the sampler and engine that they ask for.

use std::io::IsTerminal;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};
use logitguard::FlightRecorder;
use logitguard::engine::{Engine, EngineConfig};
use logitguard::health::HealthConfig;
use logitguard::inject::{Inject, Injection};
use logitguard::limits::MAX_VOCAB_SIZE;
use logitguard::model::Model;
use logitguard::models::{Checkpoint, DownloadProgress, Llama, LoadError, Tokenizer};
use logitguard::{
    Backend, DegenerateRegistry, DegenerateTokens, NanPolicy, Sampler, SamplerConfig, SamplingParams, Stats,
    TokenId,
};

use crate::failure::Failure;
use crate::stderr::note;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// The default KV cache stays under this size. On the CPU, only the part in use takes memory.
const KV_BYTES: usize = 4 << 30;
const DRAFTER_TOKENS: usize = 4;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum BackendName {
    Reference,
    Cpu,
    /// Needs the `cuda` feature
    Cuda,
}

impl From<BackendName> for Backend {
    fn from(name: BackendName) -> Self {
        match name {
            BackendName::Reference => Self::Reference,
            BackendName::Cpu => Self::Cpu,
            BackendName::Cuda => Self::Cuda,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnNan {
    /// Fail the request
    Fail,
    /// Count the row, mark the request corrupted, and go on
    Observe,
}

impl From<OnNan> for NanPolicy {
    fn from(on_nan: OnNan) -> Self {
        match on_nan {
            OnNan::Fail => Self::Fail,
            OnNan::Observe => Self::Observe,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampler")]
pub struct SamplerArgs {
    /// Where to sample; every backend gives the same tokens
    #[arg(long, value_enum, default_value = "cpu")]
    backend: BackendName,
    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// The most sequences in one step
    #[arg(long, value_name = "N", default_value = "16")]
    max_batch: NonZero<usize>,
    /// The most logprobs that a request may ask for
    #[arg(long, value_name = "N", default_value_t = 20)]
    max_logprobs: usize,
    /// The most ids that return_kept lists [default: 4096; in replay, the vocabulary]
    #[arg(long, value_name = "N")]
    max_kept: Option<usize>,
    /// What a corrupt row does: one with NaN or +inf, or one that fails a row check
    #[arg(long, value_enum, default_value = "fail")]
    on_nan: OnNan,
    /// Count flat, dead and stale rows as corrupt [default: yes; in replay, no]
    #[arg(long, overrides_with = "no_row_checks")]
    row_checks: bool,
    /// Let flat, dead and stale rows pass
    #[arg(long)]
    no_row_checks: bool,
    /// Ids whose row of the output layer is all zeros, which are then no sign of a dead row; may be repeated
    #[arg(long, value_name = "ID|FIRST-LAST", value_delimiter = ',', value_parser = id_range)]
    zero_tokens: Vec<RangeInclusive<TokenId>>,
}

fn id_range(text: &str) -> Result<RangeInclusive<TokenId>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ids = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    ids.filter(|ids| !ids.is_empty() && (*ids.end() as usize) < MAX_VOCAB_SIZE).ok_or_else(|| {
        format!("expected an id below {MAX_VOCAB_SIZE}, or a range of them such as 32000-32767")
    })
}

impl SamplerArgs {
    pub fn max_batch(&self) -> usize {
        self.max_batch.get()
    }

    fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
    }

    pub fn configure(&self, config: SamplerConfig) -> SamplerConfig {
        let max_kept = self.max_kept.unwrap_or(config.max_kept());
        let row_checks = self.row_checks || config.row_checks() && !self.no_row_checks;
        config
            .with_row_checks(row_checks)
            .with_zero_token_ids(self.zero_tokens.iter().cloned().flatten())
            .with_max_kept(max_kept)
            .with_threads(self.threads())
            .with_max_slots(self.max_batch())
            .with_max_logprobs(self.max_logprobs)
            .with_nan_policy(self.on_nan.into())
    }

    pub fn backend(&self) -> Backend {
        self.backend.into()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineArgs {
    /// A model on the Hugging Face Hub, or a local folder
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    pub model: Option<String>,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
    /// The size of the KV cache [default: a full context for each sequence, up to 4 GiB]
    #[arg(long, value_name = "N")]
    kv_tokens: Option<NonZero<usize>>,
    /// Ignore the sampling defaults in the model's generation_config.json
    #[arg(long)]
    no_sampling_defaults: bool,
    /// Read the names of special tokens in chat messages as those tokens; a message can then forge a turn
    #[arg(long)]
    trust_special_tokens: bool,
    /// Guess up to this many tokens a step, by prompt lookup or with --draft-model [default: 0; with that, 4]
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,
    /// A smaller model with the same vocabulary, to guess tokens. It guesses best under `draw: gumbel`
    #[arg(long, value_name = "ID|DIR")]
    draft_model: Option<String>,
    /// Queue each step before reading the last one's results
    #[arg(long)]
    pub overlap: bool,
    /// Fail a request that repeats this token, besides any that the model declares; may be repeated
    #[arg(long, value_name = "ID")]
    degenerate_token: Vec<TokenId>,
    /// The copies in a row that fail a request [default: 20]
    #[arg(long, value_name = "N")]
    degenerate_run_length: Option<usize>,
    /// Fail such runs even for requests that set ignore_eos
    #[arg(long)]
    pin_degenerate: bool,
    /// Compute every answer again by prefill, and fail it unless the logits agree
    #[arg(long)]
    verify: bool,
    /// Do so for this share of the requests after they have been answered, for health alone
    #[arg(long, value_name = "F", default_value_t = 0.0, value_parser = share)]
    verify_share: f32,
    /// Seconds between canaries; 0 runs one in every step
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    canary_period: Duration,
    /// Save faulted rows here, with their prompts and outputs, as cases for `replay`
    #[arg(long, value_name = "DIR")]
    record_faults: Option<PathBuf>,
    /// Delete the oldest of those to stay within this size
    #[arg(long, value_name = "N", default_value_t = 256 << 20, requires = "record_faults")]
    record_max_bytes: u64,
    /// Corrupt the logits, to rehearse a failure: KIND@STEP or KIND@STEP+, with nan, inf, stuck=ID, drift, zero,
    /// hole, stale, swap, kv or decode-drift
    #[arg(long, value_name = "FAULT")]
    inject: Option<Injection>,
    #[command(flatten)]
    pub sampler: SamplerArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number from 0 up")
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

pub struct Loaded {
    pub engine: Engine<Box<dyn Model>>,
    pub tokenizer: Option<Tokenizer>,
    /// What stands in for the parameters that a request leaves out.
    pub default_params: SamplingParams,
}

impl Loaded {
    /// The prompt for a user's message, by the model's chat template.
    pub fn chat_prompt(&self, text: &str) -> Result<Vec<TokenId>, String> {
        let tokenizer =
            self.tokenizer.as_ref().ok_or("the model has no tokenizer.json: give prompt_token_ids")?;
        tokenizer.encode_chat(&[logitguard::models::Message::user(text)]).map_err(|error| error.to_string())
    }
}

type LoadModel = Box<dyn Fn(&Checkpoint) -> Result<Llama, LoadError>>;
type BuildSampler = Box<dyn FnOnce(SamplerConfig) -> logitguard::Result<Sampler>>;

impl EngineArgs {
    pub fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    /// Says how to load a model, and how to build a sampler for it. Models run on the GPU if the sampler
    /// does and this build can run them there, and then all must share a stream.
    #[cfg_attr(
        not(feature = "candle-0-11-cuda"),
        expect(clippy::unnecessary_wraps, reason = "a GPU can fail")
    )]
    fn place(&self) -> Result<(LoadModel, BuildSampler), Failure> {
        let (backend, threads) = (self.sampler.backend(), self.sampler.threads());
        // An injection edits logits in host memory.
        #[cfg(feature = "candle-0-11-cuda")]
        if backend == Backend::Cuda && self.inject.is_none() {
            let device = candle_core::Device::new_cuda(0)
                .map_err(|cause| Failure::Input(format!("cannot open CUDA device 0: {cause}")))?;
            let same_device = device.clone();
            return Ok((
                Box::new(move |checkpoint| checkpoint.load_model_on_candle_0_11(&same_device)),
                Box::new(move |config| Sampler::cuda(config, &(&device).try_into()?)),
            ));
        }
        Ok((
            Box::new(move |checkpoint| checkpoint.load_model(threads)),
            Box::new(move |config| Sampler::new(backend, config)),
        ))
    }

    pub fn load(&self) -> Result<Loaded, Failure> {
        // Before the model, which may take minutes to download.
        let recorder = self.record_faults.as_ref().map(|folder| {
            FlightRecorder::new(folder, self.record_max_bytes).map_err(|error| {
                Failure::Input(format!("cannot record faults in {}: {error}", folder.display()))
            })
        });
        let recorder = recorder.transpose()?;
        let checkpoint = download(self.model(), self.revision.as_deref())?;
        let default_params = match self.no_sampling_defaults {
            true => SamplingParams::new(),
            false => checkpoint.generation_config()?.sampling_params().map_err(|error| {
                Failure::Input(format!("{error}; --no-sampling-defaults does without that file's defaults"))
            })?,
        };
        let (load_model, build_sampler) = self.place()?;
        let model = load_model(&checkpoint)?;
        let (spec, tokenizer) = (model.spec(), checkpoint.load_tokenizer()?);
        let drafter =
            self.draft_model.as_deref().map(|name| open_drafter(name, tokenizer.as_ref())).transpose()?;
        let drafter = drafter.as_ref().map(load_model).transpose()?;
        let tokenizer = tokenizer.map(|it| it.with_trust_special_tokens(self.trust_special_tokens));

        let declared = DegenerateRegistry::new().declared(checkpoint.config_json())?;
        let degenerate =
            DegenerateTokens::new(declared.token_ids().iter().chain(&self.degenerate_token).copied())?
                .with_run_length(self.degenerate_run_length.unwrap_or(declared.run_length()))?;
        let sampling = spec
            .sampler_config()
            .with_degenerate_tokens(degenerate)
            .with_row_checks(true)
            .with_degenerate_pinned(self.pin_degenerate)
            .with_keep_faulted_rows(self.record_faults.is_some());
        let sampler = build_sampler(self.sampler.configure(sampling))?;

        let kv_bytes_per_token =
            model.kv_bytes_per_token() + drafter.as_ref().map_or(0, Llama::kv_bytes_per_token);
        let roomy =
            spec.max_seq_len().saturating_mul(self.sampler.max_batch()).min(KV_BYTES / kv_bytes_per_token);
        let mut config = EngineConfig::new()
            .with_max_batch(self.sampler.max_batch())
            .with_kv_tokens(self.kv_tokens.map_or(roomy, NonZero::get))
            .with_draft_tokens(self.draft_tokens.unwrap_or(if drafter.is_some() {
                DRAFTER_TOKENS
            } else {
                0
            }))
            .with_health(HealthConfig::new().with_canary_period(self.canary_period))
            .with_verify(self.verify)
            .with_verify_share(self.verify_share)
            .with_overlap(self.overlap);
        if let Some(tokenizer) = &tokenizer {
            config = config.with_vocabulary(tokenizer.vocabulary());
        }
        let model: Box<dyn Model> = match self.inject {
            Some(injection) => Box::new(Inject::new(model, injection)?),
            None => Box::new(model),
        };
        let mut engine = Engine::with_sampler(model, sampler, config)?;
        drafter.map(|drafter| engine.set_drafter(drafter)).transpose()?;
        if let Some(mut recorder) = recorder {
            engine.on_incident(move |incident| match recorder.record(incident) {
                Ok(path) => note(format_args!("recorded a fault: {}", path.display())),
                Err(error) => note(format_args!("warning: cannot record a fault: {error}")),
            })?;
        }
        Ok(Loaded { engine, tokenizer, default_params })
    }
}

/// The engine compares only the sizes of the two vocabularies. Here their tokens are known too.
fn open_drafter(name: &str, target: Option<&Tokenizer>) -> Result<Checkpoint, Failure> {
    let checkpoint = download(name, None)?;
    if let (Some(own), Some(target)) = (checkpoint.load_tokenizer()?, target) {
        let (own, target) = (own.vocabulary(), target.vocabulary());
        if let Some(id) =
            (0..own.len().max(target.len()) as TokenId).find(|&id| own.bytes(id) != target.bytes(id))
        {
            return Err(Failure::Input(format!(
                "--draft-model {name} has another vocabulary than the model: token {id} differs"
            )));
        }
    }
    Ok(checkpoint)
}

/// How drafting has gone, if there has been any.
pub fn draft_report(stats: &Stats) -> Option<String> {
    let Stats { drafts_accepted: accepted, drafts_proposed: proposed, .. } = *stats;
    let share = 100.0 * accepted as f64 / proposed.max(1) as f64;
    let mut text = format!("drafts accepted: {accepted} of {proposed} ({share:.0}%)");
    let troubles = [
        ("corrupt draft rows", stats.corrupt_draft_rows),
        ("failures of the drafter", stats.drafter_failures),
    ];
    text.extend(
        troubles.iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!("; {name}: {count}")),
    );
    (proposed + stats.corrupt_draft_rows + stats.drafter_failures > 0).then_some(text)
}

/// Opens a checkpoint, showing downloads as a bar on a terminal and as a line for each tenth elsewhere.
fn download(model: &str, revision: Option<&str>) -> Result<Checkpoint, Failure> {
    let template = "downloading {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::no_length().with_style(style);
    let (shown, logged) = (bar.clone(), parking_lot::Mutex::new((String::new(), 0)));
    let checkpoint = Checkpoint::open_revision(model, revision, move |progress: &DownloadProgress| {
        let (file, bytes, total) = (progress.file(), progress.bytes(), progress.total());
        if std::io::stderr().is_terminal() {
            shown.set_message(file.to_owned());
            shown.set_length(total);
            return shown.set_position(bytes);
        }
        let reached = (file.to_owned(), bytes * 10 / total.max(1));
        if std::mem::replace(&mut *logged.lock(), reached.clone()) != reached {
            note(format_args!("downloading {file}: {bytes} of {total} bytes"));
        }
    });
    bar.finish_and_clear();
    let checkpoint = checkpoint?;
    if let Some(warning) = checkpoint.warning() {
        note(format_args!("warning: {warning}"));
    }
    Ok(checkpoint)
}

//! The sampler: the way in for engines that have their own model loop.
//!
//! This file admits, edits and releases requests, and `submit.rs` runs steps. Both leave the work to a
//! backend, through the trait in `backend.rs`.

mod backend;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod masks;
mod outcome;
mod query;
mod results;
mod score;
mod shards;
mod slots;
mod step;
mod submit;

pub use masks::GrammarMasks;
pub use outcome::{Outcome, Outcomes, Ticket};
pub use query::{Query, sample};
pub use score::Score;
pub use slots::Slot;
pub use step::Step;
pub(crate) use submit::UnreadToken;

use crate::backend::Backend;
use crate::base::{Error, Result, TokenId, check_ids, check_range};
use crate::rules::config::SamplerConfig;
use crate::rules::params::SamplingParams;
use crate::rules::request::{Fingerprint, Request};
use crate::rules::state::RequestState;
use backend::StepBackend;
use host::HostBackend;
use shards::Sharding;
use slots::Slots;
use step::{CurrentStep, Phase};

/// Turns rows of logits into tokens for many requests at once, and fails the requests whose rows
/// are corrupt.
///
/// Calls take effect in the order in which they are made, whether or not earlier tickets have been
/// waited for. A sampler is `Send`, and starts no thread unless its config asks for more than one.
///
/// ```
/// use logitguard::{Logits, Sampler, SamplerConfig, SamplingParams};
///
/// let mut sampler = Sampler::cpu(SamplerConfig::new(3).with_eos_token_ids([2]))?;
/// let slot = sampler.admit(&SamplingParams::greedy(), &[0])?;
/// for row in [[0.0, 5.0, 1.0], [0.0, 1.0, 5.0], [5.0, 0.0, 0.0]] {
///     let ticket = sampler.submit(Logits::new(&row, 3)?, &[slot])?;
///     let outcome = sampler.wait(ticket)?.next().unwrap();
///     println!("{:?}", outcome.tokens()?);
///     if outcome.finish().is_some() {
///         break;
///     }
/// }
/// assert_eq!(sampler.release(slot)?.output(), [1, 2]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
pub struct Sampler {
    id: u64,
    config: SamplerConfig,
    kind: Backend,
    backend: Box<dyn StepBackend>,
    slots: Slots,
    step: CurrentStep,
    shards: Option<Sharding>,
}

impl Sampler {
    /// A sampler on the SIMD backend.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn cpu(config: SamplerConfig) -> Result<Self> {
        Self::new(Backend::Cpu, config)
    }

    /// A sampler on `backend`.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting out of range; [`Error::Thread`] if a thread cannot start;
    /// [`Error::Device`] if CUDA is not to be had.
    pub fn new(backend: Backend, config: SamplerConfig) -> Result<Self> {
        config.validate()?;
        #[cfg(feature = "cuda")]
        if backend == Backend::Cuda {
            return Self::cuda(config, &crate::cuda::Stream::new(0)?);
        }
        Ok(Self::on(HostBackend::new(backend, &config)?, backend, config))
    }

    fn on(backend: impl StepBackend, kind: Backend, config: SamplerConfig) -> Self {
        let (slots, step) = Default::default();
        Self {
            id: crate::base::unique(),
            config,
            kind,
            backend: Box::new(backend),
            slots,
            step,
            shards: None,
        }
    }

    /// The settings.
    pub fn config(&self) -> &SamplerConfig {
        &self.config
    }

    /// Where the work is done.
    pub fn backend(&self) -> Backend {
        self.kind
    }

    /// Slots that are not taken.
    pub fn free_slots(&self) -> usize {
        self.config.max_slots() - self.slots.live()
    }

    /// Gives a new request a slot, and a random seed if it has none.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a parameter out of range or an id past the vocabulary;
    /// [`Error::PromptTooLong`]; [`Error::SlotsFull`]; [`Error::Device`].
    pub fn admit(&mut self, params: &SamplingParams, prompt: &[TokenId]) -> Result<Slot> {
        let params = self.with_shared_seed(params).unwrap_or_else(|| params.clone());
        self.insert(RequestState::new(params, prompt))
    }

    /// Gives a slot to a request that was released, here or by another sampler.
    ///
    /// # Errors
    /// As [`admit`](Self::admit).
    pub fn resume(&mut self, state: &RequestState) -> Result<Slot> {
        self.insert(state.clone())
    }

    /// Copies a request into a new slot that draws the random words of `child_index`, for `n > 1`.
    ///
    /// # Errors
    /// As [`state`](Self::state); [`Error::SlotsFull`]; [`Error::Device`].
    pub fn fork(&mut self, slot: Slot, child_index: u32) -> Result<Slot> {
        let state = self.state(slot)?.clone();
        self.insert(state.with_child_index(child_index))
    }

    /// A copy of a request that draws its tokens and reports nothing else. It needs no free slot, so it must be
    /// discarded before the caller can see it.
    pub(crate) fn copy_for_drafts(&mut self, slot: Slot) -> Result<Slot> {
        // A capture would keep the slot from being freed.
        self.backend.check_uncaptured()?;
        let mut state = self.state(slot)?.clone();
        state.params = (state.params.with_logprobs(None).with_logprob_token_ids([]))
            .with_return_entropy(false)
            .with_return_kept(false);
        Ok(self.slots.insert(Request::new(state, &self.config)?))
    }

    fn insert(&mut self, state: RequestState) -> Result<Slot> {
        let request = Request::new(state, &self.config)?;
        if self.free_slots() == 0 {
            return Err(Error::SlotsFull { max_slots: self.config.max_slots() });
        }
        let slot = self.slots.insert(request);
        self.backend.admit(slot, self.slots.get(slot)?).inspect_err(|_| _ = self.slots.remove(slot))?;
        Ok(slot)
    }

    /// Frees a slot, and returns its request as every step submitted so far has left it. On a device
    /// that waits as [`state`](Self::state) does; [`discard`](Self::discard) never waits.
    ///
    /// # Errors
    /// [`Error::StaleSlot`]; [`Error::Usage`] while a prepared step names the slot, or during a
    /// capture.
    pub fn release(&mut self, slot: Slot) -> Result<RequestState> {
        self.check_unprepared(slot)?;
        self.state(slot)?;
        self.backend.evict(slot)?;
        self.slots.release(slot)
    }

    /// Frees a slot and drops its request, as for a cancellation. Steps that have been submitted still
    /// give their outcomes.
    ///
    /// # Errors
    /// As [`release`](Self::release).
    pub fn discard(&mut self, slot: Slot) -> Result<()> {
        self.check_unprepared(slot)?;
        self.slots.get(slot)?;
        self.backend.evict(slot)?;
        self.slots.remove(slot).map(drop)
    }

    /// A request as every step submitted so far has left it. On a device this waits for those steps,
    /// unless the request is known to have ended.
    ///
    /// # Errors
    /// [`Error::StaleSlot`]; [`Error::Usage`] if it would have to wait during a capture.
    pub fn state(&mut self, slot: Slot) -> Result<&RequestState> {
        Ok(self.state_and_config(slot)?.0)
    }

    pub(crate) fn state_and_config(&mut self, slot: Slot) -> Result<(&RequestState, &SamplerConfig)> {
        if self.slots.get(slot)?.state.end.is_none() {
            self.backend.catch_up(&mut self.slots, slot)?;
        }
        Ok((&self.slots.get(slot)?.state, &self.config))
    }

    /// Adds forced tokens to the output. Masks do not apply to them, but stop rules do: what follows
    /// the first match is cut, and the returned state shows the end.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an id past the vocabulary; otherwise as [`release`](Self::release).
    pub fn append(&mut self, slot: Slot, tokens: &[TokenId]) -> Result<&RequestState> {
        check_ids("appended tokens", tokens, self.config.vocab_size())?;
        self.edit(slot, |request, config| {
            request.append(tokens, config);
            Ok(())
        })
    }

    /// Rolls the output back to its first `len` tokens. If that drops any, it also takes back the
    /// request's end, unless what is left still fills `max_tokens`. Its NaN count stays.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the output is shorter; otherwise as [`release`](Self::release).
    pub fn truncate(&mut self, slot: Slot, len: usize) -> Result<&RequestState> {
        self.edit(slot, |request, config| {
            check_range("truncated length", len, 0..=request.state.output().len())?;
            request.truncate(len, config);
            Ok(())
        })
    }

    /// Replaces a request's parameters, from the next step that is submitted. It keeps its slot, its history, its
    /// NaN count and any end, and its seed unless `params` has one. It then draws what a request with that history
    /// and these parameters would; if it has `max_tokens` already, it ends with [`Length`](crate::Finish::Length).
    ///
    /// On a device this waits for the request's steps, as [`state`](Self::state) does.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a parameter out of range; otherwise as [`release`](Self::release). The request is then
    /// as it was.
    pub fn set_params(&mut self, slot: Slot, params: &SamplingParams) -> Result<&RequestState> {
        params.validate(&self.config)?;
        self.edit(slot, |request, config| {
            let params = params.clone().with_seed(params.seed().unwrap_or(request.state.seed()));
            *request = Request::new(RequestState { params, ..request.state.clone() }, config)?;
            Ok(())
        })
    }

    /// Changes the host's request. A device drops its copy, and the next step uploads a new one.
    fn edit(
        &mut self,
        slot: Slot,
        change: impl FnOnce(&mut Request, &SamplerConfig) -> Result<()>,
    ) -> Result<&RequestState> {
        self.check_unprepared(slot)?;
        self.backend.catch_up(&mut self.slots, slot)?;
        self.backend.evict(slot)?;
        self.shards.iter_mut().for_each(|shards| shards.forget(slot));
        let request = self.slots.get(slot)?;
        change(request, &self.config)?;
        request.last_fingerprint = Fingerprint::default();
        Ok(&request.state)
    }

    fn check_unprepared(&self, slot: Slot) -> Result<()> {
        if self.step.phase != Phase::Idle && self.step.slots.contains(&slot) {
            return Err(Error::Usage("the slot is part of a prepared step: collect that step first"));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Sampler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sampler")
            .field("backend", &self.kind)
            .field("config", &self.config)
            .field("live_slots", &self.slots.live())
            .finish_non_exhaustive()
    }
}

//! The sampler: the way in for engines that have their own model loop.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod device;
#[cfg(feature = "cuda")]
mod known_answer;
mod outcome;
mod score;
#[cfg(feature = "cuda")]
mod settle;
mod slots;
mod step;
mod submit;
mod unread;

pub use outcome::{Outcome, Outcomes, Ticket};
pub use score::Score;
pub use slots::Slot;
pub use step::{GrammarMasks, Step};
pub(crate) use unread::UnreadToken;

use crate::backend::Backend;
use crate::backend::host::Host;
use crate::backend::plan::Plan;
use crate::base::{Error, Result, TokenId, check_ids, check_range};
use crate::rules::config::SamplerConfig;
use crate::rules::params::SamplingParams;
use crate::rules::request::Request;
use crate::rules::state::RequestState;
use outcome::Records;
use slots::Slots;
use submit::{Phase, Site};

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
    backend: Backend,
    site: Site,
    slots: Slots,
    phase: Phase,
    plan: Plan,
    /// How many steps have been prepared, which numbers the plan.
    prepared_steps: u64,
    /// The slots of the plan's spans.
    planned: Vec<Slot>,
    #[expect(clippy::vec_box, reason = "requests move here from their slots, by pointer")]
    lent: Vec<Box<Request>>,
    records: Records,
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
        Ok(Self::on(Site::Host(Host::new(backend, &config)?), backend, config))
    }

    fn on(site: Site, backend: Backend, config: SamplerConfig) -> Self {
        Self {
            id: crate::base::unique(),
            site,
            config,
            backend,
            slots: Slots::default(),
            phase: Phase::Idle,
            plan: Plan::default(),
            prepared_steps: 0,
            planned: Vec::new(),
            lent: Vec::new(),
            records: Records::default(),
        }
    }

    /// The settings.
    pub fn config(&self) -> &SamplerConfig {
        &self.config
    }

    /// Where the work is done.
    pub fn backend(&self) -> Backend {
        self.backend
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
        self.insert(RequestState::new(params.clone(), prompt))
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

    fn insert(&mut self, state: RequestState) -> Result<Slot> {
        let request = Request::new(state, &self.config)?;
        if self.free_slots() == 0 {
            return Err(Error::SlotsFull { max_slots: self.config.max_slots() });
        }
        let slot = self.slots.insert(request);
        #[cfg(feature = "cuda")]
        if let Site::Device(device) = &mut self.site {
            device
                .place(&mut self.slots, &self.config, slot, 0)
                .inspect_err(|_| _ = self.slots.remove(slot))?;
        }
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
        #[cfg(feature = "cuda")]
        if let (end, Site::Device(device)) = (self.state(slot)?.end(), &mut self.site) {
            device.evict(slot)?;
            device.detach(slot, end);
        }
        Ok(self.slots.remove(slot)?.state)
    }

    /// Frees a slot and drops its request, as for a cancellation. Steps that have been submitted still
    /// give their outcomes.
    ///
    /// # Errors
    /// As [`release`](Self::release).
    pub fn discard(&mut self, slot: Slot) -> Result<()> {
        self.check_unprepared(slot)?;
        #[cfg(feature = "cuda")]
        if let (_, Site::Device(device)) = (self.slots.get(slot)?, &mut self.site) {
            device.discard(slot)?;
        }
        self.slots.discard(slot)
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
        #[cfg(feature = "cuda")]
        if let (None, Site::Device(device)) = (self.slots.get(slot)?.state.end, &mut self.site) {
            device.catch_up(&mut self.slots, &self.config, slot)?;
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
            for &token in tokens {
                if request.state.end.is_some() {
                    break;
                }
                request.push(token, config);
            }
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

    /// Changes the host's request. A device drops its copy, and the next step uploads a new one.
    fn edit(
        &mut self,
        slot: Slot,
        change: impl FnOnce(&mut Request, &SamplerConfig) -> Result<()>,
    ) -> Result<&RequestState> {
        self.check_unprepared(slot)?;
        #[cfg(feature = "cuda")]
        if let (_, Site::Device(device)) = (self.slots.get(slot)?, &mut self.site) {
            device.catch_up(&mut self.slots, &self.config, slot)?;
            device.evict(slot)?;
        }
        let request = self.slots.get(slot)?;
        change(request, &self.config)?;
        Ok(&request.state)
    }

    fn check_unprepared(&self, slot: Slot) -> Result<()> {
        if !matches!(self.phase, Phase::Idle) && self.planned.contains(&slot) {
            return Err(Error::Usage("the slot is part of a prepared step: collect that step first"));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Sampler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sampler")
            .field("backend", &self.backend)
            .field("config", &self.config)
            .field("live_slots", &self.slots.live())
            .finish_non_exhaustive()
    }
}

//! What a sampler does only when it is one rank of several.

use std::ops::Range;

use super::Sampler;
use super::host::HostBackend;
use super::slots::{Slot, Slots};
use super::step::{CurrentStep, Phase};
use crate::backend::Backend;
use crate::backend::shards::digest::Digest;
use crate::backend::shards::host::HostShards;
use crate::backend::shards::layout::{Layout, exchange_failed};
use crate::backend::shards::{Communicator, ExchangePlan};
use crate::base::arith::philox::random_word;
use crate::base::{Error, Result, TokenId, contained};
use crate::rules::config::SamplerConfig;
use crate::rules::filters::GREEDY;
use crate::rules::params::SamplingParams;
use crate::rules::state::RequestState;
use crate::rules::wanted::Wanted;

pub(super) struct Sharding {
    layout: Layout,
    /// The seeds that have been handed out.
    seeded: u64,
    /// By the index of a slot: its request's digest, as of its first step since it was admitted or edited. From there
    /// on the ranks' copies grow alike, for as long as their steps agree.
    digests: Vec<Option<(Slot, u64)>>,
}

impl Sharding {
    pub fn new(layout: Layout) -> Self {
        Self { layout, seeded: 0, digests: Vec::new() }
    }

    pub fn forget(&mut self, slot: Slot) {
        self.digests.get_mut(slot.index()).map(Option::take);
    }

    fn digest(&mut self, slot: Slot, if_unknown: impl FnOnce() -> Digest) -> u64 {
        self.digests.resize(self.digests.len().max(slot.index() + 1), None);
        let known = &mut self.digests[slot.index()];
        known.take_if(|(owner, _)| *owner != slot);
        known.get_or_insert_with(|| (slot, if_unknown().0)).1
    }

    /// For a request whose `state` has only the end of its `history`, and not its `position`.
    pub fn digest_query(&mut self, slot: Slot, state: &RequestState, history: &[TokenId], position: usize) {
        let mut digest = Digest::of_request(state);
        digest.add(history.iter().map(|&token| token.into()).chain([position as u64]));
        self.digest(slot, || digest);
    }

    /// Gives a checked step its plan and its digest.
    pub fn plan(
        &mut self,
        current: &mut CurrentStep,
        slots: &mut Slots,
        config: &SamplerConfig,
    ) -> Result<()> {
        let (mut shards, mut digest) = (std::mem::take(&mut current.checked.shards), Digest::default());
        let step = &current.checked;
        shards.begin(step, &self.layout);
        digest.add_step(step);
        for (span, &slot) in step.spans.iter().zip(&current.slots) {
            let request = slots.get(slot)?;
            let filters =
                std::iter::once(&request.filter).chain(request.thinking.as_ref().map(|it| &it.filter));
            shards.add(step, span.rows.clone(), filters, &Wanted::new(&request.state.params, config));
            digest.add([self.digest(slot, || Digest::of_request(&request.state))]);
        }
        for &(row, _) in &step.scored {
            shards.add(step, row..row + 1, std::iter::once(&GREEDY), &Wanted::score(step.scored_top));
        }
        shards.digest = Digest::of_debug(&(digest.0, shards.plan(false))).0;
        current.checked.shards = shards;
        Ok(())
    }
}

impl Sampler {
    /// One rank of a sampler whose vocabulary is [split](crate::shards). This rank has the logits of `ids`, and
    /// passes only those: the first value of each of its rows is that of `ids.start`. All else, masks and edits
    /// included, is given whole and alike on every rank. A rank with no ids passes one column, which is not read.
    ///
    /// Every rank must call this, and then make the same calls in the same order. On [`Backend::Cuda`] each exchange
    /// passes through the host; `Sampler::cuda_sharded` keeps them on the device.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the ranks' ids follow each other and cover the vocabulary; [`Error::Ranks`] if their
    /// configs differ, another rank cannot start, or the communicator fails; [`Error::Usage`] with `keep_faulted_rows`; otherwise as
    /// [`new`](Self::new).
    pub fn sharded(
        backend: Backend,
        config: SamplerConfig,
        ids: Range<usize>,
        mut communicator: impl Communicator,
    ) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if backend == Backend::Cuda {
            let communicator = crate::backend::cuda::ThroughHost::new(communicator);
            return Self::cuda_sharded(config, &crate::cuda::Stream::new(0)?, ids, communicator);
        }
        let host = config.validate().and_then(|()| HostBackend::new(backend, &config));
        let place = (communicator.rank(), communicator.ranks());
        let (layout, mut host) = Layout::agree(&config, (ids, false), place, host, |own, all| {
            contained(|| communicator.all_gather(own, all)).map_err(exchange_failed)
        })?;
        host.shards = Some(HostShards::new(layout.clone(), communicator, config.threads()));
        Ok(Self { shards: Some(Sharding::new(layout)), ..Self::on(host, backend, config) })
    }

    /// The ids whose logits it takes: the whole vocabulary, unless it is [sharded](Self::sharded).
    pub fn shard(&self) -> Range<usize> {
        self.shards.as_ref().map_or(0..self.config.vocab_size(), |shards| shards.layout.own())
    }

    /// The exchanges of the step that has been [prepared](Self::prepare). If every row has a processed one, the launch
    /// gathers them all instead.
    ///
    /// # Errors
    /// [`Error::Usage`] unless the sampler is sharded, and a step is prepared.
    pub fn exchange_plan(&self) -> Result<ExchangePlan> {
        let is_planned = self.shards.is_some() && self.step.phase == Phase::Prepared;
        let plan = is_planned.then(|| self.step.checked.shards.plan(false));
        plan.ok_or(Error::Usage("only the prepared step of a sharded sampler has a plan of exchanges"))
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.shards.is_some()
    }

    /// For a sharded sampler and `params` without a seed: those with the seed that every rank picks next.
    pub(super) fn with_shared_seed(&mut self, params: &SamplingParams) -> Option<SamplingParams> {
        let shards = self.shards.as_mut().filter(|_| params.seed().is_none())?;
        shards.seeded += 1;
        Some(params.clone().with_seed(random_word(
            shards.layout.seeds,
            shards.seeded as u32,
            (shards.seeded >> 32) as u32,
        )))
    }
}

//! The backends on the host. They work on the sampler's own requests, and a step is done at its launch.

use std::sync::Arc;

use super::backend::{NOT_LAUNCHED, StepBackend};
use super::results::{ResultsPool, SharedResults};
use super::slots::Slots;
use super::step::CurrentStep;
use crate::backend::Backend;
use crate::backend::counters::Counted;
use crate::backend::host::{Host, StepRows};
use crate::backend::shards::host::HostShards;
use crate::base::{Error, Result};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;

pub(super) struct HostBackend {
    host: Host,
    pub shards: Option<HostShards>,
    config: SamplerConfig,
    pool: ResultsPool,
    /// The results of the step that has been launched and not collected.
    launched: Option<Arc<SharedResults>>,
}

impl HostBackend {
    pub fn new(backend: Backend, config: &SamplerConfig) -> Result<Self> {
        let host = Host::new(backend, config.threads(), config.vocab_size())?;
        Ok(Self { host, shards: None, config: config.clone(), pool: ResultsPool::default(), launched: None })
    }
}

impl StepBackend for HostBackend {
    fn prepare(&mut self, step: &CurrentStep, _: &mut Slots) -> Result<()> {
        let step = &step.checked;
        if step.device_drafts.or(step.device_masks).is_some() || step.device_edits.is_some() {
            return Err(Error::Usage("drafts, masks and edits in device memory need the CUDA backend"));
        }
        Ok(())
    }

    fn launch(
        &mut self,
        step: &CurrentStep,
        slots: &mut Slots,
        raw: Logits<'_>,
        processed: Option<Logits<'_>>,
    ) -> Result<bool> {
        let checked = step.prepared()?;
        let width = self.shards.as_ref().map_or(self.config.vocab_size(), |shards| shards.layout.own().len());
        raw.check(checked.rows, width)?;
        processed.map_or(Ok(()), |processed| processed.check_processed(checked.rows, width))?;
        let logits = StepRows { raw: raw.on_host()?, processed: processed.map(Logits::on_host).transpose()? };
        let (shared, mut results) = self.pool.blank(step);
        let (host, config, spans) = (&mut self.host, &self.config, &mut results.spans);
        slots.lend(&step.slots, |requests| match &mut self.shards {
            Some(shards) => shards.sample((host, config), checked, logits, requests, spans),
            None => {
                host.sample(config, checked, logits, requests, spans);
                Ok(())
            }
        })?;
        shared.get_or_init(|| results);
        self.launched = Some(shared);
        Ok(true)
    }

    fn collect(&mut self, _: &CurrentStep, _: &mut Slots) -> Result<Arc<SharedResults>> {
        self.launched.take().ok_or(NOT_LAUNCHED)
    }

    fn counted(&mut self) -> &mut dyn Counted {
        &mut self.host
    }
}

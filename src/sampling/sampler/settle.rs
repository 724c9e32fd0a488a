//! Turns what a device sent back for a step into its outcomes, or into faults.

use super::outcome::Results;
use super::slots::Slots;
use crate::backend::cuda::CudaSampler;
use crate::base::{Error, Result};
use crate::rules::config::SamplerConfig;
use crate::rules::end::{End, Fault};

const FAILED: End = End::Fault(Fault::Device);

impl Results {
    /// Fills in the results of the step in `stage`, and brings its requests up to date. `waited` is
    /// what the wait for it gave: whether any result bears the step's stamp.
    pub(super) fn settle(
        &mut self,
        waited: Result<bool>,
        cuda: &mut CudaSampler,
        stage: usize,
        slots: &mut Slots,
        config: &SamplerConfig,
    ) {
        *self.error.get_mut() = match waited {
            // Only a graph can fail to run a step by the caller's mistake.
            Ok(false) if !self.launched => Some(Error::Usage(
                "no kernel ran the step: launch it, or a graph of its batch size, before collect",
            )),
            Ok(_) => {
                self.apply(cuda, stage, slots, config);
                None
            }
            Err(error) => {
                self.lose(slots);
                Some(error)
            }
        };
        for &slot in &self.slots {
            slots.note_read(slot);
            if slots.get(slot).is_ok_and(|request| request.state.end == Some(FAILED)) {
                cuda.distrust(slot.index());
            }
        }
    }

    fn apply(&mut self, cuda: &CudaSampler, stage: usize, slots: &mut Slots, config: &SamplerConfig) {
        for (index, (&slot, result)) in self.slots.iter().zip(&mut self.spans).enumerate() {
            match (slots.awaited(slot), cuda.is_stamped(stage, index)) {
                (Some(request), true) => cuda.apply(stage, index, request, config, result),
                (Some(request), false) => result.refute(&mut request.state.end),
                // The request has been released, and its result holds its end already.
                (None, stamped) => result.device_fault = !stamped,
            }
            if slots.take_lost(slot) {
                (result.device_fault, result.failed_by_device) = (true, true);
            }
        }
        for (index, result) in self.spans.iter_mut().enumerate().skip(self.slots.len()).take(self.scored) {
            match cuda.is_stamped(stage, index) {
                true => cuda.apply_score(stage, index, config, result),
                false => result.refute(&mut None),
            }
        }
    }

    /// Fails the running requests of a step that has no outcomes. Their next outcome tells of it.
    fn lose(&self, slots: &mut Slots) {
        for &slot in &self.slots {
            if let Some(request) = slots.awaited(slot)
                && request.state.end.is_none()
            {
                request.state.end = Some(FAILED);
                slots.mark_lost(slot);
            }
        }
    }
}

//! The tokens of a batch that only the device has.

use super::Batch;
use crate::base::{Error, Result, TokenId};
use crate::cuda::{DeviceSliceMut, Loan};
use crate::sampling::sampler::Sampler;

impl Batch {
    /// Replaces the placeholders in `ids`, which is your copy of [`token_ids`](Self::token_ids) in
    /// device memory, with the tokens that the last step samples. A model that
    /// [takes device tokens](super::Model::takes_device_tokens) calls this in every forward pass, after
    /// it has queued its upload and before it queues anything that reads the ids.
    ///
    /// It does not wait. It queues copies on the sampler's stream: one for each run of requests that are
    /// neighbours here and were so in the last step. For a batch without placeholders it does nothing.
    ///
    /// ```no_run
    /// use logitguard::cuda::DeviceSliceMut;
    /// use logitguard::model::{Batch, Model, ModelSpec};
    /// use logitguard::{BoxError, Logits, TokenId};
    /// # struct Mine;
    /// # impl Mine {
    /// #     fn upload(&mut self, _: &[TokenId]) -> Result<DeviceSliceMut<'_, TokenId>, BoxError> { Err("no device".into()) }
    /// #     fn run_layers(&mut self, _: &Batch) -> Result<Logits<'_>, BoxError> { Err("no device".into()) }
    /// # }
    ///
    /// impl Model for Mine {
    /// #   fn spec(&self) -> ModelSpec { ModelSpec::new(10, 10) }
    ///     fn takes_device_tokens(&self) -> bool {
    ///         true
    ///     }
    ///
    ///     fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, BoxError> {
    ///         batch.fill_device_tokens(&mut self.upload(batch.token_ids())?)?;
    ///         self.run_layers(batch)
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    /// [`Error::Shape`] if `ids` is shorter than the batch. With placeholders: [`Error::Usage`] for memory
    /// of another stream, during a capture, or after the forward pass; [`Error::Device`].
    pub fn fill_device_tokens(&self, ids: &mut DeviceSliceMut<'_, TokenId>) -> Result<()> {
        if ids.len() < self.token_ids().len() {
            let expected = format!("at least the batch's {}", self.token_ids().len());
            return Err(Error::shape("token ids in device memory", ids.len(), expected));
        }
        self.loan.as_ref().map_or(Ok(()), |loan| loan.copy(&self.placeholders, ids))
    }

    /// Runs a forward pass, during which the placeholders can be filled from `sampler`'s last step. A pass
    /// that leaves them has computed on wrong tokens, and fails.
    pub(crate) fn with_tokens_of<T>(
        &mut self,
        sampler: &Sampler,
        forward: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let Some(stream) = sampler.stream().filter(|_| !self.placeholders.is_empty()) else {
            return forward(self);
        };
        Loan::during(stream, &sampler.device_tokens()?, |loan| {
            self.loan = Some(loan.clone());
            let output = forward(self)?;
            match loan.was_copied() {
                true => Ok(output),
                false => {
                    Err(Error::Model("it takes device tokens, and did not call fill_device_tokens".into()))
                }
            }
        })
    }
}

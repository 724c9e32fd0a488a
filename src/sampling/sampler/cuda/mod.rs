//! What a sampler offers only on CUDA.

mod backend;
mod known_answer;
mod unread;

use std::any::Any;
use std::ops::Range;

use super::Sampler;
use super::masks::GrammarMasks;
use super::shards::Sharding;
use super::step::{Edits, Step, Words};
use crate::backend::Backend;
use crate::backend::cuda::{CudaSampler, DeviceShards};
use crate::base::{Error, Result, TokenId};
use crate::cuda::{DeviceCommunicator, DeviceSlice, Stream};
use crate::rules::config::SamplerConfig;
use backend::CudaBackend;

impl Sampler {
    /// A sampler on the device, in the order of `stream`. It first samples a few rows there and on
    /// the CPU, and compares every bit.
    ///
    /// Logits in device memory make a step one upload, two launches and one readback, none of which
    /// the host waits for. Logits in host memory are uploaded first. To use a graph, capture
    /// [`launch`](Self::launch) once for each batch size; each step is then
    /// [`prepare`](Self::prepare), the graph, and [`collect`](Self::collect). The graph must not be
    /// launched after the sampler is dropped.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting out of range; [`Error::Device`] if a call fails or the device
    /// disagrees with the CPU.
    pub fn cuda(config: SamplerConfig, stream: &Stream) -> Result<Self> {
        config.validate()?;
        known_answer::check(stream)?;
        Self::cuda_unchecked(config, stream)
    }

    /// As [`sharded`](Self::sharded), with the exchanges queued on `stream`: the host waits for none of them.
    ///
    /// A graph serves one [plan](Self::exchange_plan). So [`prepare`](Self::prepare) a step first; if its plan is
    /// new, capture [`launch`](Self::launch), on every rank; then run that plan's graph, and [`collect`](Self::collect).
    ///
    /// # Errors
    /// As `sharded` and [`cuda`](Self::cuda).
    pub fn cuda_sharded(
        config: SamplerConfig,
        stream: &Stream,
        ids: Range<usize>,
        communicator: impl DeviceCommunicator,
    ) -> Result<Self> {
        let backend = config.validate().and_then(|()| known_answer::check(stream));
        let backend = backend.and_then(|()| CudaBackend::new(stream, &config));
        let (shards, mut backend) = DeviceShards::new(&config, stream, ids, communicator, backend)?;
        let sharding = Sharding::new(shards.layout.clone());
        backend.cuda.shards = Some(shards);
        Ok(Self { shards: Some(sharding), ..Self::on(backend, Backend::Cuda, config) })
    }

    fn cuda_unchecked(config: SamplerConfig, stream: &Stream) -> Result<Self> {
        Ok(Self::on(CudaBackend::new(stream, &config)?, Backend::Cuda, config))
    }

    /// The bytes of device memory that a sampler takes when every slot holds a request with penalties
    /// and 64 tokens, prompt and `max_tokens` together. A new sampler takes it all, except that it starts
    /// with at most 64 MiB for requests.
    ///
    /// A history takes 4 bytes a token, or up to 20 with penalties, and has room for 8,192 more
    /// tokens or `max_tokens`. A grammar mask or an allow list takes a bit for each id. When a request
    /// does not fit, the memory for requests grows by half, or by 1 MiB or that request if either is more.
    /// Later requests reuse it, and it is freed with the sampler.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting out of range.
    pub fn device_memory(config: &SamplerConfig) -> Result<usize> {
        config.validate()?;
        Ok(CudaSampler::memory(config))
    }

    /// For each row of the last step, its request's last token: the input of the next forward pass.
    /// It is always a valid id (0 for an idle row), so it says nothing of faults; the outcomes do.
    /// The address never changes, and there are `max_rows` entries.
    ///
    /// # Errors
    /// [`Error::Usage`] on a host backend.
    pub fn device_tokens(&self) -> Result<DeviceSlice<'_, TokenId>> {
        self.device_rows(0)
    }

    /// As [`device_tokens`](Self::device_tokens): how many tokens the last step gave each row's request.
    ///
    /// # Errors
    /// [`Error::Usage`] on a host backend.
    pub fn device_accepted(&self) -> Result<DeviceSlice<'_, u32>> {
        self.device_rows(1)
    }

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.on_device().map(CudaSampler::stream)
    }

    fn device_rows(&self, array: usize) -> Result<DeviceSlice<'_, u32>> {
        let cuda = self.on_device().ok_or(Error::Usage("only the CUDA backend keeps tokens on a device"))?;
        Ok(cuda.tokens.slice(array * self.config.max_rows(), self.config.max_rows()))
    }

    fn on_device(&self) -> Option<&CudaSampler> {
        (&*self.backend as &dyn Any).downcast_ref().map(|backend: &CudaBackend| &backend.cuda)
    }
}

impl<'a> Step<'a> {
    /// As [`with_drafts`](Self::with_drafts), for ids in device memory.
    #[must_use]
    pub fn with_device_drafts(mut self, drafts: &'a DeviceSlice<'_, TokenId>) -> Self {
        self.drafts = Words::Device(drafts.data(), drafts.len());
        self
    }

    /// As [`with_edits`](Self::with_edits), for edits in device memory: edit `i` adds `deltas[i]` to `tokens[i]` of
    /// `rows[i]`. They may be in any order. To pad a list, repeat any row and token with a delta of 0.
    ///
    /// The host cannot check them, so a bad one is the fault [`BadEdit`](crate::Fault::BadEdit). They are read by
    /// one more kernel, which [`prepare`](Sampler::prepare) queues.
    #[must_use]
    pub fn with_device_edits(
        mut self,
        rows: &'a DeviceSlice<'_, u32>,
        tokens: &'a DeviceSlice<'_, TokenId>,
        deltas: &'a DeviceSlice<'_, f32>,
    ) -> Self {
        let lists = [rows.data(), tokens.data(), deltas.data()];
        self.edits = Edits::Device(lists, lists.map(|list| list.len));
        self
    }
}

impl<'a> GrammarMasks<'a> {
    /// As [`new`](Self::new), for words in device memory.
    pub fn from_device(words: &'a DeviceSlice<'_, u32>, stride: usize) -> Self {
        Self { words: Words::Device(words.data(), words.len()), stride, rows: None }
    }
}

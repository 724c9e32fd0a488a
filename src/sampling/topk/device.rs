//! Top-k from device memory to device memory.

use std::any::Any;

use super::TopK;
use crate::backend::cuda::CudaTopK;
use crate::backend::picks::TopKParams;
use crate::base::{Error, Result};
use crate::cuda::{DeviceSlice, DeviceSliceMut, Stream};
use crate::logits::Logits;

/// Where [`TopK::queue_select`] writes: the device's form of a [`Selection`](super::Selection).
#[derive(Debug)]
pub struct DeviceSelection<'a> {
    indices: DeviceSliceMut<'a, i32>,
    nan_counts: DeviceSliceMut<'a, i32>,
    values: Option<DeviceSliceMut<'a, f32>>,
}

impl<'a> DeviceSelection<'a> {
    /// `indices` has `k` places for each row, and `nan_counts` one. A row on which a kernel finds an
    /// invariant broken gets no picks, and a count of -1.
    pub fn new(indices: DeviceSliceMut<'a, i32>, nan_counts: DeviceSliceMut<'a, i32>) -> Self {
        Self { indices, nan_counts, values: None }
    }

    /// Room for the values, which [`TopKParams::with_values`] needs.
    #[must_use]
    pub fn with_values(mut self, values: DeviceSliceMut<'a, f32>) -> Self {
        self.values = Some(values);
        self
    }
}

impl TopK {
    /// On the device, in the order of `stream`. It allocates 18 MiB there, once.
    ///
    /// # Errors
    /// [`Error::Device`].
    pub fn cuda(stream: &Stream) -> Result<Self> {
        CudaTopK::new(stream).map(Self::on)
    }

    /// As [`select`](Self::select), but only queues kernels: it neither waits nor allocates, so a
    /// graph can capture it. Such a graph must not be launched after this `TopK` is dropped.
    ///
    /// # Errors
    /// As [`select`](Self::select); [`Error::Shape`] for an output of the wrong size;
    /// [`Error::Usage`] on a host backend, for scores in host memory, or for memory of another stream.
    pub fn queue_select(
        &mut self,
        scores: Logits<'_>,
        lengths: Option<&DeviceSlice<'_, i32>>,
        params: &TopKParams,
        out: DeviceSelection<'_>,
    ) -> Result<()> {
        let picks = (params, &out.indices, out.values.as_ref());
        self.on_device()?.queue(scores, lengths, Some(picks), &out.nan_counts)
    }

    /// As [`count_nans`](Self::count_nans), but only queues kernels.
    ///
    /// # Errors
    /// As [`queue_select`](Self::queue_select).
    pub fn queue_count_nans(
        &mut self,
        logits: Logits<'_>,
        lengths: Option<&DeviceSlice<'_, i32>>,
        nan_counts: DeviceSliceMut<'_, i32>,
    ) -> Result<()> {
        self.on_device()?.queue(logits, lengths, None, &nan_counts)
    }

    fn on_device(&mut self) -> Result<&mut CudaTopK> {
        let cuda = (&mut *self.backend as &mut dyn Any).downcast_mut();
        cuda.ok_or(Error::Usage("only the CUDA backend writes to device memory"))
    }
}

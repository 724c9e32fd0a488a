//! Top-k from device memory to device memory.

use super::{Site, TopK, TopKParams, check, check_len};
use crate::backend::cuda::{CudaTopK, TopKAddresses};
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
        Ok(Self::on(Site::Cuda(Box::new(CudaTopK::new(stream)?))))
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
        let places = scores.rows().saturating_mul(params.k());
        check_len("the indices", Some(out.indices.len()), places)?;
        check_len(
            "the values",
            Some(out.values.as_ref().map_or(0, DeviceSliceMut::len)),
            if params.values() { places } else { 0 },
        )?;
        let cuda = self.on_device()?;
        let stream = cuda.workspace.stream();
        let values = out.values.as_ref().filter(|_| params.values());
        let picks = (out.indices.address(stream)?, values.map_or(Ok(0), |values| values.address(stream))?);
        queue(cuda, scores, lengths, Some(params), picks, &out.nan_counts)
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
        queue(self.on_device()?, logits, lengths, None, (0, 0), &nan_counts)
    }

    fn on_device(&mut self) -> Result<&mut CudaTopK> {
        match &mut self.site {
            Site::Cuda(cuda) => Ok(cuda),
            Site::Host(_) => Err(Error::Usage("only the CUDA backend writes to device memory")),
        }
    }
}

fn queue(
    cuda: &mut CudaTopK,
    scores: Logits<'_>,
    lengths: Option<&DeviceSlice<'_, i32>>,
    params: Option<&TopKParams>,
    (indices, values): (u64, u64),
    nan_counts: &DeviceSliceMut<'_, i32>,
) -> Result<()> {
    check(scores, lengths.map(DeviceSlice::len), params)?;
    check_len("the NaN counts", Some(nan_counts.len()), scores.rows())?;
    let stream = cuda.workspace.stream();
    let matrix =
        stream.matrix(scores)?.ok_or(Error::Usage("queued work needs its input in device memory"))?;
    let lengths = lengths.map_or(Ok(0), |lengths| lengths.data().address(stream))?;
    let addresses = TopKAddresses { lengths, indices, values, nan_counts: nan_counts.address(stream)? };
    cuda.queue(matrix, params, addresses)
}

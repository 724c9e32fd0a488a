//! A stream, device memory and CUDA graphs. An engine normally supplies these; here the checks do.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError, result, sys};
use logitguard::cuda::{DeviceSlice, Stream};
use logitguard::half::{bf16, f16};
use logitguard::{Dtype, Logits};

use super::Checked;
use super::rows::Matrix;

/// Only after [`Stream::new`] has succeeded: without a driver, cudarc panics.
pub fn multiprocessors() -> Result<usize, DriverError> {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    Ok(CudaContext::new(0)?.attribute(attribute)? as usize)
}

/// A stream on device 0, whose context is current on this thread.
pub struct Device {
    pub stream: Stream,
    owner: Arc<CudaStream>,
}

impl Device {
    /// As [`multiprocessors`], only after [`Stream::new`] has succeeded.
    pub fn open() -> Checked<Self> {
        let owner = CudaContext::new(0)?.new_stream()?;
        std::mem::forget(Arc::clone(&owner));
        // SAFETY: the forgotten reference keeps the stream and its context alive until the process ends.
        let stream = unsafe { Stream::from_raw(owner.context().cu_ctx().cast(), owner.cu_stream().cast()) }?;
        Ok(Self { stream, owner })
    }

    /// A copy that starts `offset` bytes into its allocation and ends with it, so that a memory
    /// checker sees any read past it.
    pub fn upload(&self, bytes: &[u8], offset: usize) -> Checked<Buffer<'_>> {
        // SAFETY: the context is current, and the memory is written before it is read.
        let allocation = unsafe { result::malloc_sync(offset + bytes.len()) }?;
        let buffer =
            Buffer { device: self, allocation, address: allocation + offset as u64, size: bytes.len() };
        buffer.write(bytes)?;
        Ok(buffer)
    }

    /// Captures what `queue` puts on the stream.
    pub fn capture(&self, queue: impl FnOnce() -> Checked<()>) -> Checked<CudaGraph> {
        self.owner.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let queued = queue();
        // cudarc 0.19.3 cannot say "no flags". This one has no effect, as the graph allocates nothing.
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.owner.end_capture(flags)?;
        queued?;
        Ok(graph.ok_or("the capture gave no graph")?)
    }
}

pub struct Buffer<'a> {
    device: &'a Device,
    allocation: u64,
    address: u64,
    size: usize,
}

impl Buffer<'_> {
    /// Queues a copy of new contents.
    pub fn write(&self, bytes: &[u8]) -> Checked<()> {
        assert_eq!(bytes.len(), self.size);
        // SAFETY: the sizes agree, and pageable memory is read before the call returns.
        Ok(unsafe { result::memcpy_htod_async(self.address, bytes, self.device.owner.cu_stream()) }?)
    }

    pub fn slice<T>(&self) -> DeviceSlice<'_, T> {
        // SAFETY: the elements are ours, change only in the order of the stream, and outlive its work.
        unsafe { DeviceSlice::from_raw(self.address, self.size / size_of::<T>()) }
    }

    /// Lends the contents as logits in the shape of `matrix`.
    pub fn with_logits<T>(
        &self,
        matrix: &Matrix,
        work: impl FnOnce(Logits<'_>) -> logitguard::Result<T>,
    ) -> Checked<T> {
        let slices = (self.slice::<f32>(), self.slice::<f16>(), self.slice::<bf16>());
        let logits = match matrix.dtype {
            Dtype::F16 => Logits::from_device(&slices.1, matrix.rows, matrix.stride),
            Dtype::Bf16 => Logits::from_device(&slices.2, matrix.rows, matrix.stride),
            _ => Logits::from_device(&slices.0, matrix.rows, matrix.stride),
        };
        Ok(work(logits?)?)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        let _ = self.device.stream.synchronize();
        // SAFETY: the memory is ours, and no queued work is left to use it.
        let _ = unsafe { result::free_sync(self.allocation) };
    }
}

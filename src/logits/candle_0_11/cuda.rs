//! candle's CUDA device and storage, by way of the cudarc types inside them.

use std::ops::Range;

use candle_core::{Device, Storage, cuda};
use cudarc::driver::CudaSlice;

use super::{OUTSIDE_STORAGE, StorageRef};
use crate::base::{Error, Result};
use crate::cuda::{DeviceData, DeviceSlice, Stream};

/// The stream on which candle queues the device's work. Any device but CUDA is an [`Error::Usage`].
impl TryFrom<&Device> for Stream {
    type Error = Error;

    fn try_from(device: &Device) -> Result<Self> {
        match device {
            Device::Cuda(device) => Self::try_from(&device.cuda_stream()),
            _ => Err(Error::Usage("only candle's CUDA device has a stream")),
        }
    }
}

/// Elements of a CUDA tensor, under its read lock.
pub(super) struct Locked<'a> {
    storage: StorageRef<'a>,
    /// It names the stream that will free the memory, so no other stream is given the address.
    pub data: DeviceData,
}

impl<'a> Locked<'a> {
    pub fn new(storage: StorageRef<'a>, elements: Range<usize>) -> Result<Self> {
        let data = borrow(&storage, elements).ok_or(OUTSIDE_STORAGE)?;
        Ok(Self { storage, data })
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // cudarc records a read, for other streams to wait on, when a borrow ends. The first borrow
        // could not be kept beside the lock, and ended before the work was queued.
        borrow(&self.storage, 0..0);
    }
}

fn borrow(storage: &Storage, elements: Range<usize>) -> Option<DeviceData> {
    fn part<T>(slice: &CudaSlice<T>, elements: Range<usize>) -> Option<DeviceData> {
        let view = slice.try_slice(elements)?;
        Some(DeviceSlice::from(&view).data())
    }
    let Storage::Cuda(storage) = storage else { return None };
    // Not imported: scripts/public-api resolves imports, but not bodies, against candle without CUDA.
    match &storage.slice {
        cuda::CudaStorageSlice::F32(slice) => part(slice, elements),
        cuda::CudaStorageSlice::F16(slice) => part(slice, elements),
        cuda::CudaStorageSlice::BF16(slice) => part(slice, elements),
        _ => None,
    }
}

//! Safe ways in from cudarc 0.19.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, DevicePtr, DevicePtrMut};

use super::stream::StreamId;
use super::tracking::{Borrow, Detour, address_only};
use super::{DeviceSlice, DeviceSliceMut, Stream};
use crate::base::{Error, Result};

impl TryFrom<&Arc<CudaStream>> for Stream {
    type Error = Error;

    fn try_from(stream: &Arc<CudaStream>) -> Result<Self> {
        Self::owning(Arc::clone(stream))
    }
}

fn borrow<T>(memory: &impl DevicePtr<T>) -> DeviceSlice<'_, T> {
    let stream = memory.stream();
    let (address, borrow) = match Detour::around_capture(stream) {
        Some(detour) => detour.borrow(|side| address_only(memory.device_ptr(side))),
        None => Borrow::new(stream, || memory.device_ptr(stream)),
    };
    DeviceSlice::new(address, memory.len(), Some(StreamId::of(stream))).with_borrow(borrow)
}

/// The slice must be on the stream that it is used with. It can then be dropped as soon as the call
/// has returned.
///
/// It may be borrowed during a capture, which waits on the host for earlier writes to it. cudarc does not
/// track the launches of a graph, so order those against other streams yourself.
impl<'a, T> From<&'a CudaSlice<T>> for DeviceSlice<'a, T> {
    fn from(slice: &'a CudaSlice<T>) -> Self {
        borrow(slice)
    }
}

impl<'a, T> From<&'a CudaView<'_, T>> for DeviceSlice<'a, T> {
    fn from(view: &'a CudaView<'_, T>) -> Self {
        borrow(view)
    }
}

impl<'a, T> DeviceSliceMut<'a, T> {
    /// Borrows a [`CudaSlice`] or a `CudaViewMut` for work on `stream`, which must be its own.
    pub fn from_cudarc_0_19(memory: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Self {
        let (len, owner) = (memory.len(), StreamId::of(memory.stream()));
        let (address, borrow) = match Detour::around_capture(stream) {
            Some(detour) => detour.borrow(|side| address_only(memory.device_ptr_mut(side))),
            None => Borrow::new(stream, || memory.device_ptr_mut(stream)),
        };
        Self(DeviceSlice::new(address, len, Some(owner)).with_borrow(borrow))
    }
}

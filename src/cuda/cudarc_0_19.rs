//! Safe ways in from cudarc 0.19.

use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUpointer_attribute as Attribute};
use cudarc::driver::{CudaSlice, CudaStream, CudaView, DevicePtr, DevicePtrMut};

use super::context::{Entered, StreamId};
use super::slice::{OTHER_STREAM, Owner};
use super::tracking::{Borrow, Detour, address_only};
use super::{DeviceSlice, DeviceSliceMut, Stream};
use crate::base::{Error, Result};

impl TryFrom<&Arc<CudaStream>> for Stream {
    type Error = Error;

    fn try_from(stream: &Arc<CudaStream>) -> Result<Self> {
        Self::owning(Arc::clone(stream))
    }
}

/// # Safety
/// `memory` is one of cudarc's own types.
unsafe fn borrow<T>(memory: &impl DevicePtr<T>) -> DeviceSlice<'_, T> {
    let stream = memory.stream();
    let (address, borrow) = match Detour::around_capture(stream) {
        Some(detour) => detour.borrow(|side| address_only(memory.device_ptr(side))),
        None => Borrow::new(stream, || memory.device_ptr(stream)),
    };
    // SAFETY: those own their memory, and free it in the order of their stream.
    unsafe { DeviceSlice::new(address, memory.len(), Owner::Stream(StreamId::of(stream))) }
        .with_borrow(borrow)
}

/// The slice must be on the stream that it is used with. It can then be dropped as soon as the call
/// has returned.
///
/// It may be borrowed during a capture, which waits on the host for earlier writes to it. cudarc does not
/// track the launches of a graph, so order those against other streams yourself.
impl<'a, T> From<&'a CudaSlice<T>> for DeviceSlice<'a, T> {
    fn from(slice: &'a CudaSlice<T>) -> Self {
        // SAFETY: the type is cudarc's.
        unsafe { borrow(slice) }
    }
}

impl<'a, T> From<&'a CudaView<'_, T>> for DeviceSlice<'a, T> {
    fn from(view: &'a CudaView<'_, T>) -> Self {
        // SAFETY: the type is cudarc's.
        unsafe { borrow(view) }
    }
}

impl<'a, T> DeviceSliceMut<'a, T> {
    /// Borrows a [`CudaSlice`] or a `CudaViewMut` for work on `stream`, which must be its own.
    ///
    /// With any other stream, the call that is given the slice fails with [`Error::Usage`]. So it does for
    /// a `DevicePtrMut` of your own, unless the driver finds all its elements in one device allocation.
    pub fn from_cudarc_0_19(memory: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Self {
        let (len, id) = (memory.len(), StreamId::of(stream));
        let is_its_stream = StreamId::of(memory.stream()) == id;
        // Anyone may implement the trait, with any address. cudarc's own types need no call to the driver,
        // which may not know memory that was allocated in a capture.
        let is_cudarcs = std::any::type_name_of_val(memory).starts_with("cudarc::driver::");
        let (address, borrow) = match Detour::around_capture(stream) {
            Some(detour) => detour.borrow(|side| address_only(memory.device_ptr_mut(side))),
            None => Borrow::new(stream, || memory.device_ptr_mut(stream)),
        };
        let owner = if !is_its_stream {
            Owner::Unknown(OTHER_STREAM)
        } else if is_cudarcs || len == 0 || room_at(address, id) >= Some(len.saturating_mul(size_of::<T>())) {
            Owner::Stream(id)
        } else {
            Owner::Unknown("the slice does not lie within one allocation of device memory")
        };
        // SAFETY: a use gets through only for device memory, on the stream that will free it.
        Self(unsafe { DeviceSlice::new(address, len, owner) }.with_borrow(borrow))
    }
}

/// The bytes from `address` to the end of its allocation, if it is in device memory. A capture allows this.
fn room_at(address: u64, stream: StreamId) -> Option<usize> {
    let _entered = Entered::new(stream).ok()?;
    let (mut kind, mut start, mut size) = (0u32, 0u64, 0usize);
    let mut asked = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut answers = [(&raw mut kind).cast(), (&raw mut start).cast(), (&raw mut size).cast()];
    // SAFETY: each answer goes to a local of its attribute's type.
    unsafe { cu::cuPointerGetAttributes(3, asked.as_mut_ptr(), answers.as_mut_ptr(), address) }
        .result()
        .ok()?;
    let room = size.checked_sub(address.checked_sub(start)? as usize);
    room.filter(|_| kind == cu::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
}

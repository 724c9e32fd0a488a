//! Borrowed device memory.

use std::marker::PhantomData;

use super::Stream;
use super::context::StreamId;
#[cfg(feature = "cudarc-0-19")]
use super::tracking::Borrow;
use crate::base::{Error, Result};

pub(super) const OTHER_STREAM: &str =
    "the device memory belongs to another stream, which could free it too early";

/// Elements in device memory, without their type or lifetime.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceData {
    address: u64,
    element_size: usize,
    pub len: usize,
    owner: Owner,
}

/// What keeps borrowed memory allocated while queued work uses it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Owner {
    /// The caller has promised to.
    Caller,
    /// It is freed in the order of this stream.
    Stream(StreamId),
    /// Nothing does, for this reason, so every use is refused.
    #[cfg(feature = "cudarc-0-19")]
    Unknown(&'static str),
}

impl DeviceData {
    /// The address, for work on `stream`. Memory that is freed in the order of that same stream
    /// outlives all the work queued before its owner is dropped.
    pub fn address(&self, stream: &Stream) -> Result<u64> {
        match self.owner {
            Owner::Stream(owner) if owner != stream.id() => return Err(Error::Usage(OTHER_STREAM)),
            #[cfg(feature = "cudarc-0-19")]
            Owner::Unknown(reason) => return Err(Error::Usage(reason)),
            Owner::Caller | Owner::Stream(_) => {}
        }
        if self.len > 0 && (self.address == 0 || !self.address.is_multiple_of(self.element_size as u64)) {
            let expected = format_args!("a non-null multiple of the element size {}", self.element_size);
            return Err(Error::invalid("device address", format_args!("{:#x}", self.address), expected));
        }
        Ok(self.address)
    }
}

/// Elements in device memory that the library may read.
pub struct DeviceSlice<'a, T> {
    data: DeviceData,
    #[cfg(feature = "cudarc-0-19")]
    _borrow: Option<Borrow<'a>>,
    _elements: PhantomData<&'a [T]>,
}

impl<'a, T> DeviceSlice<'a, T> {
    /// Borrows `len` elements at a device address.
    ///
    /// # Safety
    /// They must be readable in the context of the stream that they are used with, and must stay
    /// allocated and unchanged until that stream has run the work that they are given to (or, under
    /// capture, every launch of the graph).
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        // SAFETY: the caller has promised it.
        unsafe { Self::new(address, len, Owner::Caller) }
    }

    /// # Safety
    /// As [`from_raw`](Self::from_raw), for every use that `owner` lets through.
    pub(super) unsafe fn new(address: u64, len: usize, owner: Owner) -> Self {
        Self {
            data: DeviceData { address, element_size: size_of::<T>(), len, owner },
            #[cfg(feature = "cudarc-0-19")]
            _borrow: None,
            _elements: PhantomData,
        }
    }

    #[cfg(feature = "cudarc-0-19")]
    pub(super) fn with_borrow(self, borrow: Borrow<'a>) -> Self {
        Self { _borrow: Some(borrow), ..self }
    }

    /// The device address of the first element.
    pub fn as_raw(&self) -> u64 {
        self.data.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.data.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.data.len == 0
    }

    pub(crate) fn data(&self) -> DeviceData {
        self.data
    }
}

/// Elements in device memory that the library may write.
pub struct DeviceSliceMut<'a, T>(pub(super) DeviceSlice<'a, T>);

impl<T> DeviceSliceMut<'_, T> {
    /// Borrows `len` elements at a device address.
    ///
    /// # Safety
    /// As [`DeviceSlice::from_raw`]; they must also be writable, and overlap no other argument.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        // SAFETY: the caller has promised it.
        Self(unsafe { DeviceSlice::from_raw(address, len) })
    }

    /// The device address of the first element.
    pub fn as_raw(&self) -> u64 {
        self.0.as_raw()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn address(&self, stream: &Stream) -> Result<u64> {
        self.0.data.address(stream)
    }
}

impl<T> std::fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} elements at {:#x}", self.data.len, self.data.address)
    }
}

impl<T> std::fmt::Debug for DeviceSliceMut<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

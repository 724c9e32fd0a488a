//! The memory and events that the backend owns. Callers have bound the stream's context.

use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;
use cudarc::driver::{result, sys as cu};

use super::driver::During;
use super::leftovers::{Allocation, Memory};
use super::slice::Owner;
use super::{DeviceData, DeviceSlice, Stream};
use crate::base::Result;

/// Device memory, allocated and freed in the order of its stream. Its contents start out undefined.
pub(crate) struct DeviceBuffer {
    stream: Stream,
    address: u64,
    size: usize,
    is_pooled: bool,
}

impl DeviceBuffer {
    pub fn new(stream: &Stream, size: usize) -> Result<Self> {
        Self::allocate(stream, size, stream.has_pools())
    }

    /// Memory that is there at once, and is no part of any capture. Freeing it waits for the device.
    pub fn unpooled(stream: &Stream, size: usize) -> Result<Self> {
        Self::allocate(stream, size, false)
    }

    fn allocate(stream: &Stream, size: usize, is_pooled: bool) -> Result<Self> {
        // SAFETY: the stream is alive, and nothing reads the memory from the host.
        let address = unsafe {
            if is_pooled {
                result::malloc_async(stream.handle(), size.max(1))
            } else {
                result::malloc_sync(size.max(1))
            }
        };
        Ok(Self {
            stream: stream.clone(),
            address: address.during("allocating device memory")?,
            size,
            is_pooled,
        })
    }

    /// Makes room for `size` bytes. Growing loses the contents and changes the address.
    pub fn reserve(&mut self, size: usize) -> Result<()> {
        if size > self.size {
            *self = Self::new(&self.stream, size.max(self.size * 2))?;
        }
        Ok(())
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The device address of byte `offset`, as the kernels' arguments hold it.
    pub fn pointer<T>(&self, offset: usize) -> *mut T {
        (self.address + offset as u64) as *mut T
    }

    fn range(&self, offset: usize, size: usize) -> u64 {
        assert!(offset + size <= self.size, "a copy stays inside its buffer");
        self.address + offset as u64
    }

    /// Waits for the stream, and writes the buffer.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is inside the buffer, and the wait below ends the copy while `values` lives.
        unsafe {
            result::memcpy_htod_async(self.range(offset, size_of_val(values)), values, self.stream.handle())
        }
        .during("copying to the device")?;
        self.stream.synchronize()
    }

    /// Waits for the stream, and reads the buffer.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let source = self.range(offset, size_of_val(values));
        // SAFETY: the range is inside the buffer, and any bytes are a valid `T`. `values` is the
        // library's own pageable memory, so the copy is over when the call returns.
        unsafe { result::memcpy_dtoh_async(values, source, self.stream.handle()) }
            .during("copying from the device")?;
        self.stream.synchronize()
    }

    /// Queues a copy from `part` of `pinned` to byte `offset`.
    ///
    /// # Safety
    /// That part must not be written until the copy has run.
    pub unsafe fn upload(&self, offset: usize, pinned: &Pinned, part: Range<usize>) -> Result<()> {
        let to = self.range(offset, part.len());
        // SAFETY: both ranges are inside their buffers, and `Pinned` outlives its stream's work.
        unsafe { result::memcpy_htod_async(to, &pinned.bytes()[part], self.stream.handle()) }
            .during("copying to the device")
    }

    /// Queues a copy of the first `size` bytes into `pinned`.
    ///
    /// # Safety
    /// The bytes of `pinned` must not be borrowed until the copy has run.
    pub unsafe fn read_back(&self, pinned: &mut Pinned, size: usize) -> Result<()> {
        if size == 0 {
            return Ok(());
        }
        let (to, from) = (&mut pinned.bytes_mut()[..size], self.range(0, size));
        // SAFETY: both ranges are inside their buffers, and `Pinned` outlives its stream's work.
        unsafe { result::memcpy_dtoh_async(to, from, self.stream.handle()) }.during("copying from the device")
    }

    /// Queues a copy of the 32-bit `words` to byte `offset`.
    ///
    /// # Safety
    /// The [`DeviceSlice`] of such words that they came from is still borrowed.
    pub unsafe fn copy_from(&self, offset: usize, words: DeviceData) -> Result<()> {
        let (from, size) = (words.address(&self.stream)?, 4 * words.len);
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the range is inside the buffer, and a slice outlives the work queued while it is borrowed.
        unsafe { self.stream.copy(self.range(offset, size), from, size) }
    }

    /// Queues the zeroing of the first `size` bytes.
    pub fn zero(&self, size: usize) -> Result<()> {
        self.zero_at(0, size)
    }

    pub fn zero_at(&self, offset: usize, size: usize) -> Result<()> {
        // SAFETY: the range is inside the buffer.
        unsafe { result::memset_d8_async(self.range(offset, size), 0, size, self.stream.handle()) }
            .during("clearing device memory")
    }

    /// Lends `len` elements, from element `first`.
    pub fn slice<T>(&self, first: usize, len: usize) -> DeviceSlice<'_, T> {
        let address = self.range(first * size_of::<T>(), len * size_of::<T>());
        // SAFETY: the range is inside the buffer, which is freed in the order of that stream.
        unsafe { DeviceSlice::new(address, len, Owner::Stream(self.stream.id())) }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let kind = if self.is_pooled { Allocation::Pooled } else { Allocation::Unpooled };
        // SAFETY: the memory is ours, and this is its last use.
        self.stream.free(unsafe { Memory::new(kind(self.address)) });
    }
}

impl DeviceData {
    /// Waits for `stream`, and reads `bytes` from byte `offset` on.
    ///
    /// # Safety
    /// The [`DeviceSlice`] that this came from is still borrowed, and holds those bytes.
    pub unsafe fn read(&self, stream: &Stream, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the wait ends the copy while `bytes` is borrowed.
        unsafe { result::memcpy_dtoh_async(bytes, self.address(stream)? + offset as u64, stream.handle()) }
            .during("copying from the device")?;
        stream.synchronize()
    }
}

impl super::DeviceSliceMut<'_, u8> {
    /// Waits for `stream`, and writes all its bytes.
    pub(crate) fn write(&mut self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len(), "a copy fills its slice");
        // SAFETY: the sizes agree, and the wait ends the copy while both are borrowed.
        unsafe { result::memcpy_htod_async(self.address(stream)?, bytes, stream.handle()) }
            .during("copying to the device")?;
        stream.synchronize()
    }
}

/// Page-locked host memory, which copies read and write while the host goes on. It is cached, unlike
/// cudarc's write-combined kind, because results are read from it.
pub(crate) struct Pinned {
    stream: Stream,
    start: NonNull<u8>,
    size: usize,
    /// The memory that this replaced. Freeing it would wait for the whole context.
    outgrown: Vec<Memory>,
}

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for Pinned {}
// SAFETY: a shared reference only reads it. Every write, the device's too, starts from `&mut self`.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(stream: &Stream, size: usize) -> Result<Self> {
        // Room for every doubling, since a step does not allocate on the heap.
        let outgrown = Vec::with_capacity(usize::BITS as usize);
        Ok(Self { stream: stream.clone(), start: Self::allocate(size)?, size, outgrown })
    }

    fn allocate(size: usize) -> Result<NonNull<u8>> {
        // SAFETY: the memory is zeroed below before anything reads it.
        let start = unsafe { result::malloc_host(size.max(1), 0) }.during("allocating pinned memory")?;
        let start = NonNull::new(start.cast::<u8>())
            .ok_or_else(|| crate::base::Error::device("allocating pinned memory", "null"))?;
        // SAFETY: these are the bytes that were just allocated.
        unsafe { start.write_bytes(0, size) };
        Ok(start)
    }

    /// Makes room for `size` bytes. Growing loses the contents. It keeps the old memory until the drop, so
    /// queued copies go on; as the size at least doubles, all that is kept is less than what is in use.
    pub fn reserve(&mut self, size: usize) -> Result<()> {
        if size > self.size {
            let size = size.max(self.size * 2);
            let old = std::mem::replace(&mut self.start, Self::allocate(size)?);
            // SAFETY: the memory is ours, and no new copy will use it.
            self.outgrown.push(unsafe { Memory::new(Allocation::Pinned(old.as_ptr() as usize)) });
            self.size = size;
        }
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is ours and initialised. Whoever queues a copy vouches that it is left alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.size) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.size) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and this is its last use.
        self.stream.free(unsafe { Memory::new(Allocation::Pinned(self.start.as_ptr() as usize)) });
        self.outgrown.drain(..).for_each(|memory| self.stream.free(memory));
    }
}

/// A point in a stream that the host can wait for.
pub(crate) struct Event {
    stream: Stream,
    handle: usize,
}

impl Event {
    pub fn new(stream: &Stream) -> Result<Self> {
        let handle =
            result::event::create(cu::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("creating an event")?;
        Ok(Self { stream: stream.clone(), handle: handle as usize })
    }

    pub fn record(&self) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(self.handle as cu::CUevent, self.stream.handle()) }
            .during("recording an event")
    }

    /// Whether the work before the last [`record`](Self::record) has run. It does not wait.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { result::event::query(self.handle as cu::CUevent) } {
            Err(error) if error.0 == cu::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            answer => answer.map(|()| true).during("querying an event"),
        }
    }

    /// Waits for the work before the last [`record`](Self::record), if there was one.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { result::event::synchronize(self.handle as cu::CUevent) }.during("waiting for the device")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_bound) = self.stream.bind() {
            // SAFETY: the event is ours; the driver defers its destruction if it is pending.
            let _ = unsafe { result::event::destroy(self.handle as cu::CUevent) };
        }
    }
}

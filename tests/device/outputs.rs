//! What `DeviceSliceMut::from_cudarc_0_19` lets the kernels write to.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtrMut, SyncOnDrop, result};
use logitguard::cuda::{DeviceSliceMut, Stream};
use logitguard::topk::TopK;
use logitguard::{Error, Logits, Result};

use crate::common::cuda::{Buffer, Device};

/// A caller's own kind of slice, which needs no `unsafe` to claim any memory.
struct Claimed(u64, usize, Arc<CudaStream>);

impl cudarc::driver::DeviceSlice<i32> for Claimed {
    fn len(&self) -> usize {
        self.1
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.2
    }
}

impl DevicePtrMut<i32> for Claimed {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.0, SyncOnDrop::Record(None))
    }
}

/// Counts the NaN values of two rows, which have 1 and 2.
struct Counter {
    topk: TopK,
    rows: Buffer<f32>,
}

impl Counter {
    fn open() -> Option<(Self, Device, Arc<CudaStream>)> {
        let mut device = Device::open()?;
        // SAFETY: no slice is used on two streams. With tracking, cudarc would wait for the whole context,
        // and so break the captures of the tests beside this one.
        unsafe { device.context.disable_event_tracking() };
        let own = device.context.new_stream().unwrap();
        device.stream = Stream::try_from(&own).unwrap();
        let rows = device.upload(&[f32::NAN, 0.0, f32::NAN, f32::NAN]);
        Some((Self { topk: TopK::cuda(&device.stream).unwrap(), rows }, device, own))
    }

    fn count(&mut self, out: &mut impl DevicePtrMut<i32>, stream: &CudaStream) -> Result<()> {
        let (rows, out) = (self.rows.slice(), DeviceSliceMut::from_cudarc_0_19(out, stream));
        self.topk.queue_count_nans(Logits::from_device(&rows, 2, 2)?, None, out)
    }
}

#[test]
fn a_slice_that_is_borrowed_for_another_stream_is_refused() {
    let Some((mut counter, device, own)) = Counter::open() else { return };
    let (mut out, other) = (own.alloc_zeros::<i32>(2).unwrap(), device.context.new_stream().unwrap());
    assert!(matches!(counter.count(&mut out, &other), Err(Error::Usage(_))));
    counter.count(&mut out.slice_mut(..), &own).unwrap();
    assert_eq!(own.clone_dtoh(&out).unwrap(), [1, 2]);
}

#[test]
fn a_callers_own_slice_is_refused_unless_it_lies_in_a_device_allocation() {
    let Some((mut counter, device, own)) = Counter::open() else { return };
    let (memory, mut pageable) = (device.alloc::<i32>(64), [0i32; 2]);
    // SAFETY: nothing reads the memory. It is leaked, since freeing it would wait for the whole context.
    let pinned = unsafe { result::malloc_host(8, 0) }.unwrap();
    for address in [pageable.as_mut_ptr() as u64, pinned as u64, memory.address() + 4 * 63, u64::MAX - 3] {
        let result = counter.count(&mut Claimed(address, 2, Arc::clone(&own)), &own);
        assert!(matches!(result, Err(Error::Usage(_))), "{address:#x}: {result:?}");
    }
}

#[test]
fn a_callers_own_slice_of_device_memory_is_written_also_by_a_graph() {
    let Some((mut counter, device, own)) = Counter::open() else { return };
    let memory = device.upload(&[0i32; 4]);
    let mut part = [0, 8].map(|offset| Claimed(memory.address() + offset, 2, Arc::clone(&own)));
    counter.count(&mut part[0], &own).unwrap();
    let graph = device.capture(|| counter.count(&mut part[1], &own).unwrap());
    graph.launch();
    assert_eq!(memory.read(), [1, 2, 1, 2]);
}

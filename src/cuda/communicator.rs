//! What carries the messages of a [sharded](crate::shards) sampler from device to device.

use super::{DeviceSlice, DeviceSliceMut, Stream};
use crate::base::BoxError;

/// As [`Communicator`](crate::shards::Communicator), for device memory and in the order of a stream. The `nccl`
/// feature has one for NCCL.
pub trait DeviceCommunicator: Send + 'static {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn ranks(&self) -> usize;

    /// Queues work on `stream` that fills `all` with every rank's `own`, in the order of the ranks. The stream's
    /// context is current. The stream may be under capture, and the memory stays valid for the graph.
    ///
    /// # Errors
    /// If it cannot be queued.
    fn all_gather(
        &mut self,
        own: &DeviceSlice<'_, u8>,
        all: &mut DeviceSliceMut<'_, u8>,
        stream: &Stream,
    ) -> Result<(), BoxError>;
}

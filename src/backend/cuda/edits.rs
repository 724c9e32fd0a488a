//! A step's edits on the device. The host's go up in order; a kernel orders those that are there already.

use crate::backend::step::CheckedStep;
use crate::base::Result;
use crate::cuda::driver::During;
use crate::cuda::memory::{DeviceBuffer, Pinned};
use crate::cuda::{Stream, sys};

/// Each set of step buffers has its own, so that an incident's edits are still there when its step is read.
pub(super) struct StepEdits {
    pinned: Pinned,
    pub ordered: DeviceBuffer,
}

impl StepEdits {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { pinned: Pinned::new(stream, 0)?, ordered: DeviceBuffer::new(stream, 0)? })
    }

    /// Makes room for the edits of `step`, and queues the upload of the host's.
    ///
    /// # Safety
    /// No copy of an earlier call is still queued.
    pub unsafe fn upload(&mut self, step: &CheckedStep) -> Result<()> {
        if let Some([rows, ..]) = step.device_edits {
            return self.ordered.reserve(2 * rows.len * size_of::<sys::logitguard_edit>());
        }
        let edits: &[u8] = bytemuck::cast_slice(&step.edits.edits);
        if edits.is_empty() {
            return Ok(());
        }
        self.pinned.reserve(edits.len())?;
        self.ordered.reserve(edits.len())?;
        self.pinned.bytes_mut()[..edits.len()].copy_from_slice(edits);
        // SAFETY: the memory is next written by another call, which comes after this copy has run.
        unsafe { self.ordered.upload(0, &self.pinned, 0..edits.len()) }
    }

    /// Queues the kernel for edits in device memory, if the step has them.
    ///
    /// # Safety
    /// [`upload`](Self::upload) has taken `step`, whose slices are still borrowed. `plans` is the address of its
    /// rows and their extras, whose upload has been queued.
    pub unsafe fn order(&self, step: &CheckedStep, plans: u64, width: usize, stream: &Stream) -> Result<()> {
        let Some([rows, tokens, deltas]) = step.device_edits.filter(|[rows, ..]| rows.len > 0) else {
            return Ok(());
        };
        let args = sys::logitguard_edit_args {
            rows: rows.address(stream)? as _,
            tokens: tokens.address(stream)? as _,
            deltas: deltas.address(stream)? as _,
            ordered: self.ordered.pointer(0),
            plans: plans as _,
            extras: (plans + (step.rows * size_of::<sys::logitguard_step_row>()) as u64) as _,
            count: rows.len as u32,
            row_count: step.rows as u32,
            width: width as u32,
        };
        // SAFETY: the three slices are equally long, and `ordered` has room for twice as many edits.
        unsafe { sys::logitguard_order_edits(&args, stream.as_raw()) }.during("ordering the edits")
    }
}

//! Logits as the kernels take them: where they are if that is device memory, and otherwise uploaded.

use crate::base::{Error, Result};
use crate::cuda::memory::{DeviceBuffer, Event, Pinned};
use crate::cuda::{Stream, sys};
use crate::logits::{Data, Dtype, Logits};

/// `None` for logits in host memory.
pub(super) fn in_place(logits: Logits<'_>, stream: &Stream) -> Result<Option<sys::logitguard_matrix>> {
    let Data::Device(data) = logits.data() else { return Ok(None) };
    matrix(data.address(stream)?, logits, logits.stride()).map(Some)
}

/// Widens the first values of a row into `out`. If it is on the device, this waits for the stream.
pub(crate) fn fetch_row(logits: Logits<'_>, index: usize, out: &mut [f32], stream: &Stream) -> Result<()> {
    let Data::Device(data) = logits.data() else { return logits.read_row(index, out) };
    assert!(index < logits.rows() && out.len() <= logits.width(), "the row lies within the logits");
    let (_bound, size) = (stream.bind_uncaptured()?, logits.dtype().size());
    let mut bytes = vec![0; out.len() * size];
    // SAFETY: `logits` borrows the slice, and the row lies within it.
    unsafe { data.read(stream, index * logits.stride() * size, &mut bytes) }?;
    Logits::from_bytes(&bytes, logits.dtype(), 1, out.len())?.read_row(0, out)
}

/// The width of `logits` is within the library's limit.
fn matrix(address: u64, logits: Logits<'_>, stride: usize) -> Result<sys::logitguard_matrix> {
    let rows = logits.rows();
    Ok(sys::logitguard_matrix {
        data: address as _,
        stride: stride as u64,
        rows: rows.try_into().map_err(|_| Error::shape("the rows of logits", rows, "fewer than 2^32"))?,
        width: logits.width() as u32,
        dtype: match logits.dtype() {
            Dtype::F32 => sys::LOGITGUARD_F32,
            Dtype::F16 => sys::LOGITGUARD_F16,
            Dtype::Bf16 => sys::LOGITGUARD_BF16,
        },
    })
}

/// Brings rows from the caller's host memory to the device. They pass through pinned memory of our
/// own, since the caller's may be pinned too, and would then be read after its borrow has ended.
pub(super) struct RowUpload {
    pinned: Pinned,
    device: DeviceBuffer,
    uploaded: Event,
}

impl RowUpload {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self {
            pinned: Pinned::new(stream, 0)?,
            device: DeviceBuffer::new(stream, 0)?,
            uploaded: Event::new(stream)?,
        })
    }

    /// Uploads the first `length(row)` values of each row. It waits for the last upload.
    pub fn upload(
        &mut self,
        logits: Logits<'_>,
        length: impl Fn(usize) -> usize,
    ) -> Result<sys::logitguard_matrix> {
        let rows = logits.on_host()?;
        let stride = rows.width() * rows.dtype().size();
        let size = rows.rows() * stride;
        self.uploaded.wait()?;
        self.pinned.reserve(size)?;
        self.device.reserve(size)?;
        let mut first = 0;
        for index in 0..rows.rows() {
            let row = rows.row(index, length(index)).bytes;
            self.pinned.bytes_mut()[index * stride..][..row.len()].copy_from_slice(row);
            // Each run of rows that are not empty is one copy.
            if row.is_empty() {
                first = index + 1;
            } else if index + 1 == rows.rows() || length(index + 1) == 0 {
                // SAFETY: the next upload waits for the event before it writes, and this one writes only later rows.
                unsafe {
                    self.device.upload(first * stride, &self.pinned, first * stride..(index + 1) * stride)
                }?;
                self.uploaded.record()?;
            }
        }
        matrix(self.device.address(), logits, rows.width())
    }
}

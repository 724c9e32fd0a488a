//! Top-k and NaN counting on the device.

use super::workspace::{Workspace, groups};
use crate::backend::picks::{Order, Selection, Ties, TopKParams};
use crate::base::limits::MAX_TOP_K;
use crate::base::{Error, Result};
use crate::cuda::driver::During;
use crate::cuda::memory::{DeviceBuffer, RowUpload};
use crate::cuda::{Stream, sys};
use crate::logits::{Logits, clamp_length};

/// The workspace is fixed, so that a graph's addresses stay valid. A larger input takes several turns.
const ROWS_AT_ONCE: usize = 8192;
const MAXIMA: usize = 4 << 20;

const _: () = assert!(MAX_TOP_K <= sys::LOGITGUARD_CAPACITY as usize);

/// Where the arrays of a call lie on the device; 0 for one that it does not have.
#[derive(Clone, Copy)]
pub(crate) struct TopKAddresses {
    pub lengths: u64,
    pub indices: u64,
    pub values: u64,
    pub nan_counts: u64,
}

pub(crate) struct CudaTopK {
    pub workspace: Workspace,
    grid: sys::logitguard_grid,
    /// For calls with inputs or results in host memory.
    upload: RowUpload,
    arrays: DeviceBuffer,
}

impl CudaTopK {
    pub fn new(stream: &Stream) -> Result<Self> {
        let _bound = stream.bind_uncaptured()?;
        let mut grid = sys::logitguard_grid::default();
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { sys::logitguard_init(stream.multiprocessors(), &mut grid) }.during("loading the kernels")?;
        Ok(Self {
            workspace: Workspace::new(stream, ROWS_AT_ONCE, MAXIMA)?,
            grid,
            upload: RowUpload::new(stream)?,
            arrays: DeviceBuffer::new(stream, 0)?,
        })
    }

    /// Queues a checked call. Without `params` it counts NaN alone.
    pub fn queue(
        &mut self,
        matrix: sys::logitguard_matrix,
        params: Option<&TopKParams>,
        at: TopKAddresses,
    ) -> Result<()> {
        let stream = self.workspace.stream();
        let _bound = stream.bind()?;
        let k = params.map_or(0, TopKParams::k) as u64;
        let turn = ROWS_AT_ONCE.min(MAXIMA / groups(matrix.width as usize));
        let element_size = if matrix.dtype == sys::LOGITGUARD_F32 { 4 } else { 2 };
        for first in (0..matrix.rows).step_by(turn) {
            // Every array has 4-byte elements.
            let from_first = |address: u64, each: u64| {
                if address == 0 { 0 } else { address + 4 * each * u64::from(first) }
            };
            let args = sys::logitguard_topk_args {
                matrix: sys::logitguard_matrix {
                    data: (matrix.data as u64 + u64::from(first) * matrix.stride * element_size) as _,
                    rows: (matrix.rows - first).min(turn as u32),
                    ..matrix
                },
                lengths: from_first(at.lengths, 1) as _,
                k: k as u32,
                ascending_ids: params.is_some_and(|params| params.order() == Order::AscendingIndex).into(),
                ties_to_highest: params.is_some_and(|params| params.ties() == Ties::HighestIndex).into(),
                indices: from_first(at.indices, k) as _,
                values: from_first(at.values, k) as _,
                nan_counts: from_first(at.nan_counts, 1) as _,
            };
            let launch = if params.is_some() { sys::logitguard_topk } else { sys::logitguard_count_nans };
            // SAFETY: the context is current. The caller has checked the size and the stream of every
            // array, and a turn's rows fit the workspace.
            unsafe { launch(&args, &self.workspace.addresses(), &self.grid, stream.as_raw()) }
                .during("launching top-k")?;
        }
        Ok(())
    }

    /// Runs a checked call to its end, into `out`, which has the right sizes.
    pub fn run(
        &mut self,
        scores: Logits<'_>,
        lengths: Option<&[i32]>,
        params: Option<&TopKParams>,
        out: &mut Selection,
    ) -> Result<()> {
        let _bound = self.workspace.stream().bind_uncaptured()?;
        let (rows, width) = (scores.rows(), scores.width());
        let matrix = match self.workspace.stream().matrix(scores)? {
            Some(matrix) => matrix,
            None => self.upload.upload(scores.on_host()?, width, |row| clamp_length(lengths, row, width))?,
        };
        let (counts_at, indices_at) = (4 * rows, 8 * rows);
        let values_at = indices_at + 4 * out.indices.len();
        self.arrays.reserve(values_at + 4 * out.values.len())?;
        self.arrays.write(0, lengths.unwrap_or_default())?;
        let address =
            |offset: usize, present: bool| if present { self.arrays.address() + offset as u64 } else { 0 };
        let at = TopKAddresses {
            lengths: address(0, lengths.is_some()),
            nan_counts: address(counts_at, true),
            indices: address(indices_at, params.is_some()),
            values: address(values_at, !out.values.is_empty()),
        };
        self.queue(matrix, params, at)?;
        self.arrays.read(counts_at, &mut out.nan_counts)?;
        self.arrays.read(indices_at, &mut out.indices)?;
        self.arrays.read(values_at, &mut out.values)?;
        match out.nan_counts.iter().position(|&count| count as i32 == sys::LOGITGUARD_ROW_FAULT) {
            None => Ok(()),
            Some(row) => Err(Error::device(
                "selecting",
                format_args!(
                    "row {row} broke an invariant: it changed under the kernel, or the device is faulty"
                ),
            )),
        }
    }
}

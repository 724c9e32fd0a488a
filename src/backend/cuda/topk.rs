//! Top-k and NaN counting on the device.

use super::matrix::{RowUpload, in_place};
use super::workspace::{Workspace, groups};
use crate::backend::counters::Counted;
use crate::backend::picks::{
    Order, Selection, Ties, TopKBackend, TopKCall, TopKParams, check_inputs, check_len,
};
use crate::base::limits::MAX_TOP_K;
use crate::base::{Error, Result};
use crate::cuda::driver::During;
use crate::cuda::memory::DeviceBuffer;
use crate::cuda::{DeviceSlice, DeviceSliceMut, Stream, sys};
use crate::logits::Logits;

/// The workspace is fixed, so that a graph's addresses stay valid. A larger input takes several turns.
const ROWS_AT_ONCE: usize = 8192;
const MAXIMA: usize = 4 << 20;

const _: () = assert!(MAX_TOP_K <= sys::LOGITGUARD_CAPACITY as usize);

/// Where the arrays of a call lie on the device; 0 for one that it does not have.
#[derive(Clone, Copy)]
struct Addresses {
    lengths: u64,
    indices: u64,
    values: u64,
    nan_counts: u64,
}

/// What to pick, and the places for the indices and perhaps the values.
type Picks<'a> = (&'a TopKParams, &'a DeviceSliceMut<'a, i32>, Option<&'a DeviceSliceMut<'a, f32>>);

pub(crate) struct CudaTopK {
    workspace: Workspace,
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

    /// Queues a call from device memory to device memory. Without `picks` it counts NaN alone.
    pub fn queue(
        &self,
        scores: Logits<'_>,
        lengths: Option<&DeviceSlice<'_, i32>>,
        picks: Option<Picks<'_>>,
        nan_counts: &DeviceSliceMut<'_, i32>,
    ) -> Result<()> {
        let (stream, params) = (self.workspace.stream(), picks.map(|(params, ..)| params));
        let (mut indices, mut values) = (0, 0);
        if let Some((params, for_indices, for_values)) = picks {
            let places = scores.rows().saturating_mul(params.k());
            check_len("the indices", for_indices.len(), places)?;
            check_len(
                "the values",
                for_values.map_or(0, |it| it.len()),
                if params.values() { places } else { 0 },
            )?;
            indices = for_indices.address(stream)?;
            values = for_values.filter(|_| params.values()).map_or(Ok(0), |it| it.address(stream))?;
        }
        check_inputs(scores, lengths.map(DeviceSlice::len), params)?;
        check_len("the NaN counts", nan_counts.len(), scores.rows())?;
        let matrix =
            in_place(scores, stream)?.ok_or(Error::Usage("queued work needs its input in device memory"))?;
        let lengths = lengths.map_or(Ok(0), |lengths| lengths.data().address(stream))?;
        let at = Addresses { lengths, indices, values, nan_counts: nan_counts.address(stream)? };
        // SAFETY: every array is borrowed, and its size and its stream have just been checked.
        unsafe { self.launch(matrix, params, at) }
    }

    /// # Safety
    /// The inputs have passed [`check_inputs`]. Every array is large enough for the call, and stays
    /// allocated until the stream has run it.
    unsafe fn launch(
        &self,
        matrix: sys::logitguard_matrix,
        params: Option<&TopKParams>,
        at: Addresses,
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
            // SAFETY: the context is current. The caller vouches for the arrays, and a turn's rows fit
            // the workspace.
            unsafe { launch(&args, &self.workspace.addresses(), &self.grid, stream.as_raw()) }
                .during("launching top-k")?;
        }
        Ok(())
    }
}

impl TopKBackend for CudaTopK {
    fn select(&mut self, call: TopKCall<'_>, out: &mut Selection) -> Result<()> {
        let _bound = self.workspace.stream().bind_uncaptured()?;
        let (TopKCall { scores, lengths, params }, rows) = (call, call.scores.rows());
        let matrix = match in_place(scores, self.workspace.stream())? {
            Some(matrix) => matrix,
            None => self.upload.upload(scores, |row| call.length(row))?,
        };
        let (counts_at, indices_at) = (4 * rows, 8 * rows);
        let values_at = indices_at + 4 * out.indices.len();
        self.arrays.reserve(values_at + 4 * out.values.len())?;
        self.arrays.write(0, lengths.unwrap_or_default())?;
        let address =
            |offset: usize, present: bool| if present { self.arrays.address() + offset as u64 } else { 0 };
        let at = Addresses {
            lengths: address(0, lengths.is_some()),
            nan_counts: address(counts_at, true),
            indices: address(indices_at, params.is_some()),
            values: address(values_at, !out.values.is_empty()),
        };
        // SAFETY: the call is checked, `arrays` has room for all of `out`, and the reads below wait for it.
        unsafe { self.launch(matrix, params, at) }?;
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

    fn counted(&mut self) -> &mut dyn Counted {
        &mut self.workspace
    }
}

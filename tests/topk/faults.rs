//! A row that changes between the two kernels is reported, and gets no picks.
//!
//! The safe interface cannot bring that about, so this calls the kernels' own.
#![allow(unsafe_code)]

#[rustfmt::skip]
#[path = "../../src/cuda/sys.rs"]
mod sys;

use crate::common::cuda::Device;

#[test]
fn small_grid_a_row_that_changes_under_the_kernels_is_a_fault() {
    const WIDTH: usize = 20_000;
    const K: usize = 4;
    let Some(device) = Device::open() else { return };
    // Row 0's NaN count is written over row 1's length, after the scan and before the one block
    // reaches row 1. The scan's count then leaves that row two candidates, yet it has 9,000.
    let mut scores: Vec<f32> = (0..2 * WIDTH).map(|place| place as f32).collect();
    scores[..9000].fill(f32::NAN);
    scores[2 * WIDTH - 8998..].fill(f32::NAN);
    let scores = device.upload(&scores);

    for (scan_blocks, faults) in [(1, [1, 0]), (6, [0, 1])] {
        let lengths_and_counts = device.upload(&[WIDTH as i32, WIDTH as i32, 0]);
        let indices = device.alloc::<i32>(2 * K);
        let (maxima, verdicts) = (device.alloc::<u32>(WIDTH), device.alloc::<u64>(64));
        let counters = device.upload(&[0u64; sys::LOGITGUARD_COUNTER_SLOTS as usize]);
        let args = sys::logitguard_topk_args {
            matrix: sys::logitguard_matrix {
                data: scores.address() as _,
                stride: WIDTH as u64,
                rows: 2,
                width: WIDTH as u32,
                dtype: sys::LOGITGUARD_F32,
            },
            lengths: lengths_and_counts.address() as _,
            nan_counts: (lengths_and_counts.address() + 4) as _,
            indices: indices.address() as _,
            k: K as u32,
            ascending_ids: 0,
            ties_to_highest: 0,
            values: std::ptr::null_mut(),
        };
        let workspace = sys::logitguard_workspace {
            maxima: maxima.address() as _,
            verdicts: verdicts.address() as _,
            counters: counters.address() as _,
        };
        let grid = sys::logitguard_grid { scan_blocks, select_blocks: 1 };
        // SAFETY: the context is current, and every array is large enough for either length. A barrier
        // separates the write to the shared element from the reads that follow it.
        unsafe {
            assert_eq!(sys::logitguard_init(1, &mut Default::default()), 0);
            assert_eq!(sys::logitguard_topk(&args, &workspace, &grid, device.stream.as_raw()), 0);
        }
        assert_eq!(lengths_and_counts.read()[1..], [9000, sys::LOGITGUARD_ROW_FAULT]);
        assert_eq!(indices.read(), [19_999, 19_998, 19_997, 19_996, -1, -1, -1, -1]);
        let (counters, slots) =
            (counters.read(), [sys::LOGITGUARD_COUNTER_FAULTS, sys::LOGITGUARD_COUNTER_FAULTS_LARGE]);
        assert_eq!(slots.map(|slot| counters[slot as usize]), faults);
    }
}

//! The scratch memory and the counters that the selection kernels share.

use crate::backend::counters::{Counted, Counters};
use crate::base::Result;
use crate::cuda::memory::DeviceBuffer;
use crate::cuda::{Stream, sys};

pub(crate) struct Workspace {
    stream: Stream,
    maxima: DeviceBuffer,
    verdicts: DeviceBuffer,
    counters: DeviceBuffer,
}

/// The maxima that a row of `width` values needs.
pub(super) fn groups(width: usize) -> usize {
    // SAFETY: it is a pure function.
    unsafe { sys::logitguard_groups(width as u32) as usize }
}

/// The bytes that a step of `rows` rows needs besides the workspace.
pub(super) fn scratch_size(rows: usize, width: usize) -> usize {
    // SAFETY: it is a pure function.
    unsafe { sys::logitguard_sample_scratch(rows as u32, width as u32) as usize }
}

fn counter_slots() -> usize {
    // SAFETY: it is a pure function.
    unsafe { sys::logitguard_counter_slots() as usize }
}

impl Workspace {
    /// The sizes in bytes of the maxima, the verdicts and the counters.
    pub(super) fn sizes(rows: usize, maxima: usize) -> [usize; 3] {
        let verdicts = rows * sys::LOGITGUARD_MAX_SEGMENTS as usize;
        [
            maxima * size_of::<u32>(),
            verdicts * size_of::<sys::logitguard_verdict>(),
            counter_slots() * size_of::<u64>(),
        ]
    }

    /// Room for `rows` rows with `maxima` maxima in all.
    pub(super) fn new(stream: &Stream, rows: usize, maxima: usize) -> Result<Self> {
        let [maxima, verdicts, counters] =
            Self::sizes(rows, maxima).map(|size| DeviceBuffer::new(stream, size));
        let workspace =
            Self { stream: stream.clone(), maxima: maxima?, verdicts: verdicts?, counters: counters? };
        workspace.zero_counters()?;
        Ok(workspace)
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(super) fn addresses(&self) -> sys::logitguard_workspace {
        sys::logitguard_workspace {
            maxima: self.maxima.pointer(0),
            verdicts: self.verdicts.pointer(0),
            counters: self.counters.pointer(0),
        }
    }

    fn zero_counters(&self) -> Result<()> {
        let _bound = self.stream.bind_uncaptured()?;
        let switches = [sys::LOGITGUARD_COUNTER_SWITCH, sys::LOGITGUARD_COUNTER_SWITCH_LARGE];
        let slots: Vec<u64> =
            (0..counter_slots() as u32).map(|slot| switches.contains(&slot).into()).collect();
        self.counters.write(0, &slots)
    }
}

impl Counted for Workspace {
    fn counters(&mut self) -> Result<Counters> {
        let _bound = self.stream.bind_uncaptured()?;
        let mut slots = vec![0; counter_slots()];
        self.counters.read(0, &mut slots)?;
        Ok(Counters::from_slots(slots))
    }

    fn take_counters(&mut self) -> Result<Counters> {
        let counters = self.counters()?;
        self.zero_counters().map(|()| counters)
    }
}

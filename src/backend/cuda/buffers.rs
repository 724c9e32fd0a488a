//! The pinned memory of one step: what goes up, and what comes back.
//!
//! Copies to and from this memory run while the host goes on, so it must be left alone from the first
//! of them until [`StepBuffers::wait`] has returned. An event after the last copy says when that is.

use std::ops::Range;

use super::edits::StepEdits;
use super::layout::WITNESS_WORDS;
use crate::base::Result;
use crate::cuda::Stream;
use crate::cuda::memory::{Event, Pinned};

/// Where one span's result lies.
pub(super) struct ResultPlace {
    /// Of the step.
    pub rows: Range<usize>,
    pub words: Range<usize>,
}

pub(super) struct StepBuffers {
    pub step: Pinned,
    pub masks: Pinned,
    pub edits: StepEdits,
    pub results: Pinned,
    /// One for each request of the step, then one for each scored row.
    pub places: Vec<ResultPlace>,
    /// The best tokens that each scored row lists.
    pub scored_top: usize,
    /// Whether the results have witnesses.
    pub probes: bool,
    /// The words behind the results, in which a sharded step reports on its ranks.
    pub report_words: usize,
    /// The number with which the kernels mark this step's results.
    pub stamp: u32,
    done: Event,
    copies: Copies,
}

/// The queued copies that may still use the pinned memory.
#[derive(Clone, Copy, PartialEq)]
enum Copies {
    None,
    /// Of a step that has not been collected, and may never be.
    Unfenced,
    /// All come before the event.
    Fenced,
}

impl StepBuffers {
    pub fn new(stream: &Stream, rows: usize, step_size: usize, results_size: usize) -> Result<Self> {
        Ok(Self {
            step: Pinned::new(stream, step_size)?,
            masks: Pinned::new(stream, 0)?,
            results: Pinned::new(stream, results_size)?,
            places: Vec::with_capacity(rows),
            edits: StepEdits::new(stream)?,
            scored_top: 0,
            probes: false,
            report_words: 0,
            stamp: 0,
            done: Event::new(stream)?,
            copies: Copies::None,
        })
    }

    pub fn result_words(&self) -> usize {
        self.places.last().map_or(0, |last| last.words.end)
    }

    /// Makes room for one more result.
    pub fn place(&mut self, rows: Range<usize>, output_words: usize) {
        let start = self.result_words();
        let output_words = output_words + usize::from(self.probes) * WITNESS_WORDS;
        self.places.push(ResultPlace {
            words: start..start + super::layout::span_result_words(rows.len(), output_words),
            rows,
        });
    }

    /// The packed result with this index, unless it lacks the step's stamp: no kernel then wrote it.
    pub fn result(&self, index: usize) -> Option<&[u32]> {
        let packed = &bytemuck::cast_slice(self.results.bytes())[self.places[index].words.clone()];
        (super::results::stamp(packed) == self.stamp).then_some(packed)
    }

    pub fn report(&self) -> &[u32] {
        &bytemuck::cast_slice(self.results.bytes())[self.result_words()..][..self.report_words]
    }

    /// Takes the memory for a new step. It waits only if the last one was abandoned.
    pub fn begin(&mut self) -> Result<()> {
        self.wait()?;
        self.copies = Copies::Unfenced;
        self.places.clear();
        Ok(())
    }

    /// Notes that the last copy of the step has been queued.
    pub fn fence(&mut self) -> Result<()> {
        self.done.record()?;
        self.copies = Copies::Fenced;
        Ok(())
    }

    /// Waits until no copy uses the memory.
    pub fn wait(&mut self) -> Result<()> {
        if self.copies == Copies::Unfenced {
            self.fence()?;
        }
        if self.copies == Copies::Fenced {
            self.done.wait()?;
        }
        self.copies = Copies::None;
        Ok(())
    }
}

//! The pinned memory of one step: what goes up, and what comes back.

use std::ops::Range;

use crate::base::Result;
use crate::cuda::Stream;
use crate::cuda::memory::{Event, Pinned};

/// Where one request's result lies.
#[derive(Clone)]
pub(super) struct Placed {
    pub rows: usize,
    /// Pairs of logprobs in each row.
    pub top: usize,
    pub words: Range<usize>,
}

pub(super) struct Stage {
    pub step: Pinned,
    pub masks: Pinned,
    pub results: Pinned,
    /// One for each request of the step, then one for each scored row.
    pub placed: Vec<Placed>,
    pub number: u32,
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

impl Stage {
    pub fn new(stream: &Stream, rows: usize, step_size: usize, results_size: usize) -> Result<Self> {
        Ok(Self {
            step: Pinned::new(stream, step_size)?,
            masks: Pinned::new(stream, 0)?,
            results: Pinned::new(stream, results_size)?,
            placed: Vec::with_capacity(rows),
            number: 0,
            done: Event::new(stream)?,
            copies: Copies::None,
        })
    }

    pub fn result_words(&self) -> usize {
        self.placed.last().map_or(0, |last| last.words.end)
    }

    /// Makes room for one more result.
    pub fn place(&mut self, rows: usize, top: usize) {
        let start = self.result_words();
        self.placed.push(Placed {
            rows,
            top,
            words: start..start + super::layout::span_result_words(rows, top),
        });
    }

    /// The packed result with this index.
    pub fn result(&self, index: usize) -> &[u32] {
        &bytemuck::cast_slice(self.results.bytes())[self.placed[index].words.clone()]
    }

    /// Takes the memory for a new step. It waits only if the last one was abandoned.
    pub fn begin(&mut self) -> Result<()> {
        self.wait()?;
        self.copies = Copies::Unfenced;
        self.placed.clear();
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

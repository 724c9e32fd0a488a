//! Top-k on the host: rows across threads.

use parking_lot::Mutex;

use super::Backend;
use super::counters::Counters;
use super::cpu::Cpu;
use super::picks::{Selection, TopKParams};
use super::row::RowWorker;
use crate::base::Result;
use crate::base::pool::Pool;
use crate::logits::{HostRows, clamp_length};

pub(crate) struct HostTopK {
    pool: Pool,
    /// One for each thread, so no lock is ever contended.
    workers: Vec<Mutex<Box<dyn RowWorker>>>,
}

impl HostTopK {
    pub fn single_threaded() -> Self {
        Self { pool: Pool::default(), workers: vec![Mutex::new(Box::new(Cpu::new(0)))] }
    }

    pub fn new(backend: Backend, threads: usize) -> Result<Self> {
        let pool = Pool::new(threads)?;
        let workers = (0..threads).map(|_| backend.row_worker(0).map(Mutex::new)).collect::<Result<_>>()?;
        Ok(Self { pool, workers })
    }

    /// Fills `out`, which holds only padding. Without `params` it counts NaN alone.
    pub fn run(
        &mut self,
        scores: HostRows<'_>,
        lengths: Option<&[i32]>,
        params: Option<&TopKParams>,
        out: &mut Selection,
    ) {
        let k = params.map_or(1, TopKParams::k);
        let (mut indices, mut values) = (out.indices.chunks_mut(k), out.values.chunks_mut(k));
        let rows = out.nan_counts.iter_mut().enumerate().map(|(index, nan_count)| {
            (index, nan_count, indices.next().unwrap_or_default(), values.next().unwrap_or_default())
        });
        self.pool.for_each(rows, |thread, (index, nan_count, indices, values)| {
            let row = scores.row(index, clamp_length(lengths, index, scores.width()));
            let mut worker = self.workers[thread].lock();
            *nan_count = match params {
                Some(params) => worker.top_k(row, params, indices),
                None => worker.count_nans(row),
            } as u32;
            for (value, &id) in values.iter_mut().zip(&*indices).take_while(|&(_, &id)| id >= 0) {
                *value = row.get(id as usize);
            }
        });
    }

    pub fn counters(&mut self) -> Counters {
        Counters::of_threads(self.workers.iter_mut().map(|worker| worker.get_mut().path_counts()))
    }

    pub fn reset_counters(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.get_mut().reset_path_counts());
    }
}

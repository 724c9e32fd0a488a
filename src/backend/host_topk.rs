//! Top-k on the host: rows across threads.

use super::counters::Counted;
use super::host::Host;
use super::picks::{Selection, TopKBackend, TopKCall, TopKParams};
use crate::base::Result;

impl TopKBackend for Host {
    fn select(&mut self, call: TopKCall<'_>, out: &mut Selection) -> Result<()> {
        let (scores, params) = (call.scores.on_host()?, call.params);
        let k = params.map_or(1, TopKParams::k);
        let (mut indices, mut values) = (out.indices.chunks_mut(k), out.values.chunks_mut(k));
        let rows = out.nan_counts.iter_mut().enumerate().map(|(index, nan_count)| {
            (index, nan_count, indices.next().unwrap_or_default(), values.next().unwrap_or_default())
        });
        self.pool.for_each(rows, |thread, (index, nan_count, indices, values)| {
            let row = scores.row(index, call.length(index));
            let mut worker = self.workers[thread].lock();
            *nan_count = match params {
                Some(params) => worker.rows.top_k(row, params, indices),
                None => worker.rows.count_nans(row),
            } as u32;
            for (value, &id) in values.iter_mut().zip(&*indices).take_while(|&(_, &id)| id >= 0) {
                *value = row.get(id as usize);
            }
        });
        Ok(())
    }

    fn counted(&mut self) -> &mut dyn Counted {
        self
    }
}

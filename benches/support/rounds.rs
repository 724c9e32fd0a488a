//! Times each row on its own. A round visits a set of rows once each, so that none stays in the nearest caches.

use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::read;

/// The rows in a set. More of the widest would not fit in the L3 cache.
const SET: usize = 16;
const BLOCKS: usize = 9;
const WARM_UP: Duration = Duration::from_millis(4);

/// Microseconds a row.
pub struct Timing {
    pub mean: f64,
    pub worst: f64,
    /// Of the fastest way to read a row.
    pub read: f64,
}

/// `work` takes the index of a row. A row's cost depends on the draw, so a block of rounds takes its mean; the
/// machine is noisy, so the row's figure is the median of the blocks.
///
/// Those blocks alternate with blocks of each way to read, so that all meet the same machine. A read is slow just
/// after other work, which would flatter us, so every block has its own warm-up.
pub fn time_rows<T>(rows: &[Vec<f32>], mut work: impl FnMut(usize) -> T) -> Timing {
    let (mut micros, mut reads) = (Vec::new(), Vec::new());
    for start in (0..rows.len()).step_by(SET) {
        let set = start..rows.len().min(start + SET);
        let (mut blocks, mut ways) = (Vec::new(), read::WAYS.map(|read| (read, Vec::new())));
        for _ in 0..BLOCKS {
            blocks.push(block(&set, Duration::from_millis(30), &mut work));
            for (read, means) in &mut ways {
                means.push(mean(&block(&set, WARM_UP, |row| read(bytemuck::cast_slice(&rows[row])))));
            }
        }
        micros.extend((0..set.len()).map(|row| median(blocks.iter().map(|block| block[row]))));
        reads.extend(ways.into_iter().map(|(_, means)| median(means.into_iter())).reduce(f64::min));
    }
    Timing { mean: mean(&micros), worst: micros.iter().copied().fold(0.0, f64::max), read: mean(&reads) }
}

/// The mean microseconds of each row, over rounds that fill `duration`.
fn block<T>(set: &Range<usize>, duration: Duration, mut work: impl FnMut(usize) -> T) -> Vec<f64> {
    let [_, means] = [WARM_UP, duration].map(|duration| {
        let (end, mut sums, mut rounds) = (Instant::now() + duration, vec![0.0; set.len()], 0.0);
        while rounds == 0.0 || Instant::now() < end {
            for (row, sum) in set.clone().zip(&mut sums) {
                let start = Instant::now();
                black_box(work(row));
                *sum += start.elapsed().as_secs_f64() * 1e6;
            }
            rounds += 1.0;
        }
        sums.into_iter().map(|sum| sum / rounds).collect()
    });
    means
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

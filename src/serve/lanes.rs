//! Keeps small requests from waiting behind large ones.
//!
//! Parsing, templating, tokenising and writing a reply take time in proportion to their size. So work is
//! sorted by its size in bytes into *lanes*. Each has threads of its own, and a queue of its own for them.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::job::broken;
use crate::wire::Failure;

/// The largest size in each lane but the last, which takes the rest.
const SIZES: [usize; 3] = [4 << 10, 32 << 10, 256 << 10];
/// The threads of each lane. More would only take cores from the model.
const THREADS: [usize; 4] = [2, 1, 1, 1];
/// Bodies of the last lane that may be in memory at once.
const LARGE_BODIES: usize = 256;

/// A count of permits for each lane.
pub(super) struct Lanes([Arc<Semaphore>; 4]);

pub(super) fn lane_of(size: usize) -> usize {
    SIZES.partition_point(|&largest| largest < size)
}

impl Lanes {
    fn new(permits: [usize; 4]) -> Self {
        Self(permits.map(|count| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)))))
    }

    /// A permit for each thread, for [`run`](Self::run).
    pub fn threads() -> Self {
        Self::new(THREADS)
    }

    /// A permit for each body that is arriving or waiting for a thread, for [`try_enter`](Self::try_enter).
    /// Only the number of connections bounds the smallest.
    pub fn bodies(places: usize) -> Self {
        Self::new([usize::MAX, places, places, places.min(LARGE_BODIES)])
    }

    pub fn try_enter(&self, lane: usize) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.0[lane]).try_acquire_owned().ok()
    }

    /// Runs `work` on a blocking thread, when its turn comes. If the client leaves before, it never runs.
    pub async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = Arc::clone(&self.0[lane_of(size)]).acquire_owned().await;
        // Once begun it cannot be cancelled, so the thread holds the permit.
        let work = move || {
            let _turn = turn;
            work()
        };
        tokio::task::spawn_blocking(work).await.map_err(|_| broken())
    }
}

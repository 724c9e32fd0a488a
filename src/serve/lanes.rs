//! Keeps small requests from waiting behind large ones.
//!
//! Parsing, templating, tokenising and writing a reply take time in proportion to their size. So work is
//! sorted by its size in bytes into *lanes*, each of which is a queue and one thread. In a pool, large work
//! would reach every thread in turn, and the allocator would keep its memory for each of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use tokio::sync::oneshot;

use super::job::broken;
use crate::wire::Failure;

pub(super) const LANES: usize = 4;
/// The largest size in each lane but the last, which takes the rest.
const SIZES: [usize; LANES - 1] = [4 << 10, 32 << 10, 256 << 10];

type Work = Box<dyn FnOnce() + Send>;

/// Its threads end after it is dropped.
pub(super) struct Lanes(Vec<mpsc::Sender<Work>>);

pub(super) fn lane_of(size: usize) -> usize {
    SIZES.partition_point(|&largest| largest < size)
}

impl Lanes {
    pub fn start(name: &str) -> std::io::Result<Self> {
        let lane = |index| {
            let (sender, queue) = mpsc::channel::<Work>();
            let run = move || queue.iter().for_each(|work| _ = catch_unwind(AssertUnwindSafe(work)));
            std::thread::Builder::new().name(format!("{name}-{index}")).spawn(run).map(|_| sender)
        };
        (0..LANES).map(lane).collect::<Result<_, _>>().map(Self)
    }

    /// Runs `work` when its turn comes, unless the client has left by then.
    pub async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, result) = oneshot::channel();
        let _ = self.0[lane_of(size)].send(Box::new(move || {
            if !reply.is_closed() {
                let _ = reply.send(work());
            }
        }));
        result.await.map_err(|_| broken())
    }
}

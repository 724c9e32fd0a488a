//! A fork-join pool for work that lasts microseconds. The caller takes part, a call allocates
//! nothing, and workers spin briefly before they sleep. General pools allocate as jobs are queued
//! and put the caller to sleep, which costs more than sampling a row.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::limits::MAX_THREADS;
use crate::base::{Error, Result, check_range, in_default_mode};

/// How long a thread polls before it gives up its core.
const SPIN: Duration = Duration::from_micros(100);

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Where the caller posts a task. It runs the task too, then withdraws it and waits for whoever joined.
#[derive(Default)]
struct Board {
    /// The task that workers may still join.
    task: Option<Task<'static>>,
    panic: Option<Box<dyn std::any::Any + Send>>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    /// Counts changes of the board. It is written under the lock, and polled without it.
    epoch: AtomicU64,
    /// Workers inside the task. It rises only under the lock.
    busy: AtomicUsize,
    posted: Condvar,
}

/// The default has only the caller.
#[derive(Default)]
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, the caller included: one starts no thread.
    pub fn new(threads: usize) -> Result<Self> {
        check_range("threads", threads, 1..=MAX_THREADS)?;
        let mut pool = Self::default();
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = std::thread::Builder::new().name(format!("logitguard-{index}"));
            pool.workers
                .push(builder.spawn(move || in_default_mode(|| shared.work(index))).map_err(Error::Thread)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work(thread, item)` once for each item, in any order, with `thread` below
    /// [`threads`](Self::threads). A worker that wakes late is not waited for. Every call is made in the
    /// default floating-point mode.
    pub fn for_each<I>(&mut self, items: I, work: impl Fn(usize, I::Item) + Sync)
    where
        I: Iterator + Send,
    {
        if self.workers.is_empty() || items.size_hint().1.is_some_and(|most| most <= 1) {
            return in_default_mode(|| items.for_each(|item| work(0, item)));
        }
        let queue = Mutex::new(items.fuse());
        let next = || queue.lock().next();
        self.run(&|thread| {
            while let Some(item) = next() {
                work(thread, item);
            }
        });
    }

    fn run(&mut self, task: Task<'_>) {
        let shared = &*self.shared;
        // SAFETY: only the lifetime changes. A worker copies the reference under the lock and
        // counts itself busy there. Below, on every path (a panic is caught), the task is withdrawn
        // under that lock and `busy` is awaited, so no copy is used after this call returns.
        let erased = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
        shared.post(|board| board.task = Some(erased));
        let own = catch_unwind(AssertUnwindSafe(|| in_default_mode(|| task(0))));
        shared.board.lock().task = None;
        while !spin_until(|| shared.busy.load(Ordering::Acquire) == 0) {
            std::thread::yield_now();
        }
        let theirs = shared.board.lock().panic.take();
        if let Some(panic) = own.err().or(theirs) {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    fn post(&self, change: impl FnOnce(&mut Board)) {
        let mut board = self.board.lock();
        change(&mut board);
        self.epoch.fetch_add(1, Ordering::Relaxed);
        drop(board);
        self.posted.notify_all();
    }

    fn work(&self, index: usize) {
        let mut seen = 0;
        loop {
            spin_until(|| self.epoch.load(Ordering::Relaxed) != seen);
            let mut board = self.board.lock();
            self.posted.wait_while(&mut board, |_| self.epoch.load(Ordering::Relaxed) == seen);
            seen = self.epoch.load(Ordering::Relaxed);
            if board.closed {
                return;
            }
            let Some(task) = board.task else { continue };
            self.busy.fetch_add(1, Ordering::Relaxed);
            drop(board);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                self.board.lock().panic = Some(panic);
            }
            self.busy.fetch_sub(1, Ordering::Release);
        }
    }
}

/// Polls `done` for up to [`SPIN`], and says whether it came true.
fn spin_until(done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..32 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
    }
    done()
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.post(|board| board.closed = true);
        for worker in self.workers.drain(..) {
            // A worker catches the panics of its tasks, so it has no error to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        let mut pool = Pool::new(4).unwrap();
        let mut visits = [0; 37];
        for _ in 0..500 {
            pool.for_each(visits.iter_mut(), |_, count| *count += 1);
        }
        assert_eq!(visits, [500; 37]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::new(3).unwrap();
        let failed = catch_unwind(AssertUnwindSafe(|| pool.for_each(0..64, |_, item| assert_ne!(item, 40))));
        assert!(failed.is_err());
        let sum = AtomicUsize::new(0);
        pool.for_each(0..64, |_, item| _ = sum.fetch_add(item, Ordering::Relaxed));
        assert_eq!(sum.into_inner(), 2016);
    }
}

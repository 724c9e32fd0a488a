//! Caps on the time and the memory of a piece of work.
#![allow(unsafe_code, reason = "a global allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
/// Past this, allocations fail and the test aborts, before it can harm the machine.
const HARD_CAP: usize = 2 << 30;

struct Capped;

// SAFETY: both methods pass their arguments on to the system's allocator, or refuse.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let live = LIVE.fetch_add(layout.size(), Relaxed) + layout.size();
        PEAK.fetch_max(live, Relaxed);
        // SAFETY: the caller's contract is that of `System`.
        if live > HARD_CAP { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Capped = Capped;

/// Runs `work` under caps on its time, and on the memory that it adds.
pub fn within<T>(name: &str, seconds: u64, mebibytes: usize, work: impl FnOnce() -> T) -> T {
    let (started, before) = (Instant::now(), LIVE.load(Relaxed));
    PEAK.store(before, Relaxed);
    let result = work();
    let (time, memory) = (started.elapsed(), (PEAK.load(Relaxed) - before) >> 20);
    println!("{name}: {time:.1?}, {memory} MiB");
    assert!(time < Duration::from_secs(seconds) && memory <= mebibytes, "{name}: {time:?}, {memory} MiB");
    result
}

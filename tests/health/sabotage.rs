//! Makes the emulated device go wrong without an error.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use libloading::Library;

/// The words of a result, as csrc/logitguard.h lays it out: the head, then each row.
pub mod word {
    pub const STAMP: usize = 0;
    pub const LENGTH: usize = 1;
    pub const JUDGED: usize = 2;
    pub const END: usize = 3;
    pub const STOP_WORD: usize = 4;
    pub const HEAD: usize = 7;
    pub const NAN_COUNT: usize = HEAD;
    pub const TOKEN: usize = HEAD + 2;
    pub const LOGPROB: usize = HEAD + 3;
    pub const RANK: usize = HEAD + 4;
    pub const TOP_COUNT: usize = HEAD + 5;
    /// The size of a row without pairs of logprobs.
    pub const ROW: usize = 6;
    /// What each row adds at the end, under the runner.
    pub const WITNESS: usize = 5;
    pub const TOP_ID: usize = HEAD + ROW;
}

fn function<T: Copy>(name: &str) -> T {
    // SAFETY: the crate has loaded this library already, and it is never unloaded. The callers' types
    // are those of emulator/driver/sabotage.h.
    unsafe { *Library::new("libcuda.so.1").unwrap().get(name).unwrap() }
}

/// Flips `bits` in one word of the results of the next step that this thread submits.
pub fn corrupt(word: usize, bits: u32) {
    function::<extern "C" fn(usize, u32)>("logitguard_emulator_corrupt_next_readback")(word, bits);
}

/// Runs `work` while this thread's `launches` or `readbacks` do nothing.
pub fn dropping<T>(what: &CStr, work: impl FnOnce() -> T) -> T {
    let drop = function::<extern "C" fn(*const c_char)>("logitguard_emulator_drop");
    drop(what.as_ptr());
    let result = work();
    drop(c"".as_ptr());
    result
}

//! Runs our arithmetic in the IEEE default mode, whatever mode the caller's thread is in.
//!
//! Numeric libraries often leave a thread flushing denormals to zero, and a program may change the rounding or
//! unmask traps. Each of those would change our bits. Only x86-64 and aarch64 are handled.
#![allow(unsafe_code)]

/// Calls `work` in the default mode. The caller's mode is back afterwards, also after a panic.
#[inline]
pub(crate) fn in_default_mode<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }

    /// The compiler takes arithmetic to be independent of the mode, and may move it past a change. It cannot
    /// move it out of a call that it cannot see into.
    #[inline(never)]
    fn apart<T>(work: impl FnOnce() -> T) -> T {
        std::hint::black_box(std::hint::black_box(work)())
    }

    let theirs = register::read();
    let _restore = (theirs & register::MODE != register::DEFAULT).then(|| {
        register::write(theirs & !register::MODE | register::DEFAULT);
        Restore(theirs)
    });
    apart(work)
}

/// MXCSR. Its low six bits are sticky flags, and no part of the mode.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const MODE: u64 = 0xffc0;
    pub const DEFAULT: u64 = 0x1f80;

    pub fn read() -> u64 {
        let mut bits = 0u32;
        // SAFETY: it stores four bytes in `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits.into()
    }

    pub fn write(bits: u64) {
        // SAFETY: it sets the default mode, or puts back what `read` gave.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(bits as u32), options(nostack)) };
    }
}

/// FPCR, all of which is mode.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const MODE: u64 = u64::MAX;
    pub const DEFAULT: u64 = 0;

    pub fn read() -> u64 {
        let bits;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: u64) {
        // SAFETY: it sets the default mode, or puts back what `read` gave.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const MODE: u64 = 0;
    pub const DEFAULT: u64 = 0;

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}

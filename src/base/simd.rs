//! Vector operations that the sampler and the bundled model share.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16, u16x16, u32x16};

/// Runs `$body` with the best instruction set that `$level` has. Unlike `fearless_simd`'s own macro
/// it leaves out SSE4.2, which would add a quarter to the build for CPUs that SSE2 serves too.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {{
        let level: fearless_simd::Level = $level;
        #[cfg(target_arch = "x86_64")]
        let result = if let Some($simd) = level.as_avx512() {
            fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
        } else if let Some($simd) = level.as_avx2() {
            fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
        } else {
            let $simd = level.as_sse2().expect("every x86-64 CPU has SSE2");
            fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = fearless_simd::dispatch!(level, $simd => $body);
        result
    }};
}
pub(crate) use dispatch;

/// Whether a register holds sixteen f32, as with AVX-512, which also has twice as many registers.
#[inline(always)]
pub(crate) const fn is_wide<S: Simd>() -> bool {
    S::f32s::LEN == 16
}

/// `a * b + c`, rounded once on every instruction set.
#[inline(always)]
pub(crate) fn fma<S: Simd, V: SimdFloat<S>>(
    simd: S,
    a: V,
    b: impl SimdInto<V, S>,
    c: impl SimdInto<V, S>,
) -> V {
    let (b, c) = (b.simd_into(simd), c.simd_into(simd));
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    if simd.level().as_avx2().is_none() {
        // The emulation is long: inlined at every use, it would be most of this crate's code.
        #[inline(never)]
        fn emulated<S: Simd, V: SimdFloat<S>>(simd: S, [a, b, c]: [V; 3]) -> V {
            simd.vectorize(
                #[inline(always)]
                || a.mul_add_precise(b, c),
            )
        }
        return emulated(simd, [a, b, c]);
    }
    a.mul_add_precise(b, c)
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn ordered_avx512(
        _avx512: Avx512,
        among: u16,
        a: std::arch::x86_64::__m512,
        b: std::arch::x86_64::__m512,
    ) -> u16 {
        std::arch::x86_64::_mm512_mask_cmp_ps_mask::<{ std::arch::x86_64::_CMP_ORD_Q }>(among, a, b)
    }
);

/// The lanes of `among` in which neither `a` nor `b` is NaN.
#[inline(always)]
pub(crate) fn both_numbers<S: Simd>(
    simd: S,
    among: mask32x16<S>,
    a: f32x16<S>,
    b: f32x16<S>,
) -> mask32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        let bits = ordered_avx512(avx512, among.to_bitmask() as u16, a.into(), b.into());
        return mask32x16::from_bitmask(simd, bits.into());
    }
    let _ = simd;
    among & a.simd_eq(a) & b.simd_eq(b)
}

/// Zero-extends each value to 32 bits.
#[inline(always)]
pub(crate) fn extend<S: Simd>(halves: u16x16<S>) -> u32x16<S> {
    let (low, high) = halves.widen();
    low.combine(high)
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn widen_f16c(_avx2: Avx2, halves: std::arch::x86_64::__m128i) -> std::arch::x86_64::__m256 {
        std::arch::x86_64::_mm256_cvtph_ps(halves)
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn widen_avx512(_avx512: Avx512, halves: std::arch::x86_64::__m256i) -> std::arch::x86_64::__m512 {
        std::arch::x86_64::_mm512_cvtph_ps(halves)
    }
);

/// The exact values of f16 bit patterns.
#[inline(always)]
pub(crate) fn widen_f16<S: Simd>(simd: S, halves: u16x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return f32x16::simd_from(simd, widen_avx512(avx512, halves.into()));
    } else if let Some(avx2) = simd.level().as_avx2() {
        let (low, high) = halves.split();
        let low = fearless_simd::f32x8::simd_from(simd, widen_f16c(avx2, low.into()));
        return low.combine(fearless_simd::f32x8::simd_from(simd, widen_f16c(avx2, high.into())));
    }
    let bits = extend(halves);
    let magnitude = (bits & 0x7fff) << 13;
    // Multiplying by 2^112 moves the exponent to its new bias, and normalises denormals on the way.
    let finite = (f32x16::from_bits(magnitude) * f32::from_bits((127 + 112) << 23)).to_bits();
    let special = magnitude.simd_ge(u32x16::splat(simd, 0x7c00 << 13));
    f32x16::from_bits(special.select(magnitude | 0x7f80_0000, finite) | ((bits & 0x8000) << 16))
}

#[cfg(all(feature = "models", target_arch = "x86_64"))]
fearless_simd::kernel!(
    #[inline(always)]
    fn prefetch_x86(_avx2: Avx2, address: *const u8) {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
);

/// Asks for the cache line at `address`, which need not be valid.
#[cfg(feature = "models")]
#[inline(always)]
pub(crate) fn prefetch<S: Simd>(simd: S, address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2() {
        prefetch_x86(avx2, address);
    }
    let _ = (simd, address);
}

/// Every instruction set that this machine can run.
#[cfg(test)]
pub(crate) fn levels() -> Vec<fearless_simd::Level> {
    use fearless_simd::Level;
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let lower = [best.as_avx2().map(Level::Avx2), best.as_sse2().map(Level::Sse2)];
    #[cfg(not(target_arch = "x86_64"))]
    let lower = [None];
    lower.into_iter().flatten().chain([best]).collect()
}

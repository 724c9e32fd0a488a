//! The caller's floating-point mode changes no bit, and is left as it was.
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#![allow(unsafe_code, reason = "only assembly can change the mode")]

use std::arch::asm;

use logitguard::half::{bf16, f16};
use logitguard::topk::{TopK, TopKParams};
use logitguard::{Backend, Element, Logits, LogprobsMode, Sampler, SamplerConfig, SamplingParams};

use crate::common::{BACKENDS, Rng, real_row};
use crate::support::Seen;

const WIDTH: usize = 700;

/// Denormals are zero, flush to zero, both, the three other roundings, and every trap unmasked.
#[cfg(target_arch = "x86_64")]
const MODES: [u64; 7] = [0x1fc0, 0x9f80, 0x9fc0, 0x3f80, 0x5f80, 0x7f80, 0x0000];
/// Flush to zero, the three other roundings, and flushing with default NaNs.
#[cfg(target_arch = "aarch64")]
const MODES: [u64; 5] = [1 << 24, 1 << 22, 2 << 22, 3 << 22, 3 << 24];

/// Sets the mode, and returns the one before.
fn swap_mode(mode: u64) -> u64 {
    #[cfg(target_arch = "x86_64")]
    {
        let mut before = 0u32;
        // SAFETY: both addresses are of four bytes.
        unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &(mode as u32)) };
        u64::from(before) & 0xffc0
    }
    #[cfg(target_arch = "aarch64")]
    {
        let before;
        // SAFETY: it touches only the register.
        unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) before, in(reg) mode) };
        before
    }
}

/// `work` must give in every mode what it gives in the default one.
fn assert_same_in_every_mode<T: PartialEq + std::fmt::Debug>(context: Backend, work: &dyn Fn() -> T) {
    let expected = work();
    // The CUDA driver is not ours, and may not expect traps.
    for mode in MODES.into_iter().filter(|&mode| mode != 0 || context != Backend::Cuda) {
        let default = swap_mode(mode);
        let actual = std::hint::black_box(work)();
        assert_eq!(swap_mode(default), mode, "the mode has changed on {context:?}");
        assert!(actual == expected, "{context:?} in mode {mode:#x}");
    }
}

fn rows() -> Vec<f32> {
    let mut rng = Rng(3);
    let denormals = (0..WIDTH).map(|_| f32::from_bits(rng.word() as u32 & 0x807f_ffff));
    let zero_first = (0..WIDTH).map(|id| if id == 0 { 0.0 } else { -1.0 });
    let small = real_row(1)[..WIDTH].iter().map(|logit| logit * 1e-6);
    real_row(0)[..WIDTH].iter().copied().chain(denormals).chain(zero_first).chain(small).collect()
}

fn requests() -> Vec<SamplingParams> {
    let drawn = SamplingParams::new().with_seed(5).with_logprobs(4);
    vec![
        SamplingParams::greedy(),
        drawn.clone().with_temperature(0.7).with_top_p(0.9).with_logprobs_mode(LogprobsMode::Processed),
        drawn.clone().with_temperature(1.3).with_min_p(1e-40).with_top_k(50),
        drawn.clone().with_repetition_penalty(1e-40).with_logit_bias([(3, 1e-41), (9, 0.1)]),
        drawn.with_repetition_penalty(1.3).with_frequency_penalty(0.1).with_min_p(0.3),
    ]
}

fn check<T: Element>(rows: &[T]) {
    let (requests, logits) = (requests(), Logits::new(rows, WIDTH).unwrap());
    for &backend in BACKENDS.iter() {
        assert_same_in_every_mode(backend, &|| {
            // Threads begin in the mode of the thread that starts them.
            let config = SamplerConfig::new(WIDTH).with_threads(3).with_max_slots(20).with_max_rows(4);
            let (mut sampler, mut seen) = (Sampler::new(backend, config).unwrap(), Vec::new());
            for params in &requests {
                let slots = [(); 4].map(|()| sampler.admit(params, &[0, 1, 2]).unwrap());
                let ticket = sampler.submit(logits, &slots).unwrap();
                seen.extend(sampler.wait(ticket).unwrap().map(|outcome| Seen::from(&outcome)));
            }
            let scores = sampler.score(logits, &[1; 4], 0).unwrap();
            let scores = Vec::from_iter(scores.iter().map(|it| it.logprobs().unwrap().logprob().to_bits()));
            let mut top_k = TopK::new(backend, 2).unwrap();
            let picks = top_k.select(logits, None, &TopKParams::new(40).with_values(true)).unwrap();
            let values = Vec::from_iter(picks.values().iter().map(|value| value.to_bits()));
            (seen, scores, picks.indices().to_vec(), values)
        });
    }
}

#[test]
fn f32_rows_give_the_same_bits_in_every_mode() {
    check(&rows());
}

#[test]
fn narrow_rows_give_the_same_bits_in_every_mode() {
    check(&Vec::from_iter(rows().into_iter().map(f16::from_f32)));
    check(&Vec::from_iter(rows().into_iter().map(bf16::from_f32)));
}

#[cfg(feature = "serde")]
#[test]
fn a_stored_request_opens_the_same_in_every_mode() {
    let states = Vec::from_iter(requests().into_iter().map(|it| logitguard::RequestState::new(it, &[])));
    let text = serde_json::to_string(&states).unwrap();
    assert_same_in_every_mode(Backend::Cpu, &|| {
        serde_json::from_str::<Vec<logitguard::RequestState>>(&text).unwrap()
    });
}

//! After warm-up, a step allocates nothing. The count covers every thread of the process, so this
//! binary holds one test.
#![allow(unsafe_code, reason = "a global allocator cannot be written without it")]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use common::{BACKENDS, Rng, RowKind};
use logitguard::{
    Backend, DegenerateTokens, DrawMethod, Edit, GrammarMasks, Logits, LogprobsMode, NanPolicy,
    RepetitionDetection, Sampler, SamplerConfig, SamplingParams, Step, StopWord,
};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: both methods pass their arguments on to the system's allocator. The provided `realloc` and
// `alloc_zeroed` go through `alloc`, so they are counted too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's contract is that of `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const WIDTH: usize = 20_011;
/// A grammar forces this token on the request that drafts, so that its first draft comes true.
const DRAFT: u32 = 17;

/// The kind of row and the parameters of each request. The last one drafts.
fn requests() -> [(RowKind, SamplingParams); 12] {
    let plain = SamplingParams::new().with_seed(1);
    let penalised = plain.clone().with_repetition_penalty(1.2).with_frequency_penalty(0.5);
    let watched = plain.clone().with_stop_words([StopWord::spanning([1, 2, 3])]).with_min_tokens(20);
    [
        (RowKind::Real, SamplingParams::greedy().with_logprobs(20).with_return_entropy(true)),
        (
            RowKind::Real,
            penalised
                .clone()
                .with_top_k(50)
                .with_top_p(0.9)
                .with_logit_bias([(5, 2.0)])
                .with_return_kept(true),
        ),
        (
            RowKind::Uniform,
            penalised.clone().with_temperature(50.0).with_logprobs(5).with_logprob_token_ids([4, 8]),
        ),
        (RowKind::Constant, plain.clone().with_top_p(0.9).with_logprobs(20)),
        (RowKind::NarrowBand, plain.clone().with_top_k(9000).with_min_p(0.1)),
        (RowKind::Uniform, watched.with_repetition_detection(RepetitionDetection::new(1..=4, 50))),
        (
            RowKind::TenValued,
            plain.clone().with_allowed_token_ids(100..9000).with_bad_words([vec![101], vec![1, 2]]),
        ),
        (RowKind::Real, plain.clone().with_top_n_sigma(4.0).with_typical_p(0.9).with_xtc_probability(0.5)),
        (
            RowKind::Real,
            penalised.clone().with_repeat_last_n(5).with_dry_multiplier(0.8).with_no_repeat_ngram_size(9),
        ),
        (RowKind::Real, plain.clone().with_temperature(2.0).with_top_p(0.9)),
        (RowKind::Real, plain.clone().with_top_p(0.9).with_draw(DrawMethod::Gumbel)),
        (RowKind::Real, penalised.with_logprobs(3).with_logprobs_mode(LogprobsMode::Processed)),
    ]
}

/// The allocations of 40 rounds of `in_flight` steps, after one round of warm-up.
fn allocations(backend: Backend, threads: usize, in_flight: usize) -> usize {
    let config = SamplerConfig::new(WIDTH)
        .with_threads(threads)
        .with_nan_policy(NanPolicy::Observe)
        .with_eos_token_ids([0])
        .with_degenerate_tokens(DegenerateTokens::new([1]).unwrap());
    let mut sampler = Sampler::new(backend, config).unwrap();
    let (mut rows, mut slots) = (Vec::new(), Vec::new());
    for (seed, (kind, params)) in (0..).zip(requests()) {
        rows.extend(kind.row(WIDTH, seed));
        slots.push(sampler.admit(&params, &[3, 4, 5]).unwrap());
    }
    let drafting = slots.len() - 1;
    for _ in 0..2 {
        rows.extend_from_within(rows.len() - WIDTH..);
        slots.push(slots[drafting]);
    }
    rows.chunks_mut(WIDTH).for_each(|row| row[0] = f32::NEG_INFINITY);
    rows[2 * WIDTH + 9] = f32::NAN;

    let (words, mut rng) = (WIDTH.div_ceil(32), Rng(1));
    let mut masks: Vec<u32> = (0..words).map(|_| rng.word() as u32).collect();
    masks.extend((0..words).map(|word| u32::from(word == 0) << DRAFT));
    let masked_rows = [6, drafting];
    let edits = [Edit::new(1, 9, 1.0), Edit::new(0, 9, -1.0)];
    let step = Step::new(&slots).with_drafts(&[DRAFT; 2]).with_edits(&edits);
    let step = step.with_masks(GrammarMasks::new(&masks, words).for_rows(&masked_rows));

    let mut round = || {
        let tickets = [0, 1].map(|index| {
            (index < in_flight).then(|| sampler.submit(Logits::new(&rows, WIDTH).unwrap(), step).unwrap())
        });
        for ticket in tickets.into_iter().flatten() {
            let tokens: usize = sampler.wait(ticket).unwrap().map(|it| it.tokens().unwrap().len()).sum();
            assert!(tokens > drafting + 1, "every request must still run, and a draft must come true");
        }
    };
    round();
    // The first time that a worker sleeps, its lock library allocates a table.
    std::thread::sleep(Duration::from_millis(200));
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    (0..40).for_each(|_| round());
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

#[test]
fn steps_allocate_nothing_after_warm_up() {
    assert!(allocations(Backend::Reference, 1, 1) > 0, "the oracle copies rows, and the count must see that");
    for &backend in BACKENDS.iter().filter(|&&backend| backend != Backend::Reference) {
        for (threads, in_flight) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
            let count = allocations(backend, threads, in_flight);
            assert_eq!(count, 0, "{backend:?}, {threads} threads, {in_flight} in flight");
        }
    }
}

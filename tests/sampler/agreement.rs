//! Every backend gives the oracle's bits.
//!
//! The oracle gets each row alone, as plain `f32` on one thread. The others get the same values in
//! any dtype, layout, order and company, so agreement also shows that none of those matter.

use logitguard::half::{bf16, f16};
use logitguard::{
    Backend, Dtype, GrammarMasks, Logits, LogprobsMode, NanPolicy, RequestState, Sampler, SamplingParams,
    Step, TokenId,
};
use proptest::prelude::*;
use proptest::sample::select;

use crate::common::{Rng, RowKind};
use crate::scenes::{with_chain, with_repeats};
use crate::support::{DRAWS, Seen, cases, fast_backends, listing, run_one};

#[derive(Clone, Debug)]
struct Case {
    width: usize,
    dtype: Dtype,
    padding: usize,
    /// Bytes by which the matrix is misaligned.
    offset: usize,
    threads: usize,
    policy: NanPolicy,
    steps: usize,
    /// A kind of row, the numeric parameters, and a seed for the row and the lists of ids.
    requests: Vec<(RowKind, SamplingParams, u64)>,
    /// Fixes grammar masks, corrupt entries and the order of rows.
    seed: u64,
}

/// Mostly off; otherwise an edge of the range or a value within it.
fn dial(off: f32, edges: &'static [f32], usual: std::ops::Range<f32>) -> impl Strategy<Value = f32> {
    prop_oneof![2 => Just(off), 1 => select(edges), 2 => usual]
}

fn numeric_params(width: usize) -> impl Strategy<Value = SamplingParams> {
    const BELOW_ONE: f32 = 1f32.next_down();
    let most = width as i64;
    let top_k = prop_oneof![
        4 => Just(0),
        2 => 1..100i64,
        2 => 1..=most,
        1 => select(vec![-1, 1, 2, 8191, 8192, 8193, most - 1, most, i64::MAX]),
    ];
    let filters = (
        dial(1.0, &[0.0, 9e-7, 1e-6, 1e-3, 100.0, 1e6], 0.1..3.0),
        top_k,
        dial(1.0, &[0.0, 1e-45, 1e-7, 0.5, 0.999, BELOW_ONE], 0.0..1.0),
        prop_oneof![Just(0.0), dial(0.0, &[1e-45, 1e-12, 1e-4, BELOW_ONE, 1.0], 0.0..1.0)],
    );
    let additive = || dial(0.0, &[-2.0, 2.0, 1e-45, -0.0], -2.0..2.0);
    let penalties = (dial(1.0, &[1e-45, 1e-30, 1e30, f32::MAX], 0.3..3.0), additive(), additive());
    let top = prop_oneof![8 => 0..=width.min(20), 1 => 0..=width, 1 => Just(width)];
    let logprobs = (prop::option::weighted(0.8, top), select(&[LogprobsMode::Raw, LogprobsMode::Processed]));
    (filters, prop::option::of(penalties), logprobs, any::<u64>()).prop_map(
        |((temperature, top_k, top_p, min_p), penalties, (top, mode), seed)| {
            let (repetition, frequency, presence) = penalties.unwrap_or((1.0, 0.0, 0.0));
            SamplingParams::new()
                .with_temperature(temperature)
                .with_top_k(top_k)
                .with_top_p(top_p)
                .with_min_p(min_p)
                .with_repetition_penalty(repetition)
                .with_frequency_penalty(frequency)
                .with_presence_penalty(presence)
                .with_logprobs(top)
                .with_logprobs_mode(mode)
                .with_seed(seed)
                .with_draw(DRAWS[seed as usize % 2])
        },
    )
}

fn case(widths: impl Strategy<Value = usize>, requests: usize, steps: usize) -> impl Strategy<Value = Case> {
    widths.prop_flat_map(move |width| {
        let request = (select(&RowKind::ALL), numeric_params(width), any::<u64>());
        let layout = (select(&[Dtype::F32, Dtype::F32, Dtype::F16, Dtype::Bf16]), 0..70usize, 0..4usize);
        let policy = select(&[NanPolicy::Fail, NanPolicy::Observe]);
        (layout, 1..=3usize, policy, 1..=steps, prop::collection::vec(request, 1..=requests), any::<u64>())
            .prop_map(move |((dtype, padding, offset), threads, policy, steps, requests, seed)| Case {
                width,
                dtype,
                padding,
                offset,
                threads,
                policy,
                steps,
                requests,
                seed,
            })
    })
}

/// The nearest value of `dtype`, without overflow to infinity.
fn rounded(value: f32, dtype: Dtype) -> f32 {
    match dtype {
        _ if !value.is_finite() => value,
        Dtype::F16 => f16::from_f32(value).clamp(f16::MIN, f16::MAX).to_f32(),
        Dtype::Bf16 => bf16::from_f32(value).clamp(bf16::MIN, bf16::MAX).to_f32(),
        _ => value,
    }
}

fn encode(bytes: &mut Vec<u8>, values: &[f32], dtype: Dtype) {
    for &value in values {
        match dtype {
            Dtype::F16 => bytes.extend(f16::from_f32(value).to_ne_bytes()),
            Dtype::Bf16 => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
            _ => bytes.extend(value.to_ne_bytes()),
        }
    }
}

/// Adds lists of ids, rarer rules and a history. Half of the ids are among the row's best, where they matter.
fn with_ids(mut params: SamplingParams, row: &[f32], rng: &mut Rng) -> RequestState {
    let mut best: Vec<TokenId> = (0..row.len() as TokenId).collect();
    let count = row.len().min(6);
    best.select_nth_unstable_by(count - 1, |&a, &b| {
        row[b as usize].total_cmp(&row[a as usize]).then(a.cmp(&b))
    });
    let some = |rng: &mut Rng, most: usize| -> Vec<TokenId> {
        let len = 1 + rng.below(most);
        let id = |_| if rng.one_in(2) { rng.pick(&best[..count]) } else { rng.pick(&best) };
        (0..len).map(id).collect()
    };
    if rng.one_in(4) {
        let most = rng.pick(&[40, 40, 4096]);
        let bias = |id| (id, rng.pick(&[-100.0, -3.0, -0.0, 1e-45, 0.25, 7.0, 100.0]));
        let biases: Vec<_> = some(&mut Rng(params.seed().unwrap()), most).into_iter().map(bias).collect();
        params = params.with_logit_bias(biases);
    }
    if rng.one_in(6) {
        let most = rng.pick(&[8, row.len()]);
        params = params.with_allowed_token_ids(some(rng, most));
    }
    if rng.one_in(4) {
        params = params.with_bad_words([some(rng, 1), some(rng, 2), some(rng, 2)]);
    }
    if rng.one_in(5) {
        params = params.with_stop_token_ids(some(rng, 3)).with_min_tokens(rng.below(40));
    }
    if rng.one_in(3) {
        params = with_chain(params, rng);
    }
    if rng.one_in(6) {
        params = with_repeats(params, &best[..count], rng);
    }
    let (mut prompt, mut output) = (some(rng, 300), some(rng, 30));
    if rng.one_in(3) {
        // A long history, with a run of neighbours that fills whole groups.
        let start = rng.below(row.len());
        let run = (start..row.len()).take(rng.below(700)).map(|id| id as TokenId);
        let long = if rng.one_in(2) { &mut prompt } else { &mut output };
        long.extend(run.chain(some(rng, 5000)));
    }
    RequestState::new(params, &prompt).with_output(&output[1..]).with_child_index(rng.below(3) as u32)
}

fn corrupt(row: &mut [f32], rng: &mut Rng) {
    let nan_with_payload = f32::from_bits(0xffc1_0000);
    let poison = rng.pick(&[[f32::NAN, nan_with_payload], [f32::INFINITY; 2], [f32::NAN, f32::INFINITY]]);
    for _ in 0..rng.pick(&[1, 3, row.len()]) {
        let anywhere = rng.below(row.len());
        row[rng.pick(&[0, row.len() - 1, anywhere, anywhere])] = rng.pick(&poison);
    }
}

fn grammar(words: usize, rng: &mut Rng) -> Vec<u32> {
    let density = rng.below(4);
    let word = |_| match density {
        0 => u32::from(rng.one_in(8)) << rng.below(32),
        1 => rng.word() as u32,
        2 => !(1 << rng.below(32)),
        _ => u32::MAX,
    };
    (0..words).map(word).collect()
}

fn check(case: &Case, backend: Backend) -> Result<(), TestCaseError> {
    let Case { width, dtype, padding, offset, .. } = *case;
    let config = listing(width).with_nan_policy(case.policy);
    let mut oracle = Sampler::new(Backend::Reference, config.clone()).unwrap();
    let mut sampler = Sampler::new(backend, config.with_threads(case.threads)).unwrap();
    let mut requests = Vec::new();
    for (kind, params, seed) in &case.requests {
        let row: Vec<f32> = kind.row(width, *seed).into_iter().map(|value| rounded(value, dtype)).collect();
        let state = with_ids(params.clone(), &row, &mut Rng(!seed));
        requests.push((oracle.resume(&state).unwrap(), sampler.resume(&state).unwrap(), row));
    }

    let rng = &mut Rng(case.seed);
    for step in 0..case.steps {
        rng.shuffle(&mut requests);
        let mask_words = (width.div_ceil(32) + rng.below(4)).saturating_sub(1).max(1);
        let (mut bytes, mut owners, mut expected) = (vec![0xff; offset], Vec::new(), Vec::new());
        let (mut masks, mut masked_rows) = (Vec::new(), Vec::new());
        for (oracle_slot, slot, row) in &requests {
            if rng.one_in(5) {
                owners.push(None);
                encode(&mut bytes, &vec![f32::NAN; width + padding], dtype);
            }
            // The same row comes back each step, so that penalties fall on its best tokens.
            let mut row = row.clone();
            if rng.one_in(10) {
                corrupt(&mut row, rng);
            }
            let mask = rng.one_in(4).then(|| grammar(mask_words, rng));
            expected.push((*slot, Seen::from(&run_one(&mut oracle, *oracle_slot, &row, mask.as_deref()))));
            if let Some(mask) = mask {
                masks.extend(mask);
                masked_rows.push(owners.len());
            }
            owners.push(Some(*slot));
            encode(&mut bytes, &row, dtype);
            encode(&mut bytes, &vec![f32::NAN; padding], dtype);
        }
        bytes.truncate(bytes.len() - rng.pick(&[0, padding]) * dtype.size());

        let logits = Logits::from_bytes(&bytes[offset..], dtype, owners.len(), width + padding).unwrap();
        let masks = GrammarMasks::new(&masks, mask_words).for_rows(&masked_rows);
        let ticket = sampler.submit(logits, Step::sparse(&owners).with_masks(masks)).unwrap();
        let outcomes = sampler.wait(ticket).unwrap();
        prop_assert_eq!(outcomes.len(), expected.len());
        for (outcome, (slot, expected)) in outcomes.zip(expected) {
            prop_assert_eq!(outcome.slot(), slot);
            let seen = Seen::from(&outcome);
            // A list of logprobs can have a million entries.
            let brief = |seen: &Seen| format!("{seen:?}").chars().take(500).collect::<String>();
            prop_assert!(seen == expected, "step {step}, {slot:?}:\n{}\n{}", brief(&seen), brief(&expected));
            prop_assert!(outcome.logprobs().iter().all(|it| it.logprob().is_finite() && it.logprob() <= 0.0));
        }
    }
    for (oracle_slot, slot, _) in requests {
        prop_assert_eq!(sampler.release(slot).unwrap(), oracle.release(oracle_slot).unwrap());
    }
    Ok(())
}

fn check_all(case: &Case) -> Result<(), TestCaseError> {
    fast_backends().try_for_each(|backend| check(case, backend))
}

proptest! {
    #![proptest_config(cases(1500))]

    #[test]
    fn narrow_rows_give_the_oracles_bits(
        case in case(prop_oneof![1..10usize, 1..300usize, 1..2200usize], 5, 4),
    ) {
        check_all(&case)?;
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn rows_past_the_shortlist_give_the_oracles_bits(
        case in case(prop_oneof![2200..20_000usize, 8190..8200usize, 8200..50_000usize], 4, 3),
    ) {
        check_all(&case)?;
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn rows_of_a_large_vocabulary_give_the_oracles_bits(case in case(Just(151_936), 4, 2)) {
        check_all(&case)?;
    }
}

/// A flat row of this width has the largest total weight that there can be.
#[test]
fn rows_of_the_largest_vocabulary_give_the_oracles_bits() {
    let params = SamplingParams::new().with_seed(3).with_logprobs(3);
    let requests = vec![
        (RowKind::Uniform, params.clone().with_top_n_sigma(3.0).with_typical_p(0.99), 4),
        (RowKind::Constant, params.clone().with_top_p(0.999), 1),
        (RowKind::NarrowBandWithOutlier, params.clone().with_top_k(700_001).with_top_p(0.9), 2),
        (RowKind::Real, params.with_temperature(1e6).with_logprobs_mode(LogprobsMode::Processed), 3),
    ];
    let (width, dtype, policy) = (logitguard::limits::MAX_VOCAB_SIZE, Dtype::F32, NanPolicy::Observe);
    let case = Case { width, dtype, padding: 1, offset: 1, threads: 2, policy, steps: 1, requests, seed: 0 };
    check_all(&case).unwrap();
}

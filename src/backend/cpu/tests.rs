//! What the public API cannot choose: the instruction set, and the random word.

use half::{bf16, f16};

use super::*;
use crate::backend::logprobs::Logprobs;
use crate::backend::reference::Reference;
use crate::base::arith::philox::random_word;
use crate::base::simd::levels;
use crate::logits::{Dtype, Logits};
use crate::rules::config::NanPolicy;
use crate::rules::edits::{Edit, SortedEdits};
use crate::rules::filters::Filter;
use crate::rules::params::{FilterName, SamplingParams};
use crate::rules::penalties::Penalties;
use crate::rules::wanted::Wanted;

const DRAWS: [DrawMethod; 2] = [DrawMethod::Cumulative, DrawMethod::Gumbel];

fn assert_all_agree(logits: Logits<'_>, params: &SamplingParams, masks: Masks<'_>, random: u64) -> Sampled {
    let row = logits.on_host().unwrap().row(0, logits.stride());
    // A run of neighbours, then scattered ids, some of them repeated.
    let scattered = (0..900).map(|index| random_word(4, index % 700, 0) as u32);
    let history: Vec<_> = (0..300).chain(scattered).map(|id| id % row.len() as u32).collect();
    let penalties = Penalties::new(params, (&history[..100], &history[50..]), row.len(), 0).unwrap();
    let mut edits = SortedEdits::default();
    let edit = |&id: &u32| Edit::new(0, id, [f32::NEG_INFINITY, -2.0, 3.0][id as usize % 3]);
    // Only beside penalties, so that the other cases see their rows as they are.
    let edited = history.iter().step_by(17).filter(|_| penalties.is_some());
    edits.set(&Vec::from_iter(edited.map(edit)), 1, row.len()).unwrap();
    let (mode, token_ids) = (params.logprobs_mode(), &history[290..310]);
    let input = RowInput {
        masks,
        penalties: penalties.as_ref(),
        edits: &edits.edits,
        filter: &Filter::new(params, row.len()),
        random,
        wanted: Wanted { top: Some(5), token_ids, mode, entropy: true, kept: Some(row.len()) },
        ..RowInput::greedy(row, NanPolicy::Observe)
    };
    let run = |sampler: &mut dyn RowWorker, input: &RowInput<'_>| {
        let (mut logprobs, mut details) = Default::default();
        let sampled = sampler.sample(input, Outputs { logprobs: &mut logprobs, details: &mut details });
        (sampled, logprobs, details)
    };
    let (expected, bare) = (run(&mut Reference, &input), RowInput { wanted: Wanted::default(), ..input });
    for level in levels() {
        let cpu = &mut Cpu { level, ..Cpu::new(row.len()) };
        assert_eq!(run(cpu, &input), expected, "{level:?} {logits:?} {params:?}");
        // A draw of which only the token is wanted takes shortcuts.
        assert_eq!(run(cpu, &bare).0, expected.0, "{level:?} {logits:?} {params:?}");
    }
    expected.0
}

fn filters() -> [SamplingParams; 13] {
    let processed = SamplingParams::new().with_logprobs_mode(LogprobsMode::Processed);
    [
        SamplingParams::greedy(),
        processed.clone().with_temperature(0.7),
        processed.clone().with_top_k(40).with_top_p(0.9),
        processed.clone().with_temperature(9.0).with_top_p(0.99),
        processed.clone().with_top_k(9000),
        processed.clone().with_min_p(0.01),
        processed.clone().with_top_k(30).with_repetition_penalty(1.3).with_frequency_penalty(0.7),
        processed
            .clone()
            .with_repetition_penalty(0.9)
            .with_presence_penalty(-0.3)
            .with_frequency_penalty(-0.1),
        processed.clone().with_top_n_sigma(0.8).with_xtc_probability(1.0).with_xtc_threshold(1e-3),
        processed.clone().with_typical_p(0.7).with_repetition_penalty(1.2),
        (processed.clone().with_typical_p(0.9).with_top_k(9000).with_top_n_sigma(2.0)).with_samplers([
            FilterName::TopK,
            FilterName::TopNSigma,
            FilterName::TypicalP,
        ]),
        processed.clone().with_top_p(0.6),
        processed.with_top_k(30).with_presence_penalty(0.4).with_logit_bias([(7, 31.0), (290, -2.5)]),
    ]
}

#[test]
fn every_instruction_set_gives_the_reference_bits() {
    let values: Vec<f32> = (0..20_011).map(|id| (random_word(1, id, 0) >> 40) as f32 / 5e5 - 20.0).collect();
    let halves: Vec<f16> = values.iter().copied().map(f16::from_f32).collect();
    let brains: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
    let grammar: Vec<u64> = (0..313).map(|word| random_word(2, word, 0)).collect();
    for logits in [Logits::new(&values, 20_011), Logits::new(&halves, 20_011), Logits::new(&brains, 20_011)] {
        let logits = logits.unwrap();
        for (params, position) in filters().iter().zip(0..) {
            for (grammar, draw) in
                [None, Some(&grammar[..])].into_iter().flat_map(|it| DRAWS.map(|draw| (it, draw)))
            {
                let (masks, params) =
                    (Masks { grammar, ..Masks::default() }, &params.clone().with_draw(draw));
                assert!(assert_all_agree(logits, params, masks, random_word(3, position, 0)).1.is_ok());
            }
        }
    }
}

#[test]
fn every_token_is_judged_masked_and_grouped_at_every_alignment() {
    const WIDTH: usize = 530;
    let mut memory = vec![f32::NAN; WIDTH + 16];
    for (offset, id) in (0..16).flat_map(|offset| (0..WIDTH).map(move |id| (offset, id))) {
        memory.fill(f32::NAN);
        let values = &mut memory[offset..][..WIDTH];
        values.fill(0.0);
        let mut keep = [u64::MAX; WIDTH.div_ceil(GROUP)];
        keep[id / GROUP] ^= 1 << (id % GROUP);
        let cases = [1.0, f32::NAN, f32::INFINITY].map(|value| [(value, None), (value, Some(&keep[..]))]);
        for (value, keep) in cases.into_iter().flatten() {
            values[id] = value;
            let row = Logits::new(values, WIDTH).unwrap().on_host().unwrap().row(0, WIDTH);
            for level in levels() {
                let mut maxima = [f32::NAN; WIDTH.div_ceil(GROUP)];
                let verdict = dispatch!(level, simd => scan::scan(simd, row, keep, &mut maxima));
                assert_eq!(verdict.nan_count, usize::from(value.is_nan()), "{level:?} {offset} {id}");
                assert_eq!(verdict.has_inf, value == f32::INFINITY, "{level:?} {offset} {id}");
                let expected = std::array::from_fn(|group| f32::from(keep.is_none() && group == id / GROUP));
                assert!(!value.is_finite() || maxima == expected, "{level:?} {offset} {id}");
            }
        }
    }
}

#[test]
fn a_clean_row_whose_sum_overflows_keeps_its_last_tokens() {
    let mut values = [0.0f32; 300];
    values[..128].fill(2e38);
    values[299] = 3e38;
    let logits = Logits::new(&values, 300).unwrap();
    for grammar in [None, Some(&[u64::MAX; 5][..])] {
        let masks = Masks { grammar, ..Masks::default() };
        assert_eq!(assert_all_agree(logits, &SamplingParams::greedy(), masks, 0).1, Ok(299));
    }
}

#[test]
fn every_half_is_judged_masked_and_ranked_as_its_float() {
    const WIDTH: usize = 17 * GROUP + 5;
    for (dtype, background) in
        [Dtype::F16, Dtype::Bf16].into_iter().flat_map(|dtype| [(dtype, 0xc000), (dtype, 0x3c00)])
    {
        let mut values: [u16; WIDTH] = [background; WIDTH];
        for bits in 0..=u16::MAX {
            // Each pattern gets a place of its own, and every other one a mask that hides it.
            let (id, hidden) =
                (usize::from(bits) % WIDTH, (bits.count_ones() + u32::from(background >> 15)) % 2 == 0);
            let mut keep = [u64::MAX; WIDTH.div_ceil(GROUP)];
            keep[id / GROUP] ^= 1 << (id % GROUP);
            values[id] = bits;
            let row = Row { bytes: bytemuck::cast_slice(&values), dtype };
            let (value, other) = (row.get(id), row.get((id + 1) % WIDTH));
            for level in levels() {
                let mut maxima = [f32::NAN; WIDTH.div_ceil(GROUP)];
                let keep = hidden.then_some(&keep[..]);
                let verdict = dispatch!(level, simd => scan::scan(simd, row, keep, &mut maxima));
                let judged = (usize::from(value.is_nan()), value == f32::INFINITY);
                assert_eq!((verdict.nan_count, verdict.has_inf), judged, "{level:?} {dtype:?} {bits:x}");
                let expected = std::array::from_fn(|group| {
                    if !hidden && group == id / GROUP { value.max(other) } else { other }
                });
                assert!(verdict.is_corrupt() || maxima == expected, "{level:?} {dtype:?} {bits:x}");
            }
            values[id] = background;
        }
    }
}

#[test]
fn every_f16_widens_exactly_on_every_instruction_set() {
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    let view = View::raw(Logits::new(&halves, halves.len()).unwrap().on_host().unwrap().row(0, halves.len()));
    for level in levels() {
        for (index, expected) in halves.chunks(GROUP).enumerate() {
            let widened = dispatch!(level, simd => view.group(simd, index).to_array());
            for (wide, half) in widened.iter().zip(expected) {
                assert!(
                    wide.to_bits() == half.to_f32().to_bits() || wide.is_nan() && half.is_nan(),
                    "{level:?} {half}"
                );
            }
        }
    }
}

#[test]
fn a_random_word_of_all_zeros_or_all_ones_draws_a_token_of_some_weight() {
    let mut values = vec![-1000.0f32; 300];
    (values[0], values[299]) = (f32::NEG_INFINITY, f32::NEG_INFINITY);
    (values[70], values[200]) = (1.0, 1.0);
    let logits = Logits::new(&values, 300).unwrap();
    for params in &filters()[1..6] {
        assert_eq!(assert_all_agree(logits, params, Masks::default(), 0).1, Ok(70));
        assert_eq!(assert_all_agree(logits, params, Masks::default(), u64::MAX).1, Ok(200));
    }
}

/// A row in which light groups, each as heavy as its maximum allows, lie between the heavy tokens.
fn row_with_a_full_tail(seed: u64, depth: f32) -> Vec<f32> {
    let unit = |id| (random_word(seed, id, 0) >> 40) as f32 / (1 << 24) as f32;
    let value = |id| match (id % 997, id / 640 % 3) {
        (300, _) => -8.0 * unit(id),
        (_, 0) => -depth,
        (_, 1) => -depth - 3.5,
        _ => -depth - 9.0 * unit(id),
    };
    (0..12_000).map(value).collect()
}

/// Wrong bounds would show only near the edges of a token's share, so the test bisects to those edges.
#[test]
fn a_bracketed_draw_changes_token_at_the_same_word_as_a_whole_one() {
    for (seed, depth) in [(1, 14.0), (2, 16.0), (3, 18.0), (4, 25.0)] {
        let values = row_with_a_full_tail(seed, depth);
        let row = Logits::new(&values, values.len()).unwrap().on_host().unwrap().row(0, values.len());
        let mut cpu = Cpu::new(row.len());
        let mut draw = |random, whole: bool| {
            let filter = &Filter::new(&SamplingParams::new(), row.len());
            let wanted = Wanted { top: whole.then_some(0), ..Wanted::default() };
            let input = RowInput { filter, random, wanted, ..RowInput::greedy(row, NanPolicy::Fail) };
            cpu.sample(
                &input,
                Outputs { logprobs: &mut Logprobs::default(), details: &mut Default::default() },
            )
            .1
        };
        for start in 0..40 {
            let (mut inside, mut outside) = (random_word(seed, start, 1), u64::MAX * u64::from(start % 2));
            let token = draw(inside, true);
            while inside.abs_diff(outside) > 1 {
                let middle = inside.midpoint(outside);
                let expected = draw(middle, true);
                assert_eq!(draw(middle, false), expected, "{seed} {middle}");
                *(if expected == token { &mut inside } else { &mut outside }) = middle;
            }
        }
    }
}

#[test]
fn a_bracketed_nucleus_grows_at_the_same_share_as_the_oracles() {
    for (seed, depth) in [(1, 14.0), (2, 16.0), (3, 18.0)] {
        let values = row_with_a_full_tail(seed, depth);
        let mut weights: Vec<f64> = values.iter().map(|&value| f64::from(value).exp()).collect();
        weights.sort_by(|a, b| b.total_cmp(a));
        for (size, offset) in [1, 2, 4]
            .into_iter()
            .flat_map(|size| [-1e-3, -1e-4, -1e-5, -1e-6, 1e-6, 1e-5, 1e-4].map(|offset| (size, offset)))
        {
            let edge = weights[..size].iter().sum::<f64>() / weights.iter().sum::<f64>();
            let params = SamplingParams::new()
                .with_top_p((edge + offset) as f32)
                .with_logprobs_mode(LogprobsMode::Processed);
            assert!(
                assert_all_agree(
                    Logits::new(&values, values.len()).unwrap(),
                    &params,
                    Masks::default(),
                    seed
                )
                .1
                .is_ok()
            );
        }
    }
}

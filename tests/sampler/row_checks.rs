//! Flat, dead and stale rows, and witnesses.

use logitguard::half::{bf16, f16};
use logitguard::{
    Dtype, End, Fault, Logits, NanPolicy, Outcome, Sampler, SamplerConfig, SamplingParams, Slot, Stats, Step,
    TokenId,
};
use proptest::prelude::*;

use crate::common::{Rng, real_row_of_width};
use crate::support::{NEVER, cases, first, invalid_field, run, run_one, samplers};

const WIDTH: usize = 1000;
/// A sixteenth of that, rounded up.
const DEAD: usize = 63;

fn checked(vocab_size: usize) -> SamplerConfig {
    SamplerConfig::new(vocab_size).with_row_checks(true)
}

/// A row without a zero, which `winner` wins.
fn row(seed: u64, winner: TokenId) -> Vec<f32> {
    let rng = &mut Rng(seed);
    (0..WIDTH as TokenId).map(|id| if id == winner { 30.0 } else { 1.0 + 8.0 * rng.unit() }).collect()
}

fn filled(ids: std::ops::Range<usize>, value: f32) -> Vec<f32> {
    let mut row = row(1, 999);
    row[ids].fill(value);
    row
}

fn fault(sampler: &mut Sampler, row: &[f32]) -> Option<Fault> {
    first(sampler, &SamplingParams::greedy(), row).tokens().err()
}

/// The two checks as the manual words them.
fn by_definition(row: &[f32], declared: &[TokenId]) -> Option<Fault> {
    let counted = (0..).zip(row).filter(|&(id, &value)| value != 0.0 || !declared.contains(&id));
    let counted = Vec::from_iter(counted.map(|(_, &value)| value));
    if row.len() < 64 {
        None
    } else if row.iter().all(|&value| value == row[0] && value.is_finite()) {
        Some(Fault::FlatLogits)
    } else {
        counted
            .split(|&value| value != 0.0)
            .any(|run| 16 * run.len() >= row.len())
            .then_some(Fault::DeadLogits)
    }
}

fn narrowed(row: &[f32], dtype: Dtype) -> Vec<u8> {
    let bytes = |&value: &f32| match dtype {
        Dtype::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
        Dtype::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        _ => value.to_ne_bytes().to_vec(),
    };
    row.iter().flat_map(bytes).collect()
}

proptest! {
    #![proptest_config(cases(600))]

    #[test]
    fn flat_and_dead_rows_are_those_of_the_definition_and_witnesses_are_the_same_everywhere(seed: u64) {
        let rng = &mut Rng(seed);
        let width: usize = rng.pick(&[1, 63, 64, 65, 127, 203, 1000, 4099, 9001]);
        let (level, is_flat) = (rng.pick(&[0.0, -0.0, 2.5, -6e4]), rng.one_in(4));
        let mut row = Vec::from_iter((0..width).map(|_| if is_flat { level } else { 1.0 + rng.unit() }));
        let part = |rng: &mut Rng| {
            let length = (width.div_ceil(16) + rng.pick(&[0, 1, 2, width / 20, width / 4])).saturating_sub(1).min(width);
            let start = rng.below(width);
            let start = rng.pick(&[0, start, start, width]).min(width - length);
            start..start + length
        };
        let zeros = part(rng);
        if !is_flat {
            row[zeros.clone()].iter_mut().for_each(|value| *value = rng.pick(&[0.0, -0.0]));
        }
        let stray = if is_flat { rng.below(width) } else { (zeros.start + rng.below(zeros.len() + 1)) % width };
        if rng.one_in(3) {
            row[stray] = rng.pick(&[-7e4, 3.0]);
        }
        let declared = [0..0, 0..0, stray..stray + 1, zeros.start..zeros.start + zeros.len() / 2, part(rng)];
        let declared = Vec::from_iter(declared[rng.below(5)].clone().map(|id| id as TokenId));
        let dtype = rng.pick(&[Dtype::F32, Dtype::F16, Dtype::Bf16]);
        let bytes = narrowed(&row, dtype);
        let logits = Logits::from_bytes(&bytes, dtype, 1, width).unwrap();
        let widened = logits.copy_row(0).unwrap();
        prop_assume!(widened.iter().any(|value| value.is_finite()));

        let mut witnesses = Vec::new();
        for mut sampler in samplers(checked(width).with_zero_token_ids(declared.clone())) {
            let slots = [sampler.admit(&SamplingParams::new().with_seed(seed), &[0]).unwrap()];
            let ticket = sampler.submit(logits, Step::new(&slots).with_witnesses(true)).unwrap();
            let outcome = sampler.wait(ticket).unwrap().next().unwrap();
            prop_assert_eq!(outcome.tokens().err(), by_definition(&widened, &declared));
            prop_assert_eq!(outcome.witnesses().len(), outcome.tokens_despite_fault().len());
            witnesses.push(outcome.witnesses().to_vec());
        }
        prop_assert!(witnesses.iter().all(|it| *it == witnesses[0]), "{witnesses:?}");
    }
}

#[test]
fn the_checks_are_off_by_default() {
    for mut sampler in samplers(SamplerConfig::new(WIDTH)) {
        let slot = sampler.admit(&SamplingParams::greedy(), &[1]).unwrap();
        for row in [vec![0.0; WIDTH], filled(0..500, 0.0), row(1, 5), row(1, 5)] {
            let outcome = run_one(&mut sampler, slot, &row, None);
            assert!(outcome.tokens().is_ok() && !outcome.is_corrupted() && outcome.witnesses().is_empty());
        }
    }
}

#[test]
fn masks_and_untrained_ids_are_no_fault_and_hide_none() {
    for mut sampler in samplers(checked(WIDTH)) {
        for value in [NEVER, -1e9, f32::MIN, 0.25, 1e-45] {
            assert_eq!(fault(&mut sampler, &filled(0..WIDTH - 1, value)), None, "{value}");
        }
        assert_eq!(fault(&mut sampler, &filled(100..99 + DEAD, 0.0)), None);
        assert_eq!(fault(&mut sampler, &[NEVER; WIDTH]), Some(Fault::NoCandidates));
        for (row, expected) in
            [(filled(100..100 + DEAD, 0.0), Fault::DeadLogits), (vec![4.0; WIDTH], Fault::FlatLogits)]
        {
            for mask in [&[1][..], &[0]] {
                let slot = sampler.admit(&SamplingParams::greedy(), &[]).unwrap();
                assert_eq!(run_one(&mut sampler, slot, &row, Some(mask)).tokens(), Err(expected));
            }
        }
        let mut both = filled(0..500, 0.0);
        both[700] = f32::NAN;
        assert_eq!(fault(&mut sampler, &both), Some(Fault::NanLogits { count: 1 }));
    }
    assert_eq!(invalid_field(Sampler::cpu(checked(WIDTH).with_zero_token_ids([1000]))), "zero_token_ids");
}

/// A request whose last row was `row(1, 5)`, and followed another token than 5.
fn after_one_row(sampler: &mut Sampler) -> Slot {
    let slot = sampler.admit(&SamplingParams::greedy(), &[1]).unwrap();
    assert_eq!(run_one(sampler, slot, &row(1, 5), None).tokens(), Ok(&[5][..]));
    slot
}

#[test]
fn a_repeated_row_is_stale_unless_the_history_was_edited_or_loops() {
    type Edit = fn(&mut Sampler, Slot) -> Slot;
    let edits: [Edit; 4] = [
        |sampler, slot| sampler.release(slot).and_then(|state| sampler.resume(&state)).unwrap(),
        |sampler, slot| sampler.fork(slot, 1).unwrap(),
        |sampler, slot| sampler.append(slot, &[6]).map(|_| slot).unwrap(),
        |sampler, slot| sampler.truncate(slot, 0).map(|_| slot).unwrap(),
    ];
    for mut sampler in samplers(checked(WIDTH)) {
        let (sampler, again) = (&mut sampler, row(1, 5));
        let slot = after_one_row(sampler);
        assert_eq!(run_one(sampler, slot, &again, None).tokens(), Err(Fault::StaleLogits));
        for edit in edits {
            let slot = after_one_row(sampler);
            let slot = edit(sampler, slot);
            assert_eq!(run_one(sampler, slot, &again, None).tokens(), Ok(&[5][..]));
        }
        let looping = sampler.admit(&SamplingParams::greedy(), &[5]).unwrap();
        assert!((0..5).all(|_| run_one(sampler, looping, &again, None).tokens().is_ok()));
    }
}

#[test]
fn a_row_that_an_engine_has_masked_down_to_a_few_tokens_may_repeat() {
    for mut sampler in samplers(checked(WIDTH)) {
        for mask in [NEVER, -1e9, -1e4] {
            let few = Vec::from_iter((0..).zip(row(1, 5)).map(|(id, x)| if id < 100 { x } else { x + mask }));
            let slot = sampler.admit(&SamplingParams::greedy(), &[1]).unwrap();
            assert!((0..2).all(|_| run_one(&mut sampler, slot, &few, None).tokens().is_ok()), "{mask}");
        }
    }
}

#[test]
fn drafts_are_checked_against_the_row_before_as_far_as_they_come_true() {
    let seen = |outcome: &Outcome| (outcome.tokens_despite_fault().to_vec(), outcome.end());
    let stale = Some(End::Fault(Fault::StaleLogits));
    for mut sampler in samplers(checked(WIDTH)) {
        let rows = [row(2, 6), row(3, 7), row(3, 7), vec![0.0; WIDTH]].concat();
        let [all, cut] = [(); 2].map(|()| after_one_row(&mut sampler));
        let outcome =
            run(&mut sampler, &rows, Step::new(&[all; 4]).with_drafts(&[6, 7, 7]).with_witnesses(true))
                .remove(0);
        assert_eq!((seen(&outcome), outcome.witnesses().len()), ((vec![6, 7], stale), 2));
        let outcome = run(&mut sampler, &rows, Step::new(&[cut; 4]).with_drafts(&[9, 7, 7])).remove(0);
        assert_eq!(seen(&outcome), (vec![6], None));
        // The rows past the wrong draft have left no trace.
        assert_eq!(seen(&run_one(&mut sampler, cut, &row(2, 6), None)), (vec![], stale));
    }
}

#[test]
fn a_stale_row_is_found_with_its_step_queued_behind_the_last() {
    for mut sampler in samplers(checked(WIDTH)) {
        let (slots, row) = ([sampler.admit(&SamplingParams::greedy(), &[1]).unwrap()], row(1, 5));
        let tickets = [(); 2].map(|()| sampler.submit(Logits::new(&row, WIDTH).unwrap(), &slots).unwrap());
        let faults = tickets.map(|ticket| sampler.wait(ticket).unwrap().next().unwrap().tokens().err());
        assert_eq!(faults, [None, Some(Fault::StaleLogits)]);
    }
}

#[test]
fn under_observe_each_is_counted_and_the_request_goes_on() {
    for mut sampler in samplers(checked(WIDTH).with_nan_policy(NanPolicy::Observe)) {
        let (slot, mut stats) = (after_one_row(&mut sampler), Stats::default());
        for (row, token) in [(row(1, 5), 5), (vec![1.0; WIDTH], 0), (filled(0..DEAD, 0.0), 999)] {
            let outcome = run_one(&mut sampler, slot, &row, None);
            assert_eq!((outcome.tokens(), outcome.is_corrupted()), (Ok(&[token][..]), true));
            stats.record(&outcome);
        }
        assert_eq!((stats.stale_rows, stats.flat_rows, stats.dead_rows, stats.inf_rows), (1, 1, 1, 0));
        assert_eq!((stats.corrupted_requests, stats.failed_requests), (1, 0));
    }
}

#[test]
fn it_is_the_raw_row_that_is_checked_and_a_scored_one_too() {
    let (sound, dead) = (row(1, 5), filled(0..DEAD, 0.0));
    let logits = |row| Logits::new(row, WIDTH).unwrap();
    for mut sampler in samplers(checked(WIDTH).with_keep_faulted_rows(true)) {
        for (raw, processed, expected) in
            [(&dead[..], &sound[..], Some(Fault::DeadLogits)), (&sound, &dead, None)]
        {
            let slots = [sampler.admit(&SamplingParams::greedy(), &[]).unwrap()];
            let ticket = sampler.submit_processed(logits(raw), logits(processed), &slots).unwrap();
            let outcome = sampler.wait(ticket).unwrap().next().unwrap();
            assert_eq!(outcome.tokens().err(), expected);
            assert_eq!(
                outcome.incident().map(|it| (it.fault(), it.raw_logits())),
                expected.map(|it| (it, Some(raw)))
            );
        }
        let rows = [&sound[..], &sound, &dead].concat();
        let scores = sampler.score(Logits::new(&rows, WIDTH).unwrap(), &[1, 2, 3], 0).unwrap();
        assert_eq!(
            Vec::from_iter(scores.iter().map(|it| it.logprobs().err())),
            [None, None, Some(Fault::DeadLogits)]
        );
    }
}

#[test]
fn a_sampled_row_and_its_score_have_one_witness_and_other_rows_have_others() {
    const WIDTH: usize = 5000;
    for mut sampler in samplers(SamplerConfig::new(WIDTH)) {
        let row = real_row_of_width(0, WIDTH);
        let slots =
            [sampler.admit(&SamplingParams::new().with_seed(3).with_repetition_penalty(2.0), &[1]).unwrap()];
        let outcome = run(&mut sampler, &row, Step::new(&slots).with_witnesses(true)).remove(0);
        let (token, kept) = (outcome.tokens().unwrap()[0], outcome.witnesses()[0]);
        let mut agrees = |row: &[f32]| {
            let scored = [(0, token)];
            let step = Step::sparse(&[None]).with_scored(&scored, 0).with_witnesses(true);
            let ticket = sampler.submit(Logits::new(row, WIDTH).unwrap(), step).unwrap();
            let again = sampler.wait(ticket).unwrap().scores().next().unwrap().witness().unwrap();
            [0.0, 0.5].map(|tolerance| again.agrees(&kept, tolerance))
        };
        let changed = |change: &dyn Fn(TokenId, f32) -> f32| {
            Vec::from_iter((0..).zip(&row).map(|(id, &x)| change(id, x)))
        };
        assert_eq!(agrees(&row), [true, true]);
        assert_eq!(agrees(&changed(&|_, x| x + 3.0)), [false, true]);
        assert_eq!(agrees(&changed(&|id, x| if id == token { x } else { x.next_up() })), [false, true]);
        assert_eq!(agrees(&changed(&|id, x| if id == token { x - 1.0 } else { x })), [false, false]);
    }
}

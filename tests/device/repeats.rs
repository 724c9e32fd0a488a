//! The kernel of DRY and n-grams, against the CPU.

use logitguard::half::bf16;
use logitguard::{SamplerConfig, SamplingParams};

use crate::Twins;
use crate::common::cuda::Device;
use crate::support::{list_kept, listing};

fn dry() -> SamplingParams {
    let params = SamplingParams::greedy().with_seed(1).with_dry_multiplier(0.5);
    params.with_dry_allowed_length(1).with_dry_penalty_last_n(-1)
}

/// Each of the tokens from 1 up has followed token 0.
fn alternating(width: usize, step: usize) -> Vec<u32> {
    (1..width as u32).step_by(step).flat_map(|id| [0, id]).chain([0]).collect()
}

#[test]
fn small_grid_lists_many_repeats_in_every_row_of_a_span() {
    const WIDTH: usize = 3000;
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(WIDTH));
    let params = dry().with_no_repeat_ngram_size(4).with_dry_sequence_breakers([vec![8], vec![0, 15]]);
    let params = params.with_presence_penalty(0.01).with_repeat_last_n(2);
    let pair = twins.admit(&params, &alternating(WIDTH, 7));
    let rows = Vec::from_iter((0..3 * WIDTH).map(|at| (at % WIDTH) as f32 * -1e-4));
    for _ in 0..2 {
        let drafts = twins.true_drafts(pair, &rows, 3, &[]);
        assert_eq!(twins.step(&rows, &[pair; 3], &drafts)[0].tokens.len(), 3);
    }
    twins.release(pair);
}

/// The kernel marks 2^18 ids at a time.
#[test]
fn repeats_are_found_throughout_a_wide_vocabulary() {
    const WIDTH: usize = 530_000;
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, listing(WIDTH));
    let history = alternating(WIDTH, 66_001);
    let pair = twins.admit(&list_kept(dry().with_temperature(1.0).with_top_k(10), 10), &history);
    let mut row = vec![bf16::NEG_INFINITY; WIDTH];
    history.iter().for_each(|&id| row[id as usize] = bf16::ONE);
    twins.step(&row, &[pair], &[]);
}

#[test]
fn stored_matches_go_on_past_the_room_that_admission_gave_them() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(3));
    let params = list_kept(dry().with_temperature(1.0).with_dry_base(1.0001), 3);
    let pair = twins.admit(&params, &[]);
    // Token 0 always wins, and the others' logprobs show its penalty.
    // A row costs its drafts times its history, so only the steps around the room's end, at 8,192, are long.
    for span in std::iter::repeat_n(40, 200).chain([250; 2]) {
        let rows = [60.0f32, 0.0, 0.0].repeat(span);
        assert_eq!(twins.step(&rows, &vec![pair; span], &vec![0; span - 1])[0].tokens.len(), span);
    }
    twins.release(pair);
}

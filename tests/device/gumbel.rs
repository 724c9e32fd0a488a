//! The paths of the Gumbel draw, against the CPU. The rows are misaligned, so groups of positions are not those of ids.

use logitguard::half::bf16;
use logitguard::{DrawMethod, NanPolicy, SamplerConfig, SamplingParams};

use crate::common::cuda::Device;
use crate::common::{Rng, RowKind};
use crate::support::list_kept;
use crate::{Twins, real_rows};

fn gumbel(seed: u64) -> SamplingParams {
    SamplingParams::new().with_seed(seed).with_temperature(2.0).with_draw(DrawMethod::Gumbel)
}

#[test]
fn small_grid_races_after_each_kind_of_filter() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(1301));
    let requests = [
        gumbel(1),
        gumbel(2).with_top_p(0.9).with_presence_penalty(-1.0),
        gumbel(3).with_top_k(20).with_logprobs(2),
        list_kept(gumbel(4).with_top_p(0.9), 2),
        gumbel(5).with_typical_p(0.3),
    ];
    let pairs = requests.map(|params| twins.admit(&params, &[1, 2]));
    assert!(twins.step(&real_rows(3, 5, 1301), &pairs, &[]).iter().all(|seen| seen.tokens.len() == 1));
    // In a flat row the winner lies in the nucleus's last band, which takes the exact cut.
    twins.step(&[0.0f32; 1301], &pairs[1..2], &[]);
}

#[test]
fn wide_rows_of_every_kind_give_the_cpus_winner() {
    const WIDTH: usize = 33_001;
    let Some(device) = Device::open() else { return };
    let config = SamplerConfig::new(WIDTH).with_nan_policy(NanPolicy::Observe);
    let (mut twins, rng) = (Twins::new(device, config), &mut Rng(1));
    for kind in RowKind::ALL {
        let pairs = [1.0, 0.9].map(|top_p| twins.admit(&gumbel(rng.word()).with_top_p(top_p), &[]));
        let mut row = Vec::from_iter(kind.row(WIDTH, rng.word()).into_iter().map(bf16::from_f32));
        (row[9], row[WIDTH - 2]) = (bf16::INFINITY, bf16::NAN);
        twins.step(&row.repeat(2), &pairs, &[]);
    }
}

/// A lone token is often the lucky one of its group, or scores under the first bar.
#[test]
fn tokens_at_the_edges_of_groups_win_as_on_the_cpu() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(260));
    let row = Vec::from_iter((0..260).map(|id| if (id + 3) % 64 < 6 { 0.0 } else { -40.0f32 }));
    let pairs = Vec::from_iter((0..200).map(|seed| twins.admit(&gumbel(seed), &[])));
    twins.step(&row.repeat(pairs.len()), &pairs, &[]);
}

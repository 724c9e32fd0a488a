//! The shortcuts of the Gumbel draw, against the oracle, which scores every token.

use logitguard::{Backend, DrawMethod, Sampler, SamplerConfig, SamplingParams};

use crate::common::{Rng, RowKind, real_row_of_width};
use crate::support::{Seen, fast_backends, first, generate, list_kept, samplers};

fn gumbel() -> SamplingParams {
    SamplingParams::new().with_seed(3).with_draw(DrawMethod::Gumbel)
}

#[track_caller]
fn assert_draws_as_the_oracle(row: &[f32], params: &SamplingParams, count: usize) {
    let tokens = |backend, count| {
        let mut sampler = Sampler::new(backend, SamplerConfig::new(row.len())).unwrap();
        let slot = sampler.admit(params, &[]).unwrap();
        generate(&mut sampler, slot, row, count)
    };
    let expected = tokens(Backend::Reference, count);
    for backend in fast_backends() {
        // An emulated row takes milliseconds.
        let count = if backend == Backend::Cuda { count.div_ceil(15) } else { count };
        assert_eq!(tokens(backend, count), expected[..count], "{backend:?} {params:?}");
    }
}

#[test]
fn no_bound_hides_the_winner_of_any_kind_of_row() {
    let rng = &mut Rng(1);
    for kind in RowKind::ALL {
        for temperature in [1e-6, 1.0, 3.0, 1e6] {
            let (row, params) = (kind.row(2500, rng.word()), gumbel().with_temperature(temperature));
            let params = params
                .with_top_p(rng.pick(&[1.0, 1.0, 0.0, 0.2, 0.95]))
                .with_min_p(rng.pick(&[0.0, 0.0, 0.01]));
            assert_draws_as_the_oracle(&row, &params, 30);
        }
    }
}

/// A rough sum must not decide a token at the nucleus's edge, so the share is put just beside each such edge.
#[test]
fn a_winner_at_the_edge_of_the_nucleus_is_judged_exactly() {
    let mut row = vec![-7.0f32; 1000];
    (row[900], row[70], row[71], row[5]) = (1.0, 0.4, 0.4, 0.0);
    let total: f64 = row.iter().map(|&value| f64::from(value).exp()).sum();
    let mut above = 0.0;
    for value in [1.0f64, 0.4, 0.4] {
        above += value.exp() / total;
        for offset in [-0.02, -1e-5, 1e-5, 0.02] {
            assert_draws_as_the_oracle(&row, &gumbel().with_top_p((above + offset) as f32), 60);
        }
    }
}

#[test]
fn the_draw_changes_neither_the_kept_set_nor_a_logprob() {
    let row = real_row_of_width(2, 3000);
    let asking = list_kept(gumbel().with_temperature(2.0).with_return_kept(true), 20);
    for mut sampler in samplers(SamplerConfig::new(row.len())) {
        for params in [asking.clone(), asking.clone().with_top_p(0.9), asking.clone().with_typical_p(0.5)] {
            let [ours, default] = [DrawMethod::Gumbel, DrawMethod::Cumulative]
                .map(|draw| first(&mut sampler, &params.clone().with_draw(draw), &row));
            assert_eq!(ours.logprobs()[0].top(), default.logprobs()[0].top());
            assert_eq!(ours.details(), default.details());
            let bare = first(&mut sampler, &params.with_logprobs(None).with_return_kept(false), &row);
            assert_eq!(Seen::from(&bare).tokens, Seen::from(&ours).tokens);
        }
    }
}

//! Causal attention over the paged cache. A job is one token and the query heads of one KV head,
//! and it reads keys and values only from the cache, so prefill and decode are the same arithmetic.
//!
//! Both products run on the [`tile`] kernel: a score sums over dimensions in order, and an output over
//! positions. A page may also hold positions that the token must not see. Their scores are computed and
//! dropped, and their values never read: masking by a multiplication would let a stale NaN through.

use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x16};
use parking_lot::Mutex;

use super::kv_cache::HeadCache;
use super::math::softmax_weights;
use super::paging::Run;
use super::tile::{self, PANEL};
use super::{Activation, Cpu, KvCache, KvShape, Paging, Result};
use crate::base::simd::{dispatch, is_wide};

/// The most query heads that share one pass over the cache.
const TILE_HEADS: usize = 4;

/// The keys and values that one token sees through one head.
#[derive(Clone, Copy)]
struct Context<'a> {
    cache: HeadCache<'a>,
    runs: &'a [Run],
    len: usize,
}

impl Cpu {
    /// Stores the new keys and values of `layer`, and attends to all of each token's positions.
    pub fn paged_attention(
        &mut self,
        [query, key, value]: [&Activation; 3],
        cache: &mut KvCache,
        layer: usize,
        paging: &Paging,
    ) -> Result<Activation> {
        let KvShape { heads, head_dim, .. } = cache.shape();
        let rows = key.values().chunks_exact(heads * head_dim);
        let rows = rows.zip(value.values().chunks_exact(heads * head_dim));
        for (token, (key, value)) in paging.tokens().iter().zip(rows) {
            cache.write(layer, token.slot, key, value);
        }

        let mut out = self.spares.take(query.tokens(), query.width)?;
        let (level, cache, group) = (self.level, &*cache, query.width / heads);
        let scores: Vec<_> = (0..self.pool.threads()).map(|_| Mutex::new(Vec::new())).collect();
        let groups = query.values().chunks_exact(group).zip(out.values_mut().chunks_exact_mut(group));
        // Head by head, so that the tokens of a prompt find their keys in the CPU's cache.
        let mut jobs: Vec<_> = groups.enumerate().collect();
        jobs.sort_by_key(|(job, _)| job % heads);
        self.pool.for_each(jobs.into_iter(), |thread, (job, (queries, out))| {
            let token = &paging.tokens()[job / heads];
            let cache = cache.head(layer, job % heads);
            let context = Context { cache, runs: paging.runs(token), len: token.position + 1 };
            let tile = TILE_HEADS * head_dim;
            for (queries, out) in queries.chunks(tile).zip(out.chunks_mut(tile)) {
                let kernel = match queries.len() / head_dim {
                    1 => attend::<1>,
                    2 => attend::<2>,
                    3 => attend::<3>,
                    _ => attend::<TILE_HEADS>,
                };
                kernel(level, context, queries, &mut scores[thread].lock(), out);
            }
        });
        Ok(out)
    }
}

fn attend<const HEADS: usize>(
    level: Level,
    context: Context<'_>,
    queries: &[f32],
    scores: &mut Vec<f32>,
    out: &mut [f32],
) {
    scores.clear();
    scores.resize(HEADS * context.len.next_multiple_of(PANEL), f32::NEG_INFINITY);
    dispatch!(level, simd => attend_with::<_, HEADS>(simd, context, queries, scores, out));
}

#[inline(always)]
fn attend_with<S: Simd, const HEADS: usize>(
    simd: S,
    context: Context<'_>,
    queries: &[f32],
    scores: &mut [f32],
    out: &mut [f32],
) {
    if const { is_wide::<S>() } {
        score::<S, HEADS, 4>(simd, context, queries, scores);
        mix::<S, HEADS, 4>(simd, context, scores, out);
    } else {
        score::<S, HEADS, 1>(simd, context, queries, scores);
        mix::<S, HEADS, 1>(simd, context, scores, out);
    }
}

/// Writes a row of scores for each head, `PAGES` runs at a time, and leaves the rows' padding alone.
#[inline(always)]
fn score<S: Simd, const HEADS: usize, const PAGES: usize>(
    simd: S,
    context: Context<'_>,
    queries: &[f32],
    scores: &mut [f32],
) {
    let (queries, stride) = (split::<HEADS>(queries), scores.len() / HEADS);
    for runs in context.runs.chunks(PAGES) {
        // A short chunk repeats its first page, and drops those sums.
        let mut pages = [context.cache.keys(runs[0].page); PAGES];
        for (page, run) in pages.iter_mut().zip(runs) {
            *page = context.cache.keys(run.page);
        }
        let sums = accumulate(simd, tile::zeros(simd), queries, pages);
        for (head, sums) in sums.iter().enumerate() {
            for (&sums, run) in sums.iter().zip(runs) {
                let len = run.len.min(context.len - run.position);
                tile::store(sums, run.lane, &mut scores[head * stride + run.position..][..len]);
            }
        }
    }
}

/// Averages the values by the softmax of each head's scores, `PANELS` panels of dimensions at a time.
#[inline(always)]
fn mix<S: Simd, const HEADS: usize, const PANELS: usize>(
    simd: S,
    context: Context<'_>,
    scores: &mut [f32],
    out: &mut [f32],
) {
    let head_dim = context.cache.head_dim;
    let scale = (head_dim as f32).sqrt().recip();
    let (mut totals, stride) = ([0.0; HEADS], scores.len() / HEADS);
    for (total, scores) in totals.iter_mut().zip(scores.chunks_exact_mut(stride)) {
        *total = softmax_weights(simd, scores.as_chunks_mut().0, scale);
    }
    let weights = split::<HEADS>(scores);
    for first_dim in (0..head_dim).step_by(PANELS * PANEL) {
        let mut sums = tile::zeros(simd);
        for run in context.runs {
            let len = run.len.min(context.len - run.position);
            let mut panels = [&[][..]; PANELS];
            for (panel, values) in panels.iter_mut().enumerate() {
                // Panels past the head's end repeat its last, and are dropped.
                let dim = (first_dim + panel * PANEL).min((head_dim - 1) / PANEL * PANEL);
                *values = &context.cache.values(run.page, dim)[run.lane..][..len];
            }
            let mut weights = weights;
            for weights in &mut weights {
                *weights = &weights[run.position..];
            }
            sums = accumulate(simd, sums, weights, panels);
        }
        for ((sums, total), out) in sums.into_iter().zip(totals).zip(out.chunks_exact_mut(head_dim)) {
            for (sums, out) in sums.into_iter().zip(out[first_dim..].chunks_mut(PANEL)) {
                tile::store(sums / total, 0, out);
            }
        }
    }
}

/// The matrix kernel over panels of the cache, which are as long as the first.
#[inline(always)]
fn accumulate<S: Simd, const HEADS: usize, const PANELS: usize>(
    simd: S,
    sums: tile::Sums<S, HEADS, PANELS>,
    rows: [&[f32]; HEADS],
    mut panels: [&[[f32; PANEL]]; PANELS],
) -> tile::Sums<S, HEADS, PANELS> {
    let inputs = panels[0].len();
    for panel in &mut panels {
        *panel = &panel[..inputs];
    }
    tile::accumulate(
        simd,
        sums,
        rows,
        inputs,
        #[inline(always)]
        |input, panel| f32x16::load_array_ref(simd, &panels[panel][input]),
    )
}

#[inline(always)]
fn split<const PARTS: usize>(values: &[f32]) -> [&[f32]; PARTS] {
    let len = values.len() / PARTS;
    std::array::from_fn(|part| &values[part * len..][..len])
}

//! Top-k and NaN counts on generated rows, each compared with the `reference` backend.

use logitguard::topk::{Order, Selection, Ties, TopK, TopKParams};
use logitguard::{Backend, Dtype};

use super::rows::{DTYPES, Kind, Matrix};
use super::{Checked, Subject, no_faults, same};
use crate::splitmix::Rng;

/// Rows of every kind in turn.
fn matrix(rows: usize, width: usize, dtype: Dtype) -> Matrix {
    let rng = &mut Rng(width as u64);
    let kinds = Kind::CLEAN.iter().chain(&Kind::FAULTY).cycle();
    Matrix::new(&kinds.take(rows).map(|kind| kind.row(width, rng)).collect::<Vec<_>>(), dtype, width % 4)
}

/// A length for each row. Some are negative, and some past the width.
fn lengths(matrix: &Matrix) -> Vec<i32> {
    let rng = &mut Rng(3);
    let length = |row| if row % 5 == 4 { -1 } else { rng.below(matrix.width * 5 / 4 + 2) as i32 };
    (0..matrix.rows).map(length).collect()
}

pub fn expected(matrix: &Matrix, lengths: Option<&[i32]>, params: &TopKParams) -> Checked<Selection> {
    Ok(TopK::new(Backend::Reference, 1)?.select(matrix.logits()?, lengths, params)?.clone())
}

pub fn compare(expected: &Selection, actual: &Selection, matrix: &Matrix, params: &TopKParams) -> Checked {
    compare_counts(expected.nan_counts(), actual.nan_counts(), matrix)?;
    let pick = |of: &Selection, at: usize| (of.indices()[at], of.values()[at]);
    let bits = |(index, value): (i32, f32)| (index, value.to_bits());
    if let Some(at) =
        (0..expected.indices().len()).find(|&at| bits(pick(expected, at)) != bits(pick(actual, at)))
    {
        let (row, place) = (at / params.k(), at % params.k());
        let (expected, actual) = (pick(expected, at), pick(actual, at));
        let place = format!("pick {place} of row {row} ({matrix})\n{params:?}");
        return Err(format!("{place}\nexpected {expected:?}\nactual   {actual:?}").into());
    }
    Ok(matrix.rows)
}

fn compare_counts(expected: &[u32], actual: &[u32], matrix: &Matrix) -> Checked {
    for (row, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        same(expected, actual, || format!("the NaN count of row {row} ({matrix})"))?;
    }
    Ok(matrix.rows)
}

/// Rows and their width.
fn shapes(subject: &Subject) -> Vec<(usize, usize)> {
    let large = subject.large_batch;
    let full = vec![(11, 1), (11, 65), (1, 262_144), (11, 8193), (22, 50_257), (11, 262_144), (large, 1031)];
    subject.size(vec![(11, 9001), (1, 20_011), (large, 67)], full)
}

pub fn selections(subject: &Subject) -> Checked {
    let (mut topk, mut rows) = (TopK::new(subject.backend, 2)?, 0);
    let ks = [50, 2048, 1, 512, 8192];
    for (index, (batch, width)) in shapes(subject).into_iter().enumerate() {
        for turn in index..index + subject.size(1, ks.len()) {
            let matrix = matrix(batch, width, DTYPES[turn % 3]);
            // Past the width, a larger k only adds padding.
            let params = TopKParams::new(ks[turn % ks.len()].min(2 * width))
                .with_values(true)
                .with_order([Order::Ranked, Order::AscendingIndex][turn % 2])
                .with_ties([Ties::LowestIndex, Ties::HighestIndex][turn / 2 % 2]);
            let lengths = (turn % 4 == 2).then(|| lengths(&matrix));
            let actual = topk.select(matrix.logits()?, lengths.as_deref(), &params)?;
            rows += compare(&expected(&matrix, lengths.as_deref(), &params)?, actual, &matrix, &params)?;
        }
    }
    no_faults(&topk.counters()?)?;
    Ok(rows)
}

pub fn nan_counts(subject: &Subject) -> Checked {
    let (mut topk, mut reference) = (TopK::new(subject.backend, 2)?, TopK::new(Backend::Reference, 1)?);
    let mut rows = 0;
    for (batch, width) in shapes(subject) {
        for dtype in DTYPES {
            let matrix = matrix(batch, width, dtype);
            let (logits, lengths) = (matrix.logits()?, lengths(&matrix));
            for lengths in [None, Some(&lengths[..])] {
                let actual = topk.count_nans(logits, lengths)?;
                rows += compare_counts(reference.count_nans(logits, lengths)?, actual, &matrix)?;
            }
        }
    }
    no_faults(&topk.counters()?)?;
    Ok(rows)
}

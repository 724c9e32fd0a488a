//! Counts the row checks' alarms on the sound rows of real models: `scripts/count-false-alarms`.
//!
//! benches/recording/stream.py writes sequences to standard input. Each is checked in f32, f16 and bf16.

use std::collections::BTreeMap;
use std::io::{BufRead, IsTerminal, Read};

use logitguard::half::{bf16, f16};
use logitguard::{
    BoxError, Element, GrammarMasks, Logits, NanPolicy, Sampler, SamplerConfig, SamplingParams, Stats, Step,
};

/// Steps one request through `rows`. A mask makes it draw `tokens`, of which the first is its prompt.
fn check<T: Element>(
    rows: &[f32],
    tokens: &[u32],
    narrow: fn(f32) -> T,
    stats: &mut Stats,
) -> Result<(), BoxError> {
    let width = rows.len() / (tokens.len() - 1);
    let config = SamplerConfig::new(width).with_row_checks(true).with_nan_policy(NanPolicy::Observe);
    let mut sampler = Sampler::cpu(config)?;
    let (slots, mut narrowed) = ([sampler.admit(&SamplingParams::greedy(), &tokens[..1])?], Vec::new());
    for (row, &token) in rows.chunks(width).zip(&tokens[1..]) {
        let mut mask = vec![0; token as usize / 32 + 1];
        mask[token as usize / 32] = 1 << (token % 32);
        narrowed.clear();
        narrowed.extend(row.iter().copied().map(narrow));
        let step = Step::new(&slots).with_masks(GrammarMasks::new(&mask, mask.len()));
        let ticket = sampler.submit(Logits::new(&narrowed, width)?, step)?;
        for outcome in sampler.wait(ticket)? {
            assert_eq!(outcome.tokens()?, [token]);
            stats.record(&outcome);
        }
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let (mut input, mut header, mut rows) = (std::io::stdin().lock(), String::new(), Vec::new());
    let mut totals: BTreeMap<String, Stats> = BTreeMap::new();
    while !input.is_terminal() && input.read_line(&mut header)? > 0 {
        let (name, width, tokens): (String, usize, Vec<u32>) =
            serde_json::from_str(&std::mem::take(&mut header))?;
        rows.resize(width * (tokens.len() - 1), 0f32);
        input.read_exact(bytemuck::cast_slice_mut(&mut rows))?;
        let stats = totals.entry(name).or_default();
        check(&rows, &tokens, f32::from, stats)?;
        check(&rows, &tokens, f16::from_f32, stats)?;
        check(&rows, &tokens, bf16::from_f32, stats)?;
    }
    if totals.is_empty() {
        println!("SKIPPED: no rows came in; run scripts/count-false-alarms");
        return Ok(());
    }
    println!("| Rows | Checked | Flat | Dead | Stale |\n|---|--:|--:|--:|--:|");
    for (name, Stats { rows, flat_rows, dead_rows, stale_rows, .. }) in &totals {
        println!("| {name} | {rows} | {flat_rows} | {dead_rows} | {stale_rows} |");
    }
    match totals.values().any(|stats| stats.corrupted_requests > 0) {
        true => Err("a sound row raised an alarm".into()),
        false => Ok(()),
    }
}

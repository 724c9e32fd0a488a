//! The oracle: samples a row just as docs/sampling.md defines it, with a copy of the row and a full sort.

use std::cmp::Reverse;

use super::picks::{Order, Ties, TopKParams};
use super::row::{Outputs, RowInput, RowWorker, Sampled, Verdict};
use crate::base::TokenId;
use crate::base::arith::gumbel::{Noise, Score};
use crate::base::arith::key::Key;
use crate::base::arith::spread::Spread;
use crate::base::arith::weight::{Softmax, Temperature, draw_point, entropy};
use crate::logits::Row;
use crate::rules::end::Fault;
use crate::rules::filters::{Centre, Filter, Link, Rule, min_p_cut, sigma_cut};
use crate::rules::masks::has_bit;
use crate::rules::params::{DrawMethod, LogprobsMode};

pub(super) struct Reference;

impl RowWorker for Reference {
    fn sample(&mut self, input: &RowInput<'_>, out: Outputs<'_>) -> Sampled {
        let mut judge = |row: Row<'_>| Verdict {
            nan_count: self.count_nans(row),
            has_inf: row.values().any(|value| value == f32::INFINITY),
            flaw: None,
        };
        let verdict = input.raw.map(&mut judge).unwrap_or_default().or(judge(input.row));
        (verdict, verdict.enforce(input.nan_policy).and_then(|()| sample(input, out)))
    }

    fn top_k(&mut self, row: Row<'_>, params: &TopKParams, indices: &mut [i32]) -> usize {
        let mut picks: Vec<(i32, f32)> =
            (0..).zip(row.values()).filter(|(_, value)| !value.is_nan()).collect();
        if params.ties() == Ties::HighestIndex {
            picks.reverse();
        }
        // The sort is stable, and adding zero makes both zeros equal.
        picks.sort_by(|(_, a), (_, b)| (b + 0.0).total_cmp(&(a + 0.0)));
        picks.truncate(params.k());
        if params.order() == Order::AscendingIndex {
            picks.sort_by_key(|&(index, _)| index);
        }
        indices.iter_mut().zip(picks).for_each(|(out, (index, _))| *out = index);
        self.count_nans(row)
    }

    fn count_nans(&mut self, row: Row<'_>) -> usize {
        row.values().filter(|value| value.is_nan()).count()
    }
}

fn sample(input: &RowInput<'_>, out: Outputs<'_>) -> Result<TokenId, Fault> {
    let raw = sound_values(input.raw.unwrap_or(input.row));
    if !raw.iter().any(|value| value.is_finite()) {
        return Err(Fault::NoCandidates);
    }
    let mut kept = ranked(&adjusted(sound_values(input.row), input));
    if kept.is_empty() {
        return Err(Fault::NoCandidates);
    }
    let Filter { temperature, min_p_offset, top_k, top_p, ref chain, draw } = *input.filter;
    let plain = [Some(Rule::MinP(min_p_offset)), top_k.map(Rule::TopK), top_p.map(Rule::TopP)];
    for link in
        chain.iter().copied().chain(plain.into_iter().flatten().map(|rule| Link { rule, temperature }))
    {
        filter(&mut kept, link, input.coin);
    }
    let softmax = Softmax { max: kept[0].value(), temperature };

    let mut by_id = kept.clone();
    by_id.sort_by_key(|key| key.id());
    let score = |key: &&Key| Score::new(**key, temperature.value, Noise::new(input.random).log(key.id()));
    let drawn = match draw {
        DrawMethod::Cumulative => {
            by_id[first_past(&by_id, softmax, draw_point(input.random, total(&kept, softmax)))]
        }
        DrawMethod::Gumbel => *kept.iter().max_by_key(score).unwrap_or(&kept[0]),
    };
    let token = input.scored.unwrap_or(drawn.id());

    let (wanted, Outputs { logprobs, details }) = (input.wanted, out);
    if let Some(max_kept) = wanted.kept {
        if kept.len() > max_kept {
            return Err(Fault::TooManyKept { max_kept });
        }
        details.kept.extend(by_id.iter().map(|key| key.id()));
    }
    if wanted.entropy {
        let keys = ranked(&raw);
        let softmax = Softmax { max: keys[0].value(), temperature: Temperature::ONE };
        let moment = keys.iter().map(|key| softmax.moment(key.value())).sum();
        details.entropy = Some(entropy(total(&keys, softmax), moment));
    }
    if wanted.has_logprobs(wanted.mode) {
        let (keys, temperature) = match wanted.mode {
            LogprobsMode::Raw => (ranked(&raw), Temperature::ONE),
            LogprobsMode::Processed => (kept, softmax.temperature),
        };
        let softmax = Softmax { max: keys[0].value(), temperature };
        let total = total(&keys, softmax);
        let pair = |key: &Key| (key.id(), softmax.logprob(key.value(), total));
        let asked = wanted.token_ids.iter().filter_map(|&id| keys.iter().find(|key| key.id() == id));
        details.token_logprobs.extend(asked.map(pair));
        if let Some(top) = wanted.top {
            logprobs.rank = 1 + keys.iter().take_while(|key| key.id() != token).count();
            let value = keys.get(logprobs.rank - 1).map_or(f32::NEG_INFINITY, |key| key.value());
            logprobs.logprob = softmax.logprob(value, total);
            logprobs.top = keys.iter().take(top).map(pair).collect();
        }
    }
    Ok(token)
}

/// Applies one filter to the ranked tokens that are `left`.
fn filter(left: &mut Vec<Key>, Link { rule, temperature }: Link, coin: u32) {
    let (max, values) = (left[0].value(), left.iter().map(|key| key.value()));
    let softmax = Softmax { max, temperature };
    let whole = || total(left, softmax);
    match rule {
        Rule::MinP(offset) => left.retain(|&key| key >= min_p_cut(max, offset)),
        Rule::TopK(k) => left.truncate(k),
        Rule::TopP(share) => left.truncate(first_past(left, softmax, share.of(whole()) - 1) + 1),
        Rule::TopNSigma(deviations) => {
            let cut = sigma_cut(max, deviations, &Spread::of(max, values));
            left.retain(|&key| key >= cut);
        }
        Rule::Typical(share) => {
            let whole = whole();
            let centre = Centre::new(softmax, whole, values.map(|value| softmax.moment(value)).sum());
            left.sort_unstable_by_key(|&key| Reverse(centre.order(key)));
            left.truncate(first_past(left, softmax, share.of(whole) - 1) + 1);
            left.sort_unstable_by_key(|&key| Reverse(key));
        }
        Rule::Xtc { chance, threshold } => {
            let need = threshold.map_or(0, |share| share.of(whole()));
            let last = left.iter().rposition(|key| softmax.weight(key.value()) >= need);
            left.drain(..last.filter(|_| u64::from(coin) < chance).unwrap_or(0));
        }
    }
}

/// With -inf for NaN and +inf.
fn sound_values(row: Row<'_>) -> Vec<f32> {
    row.values().map(|x| if x.is_finite() { x } else { f32::NEG_INFINITY }).collect()
}

/// After masks, penalties and edits.
fn adjusted(mut values: Vec<f32>, input: &RowInput<'_>) -> Vec<f32> {
    for (id, value) in (0..).zip(&mut values) {
        if [input.masks.grammar, input.masks.allowed].into_iter().flatten().any(|set| !has_bit(set, id)) {
            *value = f32::NEG_INFINITY;
        }
    }
    for &id in input.masks.banned {
        values[id as usize] = f32::NEG_INFINITY;
    }
    if let Some(penalties) = input.penalties {
        for token in penalties.tokens() {
            values[token.id as usize] = penalties.apply(token, values[token.id as usize]);
        }
    }
    for edit in input.edits {
        values[edit.token as usize] = edit.apply(values[edit.token as usize]);
    }
    values
}

/// The finite values, best first.
fn ranked(values: &[f32]) -> Vec<Key> {
    let mut keys: Vec<Key> =
        (0..).zip(values).filter(|(_, x)| x.is_finite()).map(|(id, &x)| Key::new(x, id)).collect();
    keys.sort_unstable_by(|a, b| b.cmp(a));
    keys
}

fn total(keys: &[Key], softmax: Softmax) -> u64 {
    keys.iter().map(|key| softmax.weight(key.value())).sum()
}

/// The index of the first key at which the running sum of weights exceeds `point`.
fn first_past(keys: &[Key], softmax: Softmax, point: u64) -> usize {
    let sums = keys.iter().scan(0, |sum, key| {
        *sum += softmax.weight(key.value());
        Some(*sum)
    });
    sums.take_while(|&sum| sum <= point).count()
}

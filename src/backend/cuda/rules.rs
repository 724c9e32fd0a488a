//! A request's filters, thinking phase and repeats, in the form that the kernels read.

use super::layout::Image;
use super::word_lists::Words;
use crate::base::limits::{MAX_FORCED_TOKENS, MAX_RUN_LENGTH};
use crate::cuda::sys;
use crate::rules::config::SamplerConfig;
use crate::rules::filters::{Filter, Link, Rule};
use crate::rules::matches::find_matches;
use crate::rules::params::{DrawMethod, LogprobsMode};
use crate::rules::repeats::Repeats;
use crate::rules::request::Request;
use crate::rules::wanted::Wanted;

const _: () = assert!(MAX_RUN_LENGTH <= sys::LOGITGUARD_MAX_PATTERN as usize);
const _: () = assert!(MAX_FORCED_TOKENS <= sys::LOGITGUARD_MAX_FORCED as usize);

/// A count in 32 bits. No history is as long as the greatest.
pub(super) fn capped(count: usize) -> u32 {
    count.try_into().unwrap_or(sys::LOGITGUARD_NONE)
}

pub(super) fn filter(filter: &Filter, wanted: &Wanted<'_>, image: &mut Image) -> sys::logitguard_filter {
    let draw = match filter.draw {
        DrawMethod::Cumulative => sys::LOGITGUARD_DRAW_CUMULATIVE,
        _ if wanted.kept.is_some() || wanted.has_logprobs(LogprobsMode::Processed) => {
            sys::LOGITGUARD_DRAW_GUMBEL
        }
        _ => sys::LOGITGUARD_DRAW_GUMBEL_ALONE,
    };
    let (mut chain, mut top_k, mut top_p) = (&filter.chain[..], filter.top_k, filter.top_p);
    // Behind links that only set a least logit, top_k and top_p can take their usual, shorter way.
    let floors =
        chain.iter().take_while(|link| matches!(link.rule, Rule::MinP(_) | Rule::TopNSigma(_))).count();
    match chain[floors..] {
        [Link { rule: Rule::TopK(k), .. }] => (chain, top_k) = (&chain[..floors], Some(k)),
        [Link { rule: Rule::TopK(k), .. }, Link { rule: Rule::TopP(share), temperature }]
            if temperature.value == filter.temperature.value =>
        {
            (chain, top_k, top_p) = (&chain[..floors], Some(k), Some(share));
        }
        _ => (),
    }
    let needs_sums = match chain.first().map(|link| link.rule) {
        None => top_k.is_none() && (top_p.is_some() || draw != sys::LOGITGUARD_DRAW_GUMBEL_ALONE),
        Some(Rule::MinP(_) | Rule::TopK(_)) => false,
        Some(Rule::TopP(_) | Rule::TopNSigma(_) | Rule::Typical(_) | Rule::Xtc { .. }) => true,
    };
    sys::logitguard_filter {
        share: top_p.map_or(0, |share| share.0),
        chain: image.list(&Vec::from_iter(chain.iter().map(link))),
        temperature: filter.temperature.value,
        scale: filter.temperature.scale,
        reach: filter.temperature.reach,
        min_p_offset: filter.min_p_offset,
        top_k: top_k.unwrap_or(0) as u32,
        has_top_p: top_p.is_some().into(),
        needs_sums: needs_sums.into(),
        draw,
    }
}

fn link(&Link { rule, temperature }: &Link) -> sys::logitguard_link {
    let (rule, amount, number, chance) = match rule {
        Rule::MinP(offset) => (sys::LOGITGUARD_RULE_MIN_P, 0, offset, 0),
        Rule::TopK(k) => (sys::LOGITGUARD_RULE_TOP_K, k as u64, 0.0, 0),
        Rule::TopP(share) => (sys::LOGITGUARD_RULE_TOP_P, share.0, 0.0, 0),
        Rule::TopNSigma(deviations) => (sys::LOGITGUARD_RULE_TOP_N_SIGMA, 0, deviations, 0),
        Rule::Typical(share) => (sys::LOGITGUARD_RULE_TYPICAL, share.0, 0.0, 0),
        // An amount of 0 stands for no threshold. One of 1 needs the same weight as a share of 0 does.
        Rule::Xtc { chance, threshold } => {
            (sys::LOGITGUARD_RULE_XTC, threshold.map_or(0, |it| it.0.max(1)), 0.0, chance)
        }
    };
    sys::logitguard_link { amount, chance, scale: temperature.scale, reach: temperature.reach, number, rule }
}

pub(super) fn thinking(
    request: &Request,
    config: &SamplerConfig,
    image: &mut Image,
) -> Option<sys::logitguard_thinking> {
    let (thinking, markers) = (request.thinking.as_ref()?, config.thinking_markers()?);
    Some(sys::logitguard_thinking {
        filter: filter(&thinking.filter, &Wanted::new(&request.state.params, config), image),
        start: image.list(markers.start()),
        end: image.list(markers.end()),
        forced_end: image.list(markers.forced_end()),
        budget: thinking.budget.map_or(sys::LOGITGUARD_NONE, capped),
        ends_loops: thinking.ends_loops.into(),
        block_start: thinking.block_start().map_or(sys::LOGITGUARD_NONE, capped),
        loop_end: thinking.loop_end.map_or(0, capped),
    })
}

/// Writes the request's repeats, if it has any, with room for the matches of a history of `capacity` tokens.
pub(super) fn repeats(
    request: &Request,
    lists: Words,
    capacity: usize,
    image: &mut Image,
) -> sys::logitguard_list {
    let Some(repeats) = request.repeats else { return sys::logitguard_list::default() };
    let (params, tokens) = (&request.state.params, &request.state.tokens);
    let reach = Repeats::reach(params);
    let mut matches = vec![0; reach.min(capacity)];
    find_matches(&tokens[tokens.len().saturating_sub(reach)..], &mut matches, |_, _| {});
    let rules = sys::logitguard_repeats {
        single_breakers: lists.single_breakers,
        longer_breakers: lists.longer_breakers,
        matches: image.list(&matches),
        multiplier: params.dry_multiplier(),
        base: params.dry_base(),
        allowed_length: capped(params.dry_allowed_length()),
        dry_window: capped(repeats.dry_window),
        ngram_size: capped(repeats.ngram_size),
        counted: capped(tokens.len()),
        break_end: capped(repeats.break_end),
    };
    let list = image.list(&[rules]);
    // The count of finished rows.
    image.0.push(0);
    list
}

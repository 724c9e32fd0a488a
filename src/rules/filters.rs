//! The temperature and the filters, in the form that backends use.
//!
//! Every filter keeps one unbroken *band* of the ranking. Most move only its lower end; `typical_p` and XTC can
//! also drop the best tokens. Each sees only what the filters before it have left, with weights that are relative
//! to the best token of those.
//!
//! Most requests ask for no more than `min_p`, `top_k` and `top_p`, in that order, and backends do those three at
//! once. Any other request has a *chain*, whose links are applied one by one.

use std::cmp::Reverse;

use super::params::{DrawMethod, FilterName, SamplingParams};
use crate::base::arith::key::Key;
use crate::base::arith::log::ln;
use crate::base::arith::spread::Spread;
use crate::base::arith::weight::{Share, Softmax, Temperature};

/// Temperatures below this take the best token.
const GREEDY_BELOW: f32 = 1e-6;

#[derive(Clone, Debug)]
pub(crate) struct Filter {
    /// That of the draw.
    pub temperature: Temperature,
    /// `T * ln(min_p)`, or -inf.
    pub min_p_offset: f32,
    /// Greedy sampling is a `top_k` of 1.
    pub top_k: Option<usize>,
    pub top_p: Option<Share>,
    /// If it has any link, the three above are off.
    pub chain: Vec<Link>,
    pub draw: DrawMethod,
}

/// A filter, and the temperature that it sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub rule: Rule,
    pub temperature: Temperature,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// `T * ln(min_p)`.
    MinP(f32),
    TopK(usize),
    TopP(Share),
    TopNSigma(f32),
    Typical(Share),
    /// It acts if the coin is below `chance`. A `threshold` of 0 is `None`.
    Xtc {
        chance: u64,
        threshold: Option<Share>,
    },
}

pub(crate) static GREEDY: Filter = Filter {
    temperature: Temperature::ONE,
    min_p_offset: f32::NEG_INFINITY,
    top_k: Some(1),
    top_p: None,
    chain: Vec::new(),
    draw: DrawMethod::Cumulative,
};

impl Filter {
    pub fn new(params: &SamplingParams, vocab_size: usize) -> Self {
        let (mut temperature, mut chain) = (Temperature::ONE, Vec::new());
        for &name in params.samplers() {
            if name == FilterName::Temperature && params.temperature() < GREEDY_BELOW {
                // Only a filter that drops the best token can change which one is taken.
                chain.truncate(chain.iter().rposition(Link::may_drop_best).map_or(0, |last| last + 1));
                chain.push(Link { rule: Rule::TopK(1), temperature });
                break;
            }
            if name == FilterName::Temperature {
                temperature = Temperature::new(params.temperature());
            }
            chain.extend(
                Rule::new(name, params, temperature, vocab_size).map(|rule| Link { rule, temperature }),
            );
        }

        let unfiltered = || Self { temperature, top_k: None, draw: params.draw(), ..GREEDY.clone() };
        let (mut plain, mut links) = (unfiltered(), &chain[..]);
        if let [Link { rule: Rule::MinP(offset), .. }, rest @ ..] = links {
            (plain.min_p_offset, links) = (*offset, rest);
        }
        if let [Link { rule: Rule::TopK(k), .. }, rest @ ..] = links {
            (plain.top_k, links) = (Some(*k), rest);
        }
        match links {
            [] => plain,
            [Link { rule: Rule::TopP(share), temperature: seen }] if seen.value == temperature.value => {
                Self { top_p: Some(*share), ..plain }
            }
            _ => Self { chain, ..unfiltered() },
        }
    }

    /// The cut of `min_p` in a row whose maximum is `max`.
    #[inline(always)]
    pub fn floor(&self, max: f32) -> Key {
        min_p_cut(max, self.min_p_offset)
    }
}

impl Link {
    pub fn may_drop_best(&self) -> bool {
        match self.rule {
            Rule::Typical(_) | Rule::Xtc { .. } => true,
            Rule::MinP(_) | Rule::TopK(_) | Rule::TopP(_) | Rule::TopNSigma(_) => false,
        }
    }
}

impl Rule {
    /// `None` if `name` is off, or is no filter.
    fn new(
        name: FilterName,
        params: &SamplingParams,
        temperature: Temperature,
        vocab_size: usize,
    ) -> Option<Self> {
        let share = |p: f32| (p < 1.0).then(|| Share::new(p));
        match name {
            FilterName::Penalties | FilterName::Dry | FilterName::Temperature => None,
            FilterName::MinP => {
                (params.min_p() > 0.0).then(|| Self::MinP(temperature.value * ln(params.min_p())))
            }
            FilterName::TopK => {
                usize::try_from(params.top_k()).ok().filter(|k| (1..vocab_size).contains(k)).map(Self::TopK)
            }
            FilterName::TopP => share(params.top_p()).map(Self::TopP),
            FilterName::TopNSigma => {
                (params.top_n_sigma() > 0.0).then(|| Self::TopNSigma(params.top_n_sigma()))
            }
            FilterName::TypicalP => share(params.typical_p()).map(Self::Typical),
            FilterName::Xtc => {
                let (probability, threshold) = (params.xtc_probability(), params.xtc_threshold());
                // No two tokens have more than half.
                (probability > 0.0 && threshold <= 0.5).then(|| Self::Xtc {
                    chance: (probability * (1u64 << 32) as f32) as u64,
                    threshold: (threshold > 0.0).then(|| Share::new(threshold)),
                })
            }
        }
    }
}

/// `min_p` needs no softmax: a token is at least `min_p` times as likely as the best just when its logit is at
/// least `max + T * ln(min_p)`. The cut never keeps -inf.
#[inline(always)]
pub(crate) fn min_p_cut(max: f32, offset: f32) -> Key {
    Key::floor(max + offset).max(Key::FINITE)
}

/// The cut of `top_n_sigma`. A temperature would scale both sides alike, so it plays no part.
pub(crate) fn sigma_cut(max: f32, deviations: f32, spread: &Spread) -> Key {
    Key::floor((-deviations).mul_add(spread.deviation(), max)).max(Key::FINITE)
}

/// The logit whose surprisal equals the entropy, from which `typical_p` grows its band outward. It lies below the
/// maximum by the mean distance of a drawn token.
#[derive(Clone, Copy)]
pub(crate) struct Centre {
    max: f32,
    distance: f32,
}

impl Centre {
    /// From the sums of the weights and of the [moments](Softmax::moment) of what is left.
    pub fn new(softmax: Softmax, total: u64, moment: u64) -> Self {
        Self { max: softmax.max, distance: moment as f32 / total as f32 / softmax.temperature.scale }
    }

    #[inline(always)]
    fn offset(self, value: f32) -> f32 {
        value - self.max + self.distance
    }

    /// The greater comes first: the nearer to the centre, then the side above it, then outward along the ranking.
    #[inline(always)]
    pub fn order(self, key: Key) -> (Reverse<u32>, Option<Reverse<Key>>, Key) {
        let offset = self.offset(key.value());
        (Reverse(offset.abs().to_bits()), (offset > 0.0).then_some(Reverse(key)), key)
    }

    /// A cut that keeps every token that is no further from the centre than one from `low` up. It allows for rounding.
    pub fn cut_around(self, low: f32) -> Key {
        let radius = self.distance.max(-self.offset(low));
        Key::floor((self.max - (self.distance + radius) * 1.001).next_down()).max(Key::FINITE)
    }
}

//! Temperature, `min_p`, `top_k` and `top_p`, in the form that backends use.
//!
//! `min_p` needs no softmax: a token is at least `min_p` times as likely as the best just when its logit is
//! at least `max + T * ln(min_p)`.

use super::params::SamplingParams;
use crate::base::arith::key::Key;
use crate::base::arith::log::ln;
use crate::base::arith::weight::{Share, Temperature};

/// Temperatures below this take the best token.
const GREEDY_BELOW: f32 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    pub temperature: Temperature,
    /// `T * ln(min_p)`, or -inf.
    pub min_p_offset: f32,
    /// Greedy sampling is a `top_k` of 1.
    pub top_k: Option<usize>,
    pub top_p: Option<Share>,
}

impl Filter {
    pub const GREEDY: Self =
        Self { temperature: Temperature::ONE, min_p_offset: f32::NEG_INFINITY, top_k: Some(1), top_p: None };

    pub fn new(params: &SamplingParams, vocab_size: usize) -> Self {
        let (temperature, min_p) = (params.temperature(), params.min_p());
        if temperature < GREEDY_BELOW {
            return Self::GREEDY;
        }
        Self {
            temperature: Temperature::new(temperature),
            min_p_offset: if min_p > 0.0 { temperature * ln(min_p) } else { f32::NEG_INFINITY },
            top_k: usize::try_from(params.top_k()).ok().filter(|k| (1..vocab_size).contains(k)),
            top_p: (params.top_p() < 1.0).then(|| Share::new(params.top_p())),
        }
    }

    /// The cut of `min_p` in a row whose maximum is `max`. It never keeps -inf.
    #[inline(always)]
    pub fn floor(&self, max: f32) -> Key {
        Key::floor(max + self.min_p_offset).max(Key::FINITE)
    }
}

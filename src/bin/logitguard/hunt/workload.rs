//! The load's requests. Ragged lengths keep the server's batch changing shape, which is what brings
//! out faults in padding, graph buckets and recycled cache blocks.

use std::ops::RangeInclusive;

use serde::Serialize;

use crate::splitmix::Rng;

const PROMPT_WORDS: RangeInclusive<usize> = 3..=210;
const MAX_TOKENS: RangeInclusive<usize> = 16..=160;

const OPENINGS: [&str; 6] = ["Describe", "Explain", "Discuss", "Summarise", "Continue", "Compare"];
#[rustfmt::skip]
const WORDS: [&str; 48] = [
    "river", "engine", "winter", "market", "signal", "garden", "theory", "harbour", "copper", "letter",
    "forest", "number", "bridge", "animal", "music", "planet", "kitchen", "history", "window", "island",
    "quiet", "ancient", "bright", "heavy", "narrow", "simple", "distant", "careful", "green", "sudden",
    "builds", "carries", "follows", "measures", "opens", "changes", "remembers", "crosses", "the", "a",
    "under", "with", "before", "and", "every", "1987", "café", "海",
];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Request {
    pub index: u64,
    pub prompt_words: usize,
    pub max_tokens: usize,
    pub seed: u32,
    pub prompt: String,
}

impl Request {
    /// Depends on the seed and the index alone, so timing does not change what is sent.
    pub fn new(seed: u64, index: u64) -> Self {
        let random = &mut Rng(Rng(seed).word() ^ index);
        let (prompt_words, max_tokens) = (within(random, PROMPT_WORDS), within(random, MAX_TOKENS));
        let mut pick = |words: &[&'static str]| words[within(random, 0..=words.len() - 1)];
        let mut words = vec![pick(&OPENINGS)];
        words.resize_with(prompt_words, || pick(&WORDS));
        // 31 bits fit every server's type for a seed.
        Self { index, prompt_words, max_tokens, seed: (random.word() >> 33) as u32, prompt: words.join(" ") }
    }
}

fn within(random: &mut Rng, range: RangeInclusive<usize>) -> usize {
    range.start() + (random.word() >> 32) as usize % (range.end() - range.start() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_span_their_ranges() {
        let requests: Vec<_> = (0..4000).map(|index| Request::new(0, index)).collect();
        let span = |of: fn(&Request) -> usize| {
            requests.iter().map(of).min().unwrap()..=requests.iter().map(of).max().unwrap()
        };
        assert_eq!(span(|request| request.prompt.split(' ').count()), 3..=210);
        assert_eq!(span(|request| request.max_tokens), 16..=160);
    }

    #[test]
    fn the_seed_decides_the_requests() {
        assert_eq!(Request::new(1, 5), Request::new(1, 5));
        assert_ne!(Request::new(1, 5), Request::new(2, 5));
    }
}

//! DRY, n-grams and the penalties' window, against their definitions written out plainly.

use logitguard::text::Vocabulary;
use logitguard::{Backend, Fault, RequestState, Sampler, SamplerConfig, SamplingParams, TokenId};
use proptest::prelude::*;

use crate::common::{Rng, RowKind};
use crate::scenes::with_repeats;
use crate::support::{NEVER, Seen, cases, generate, invalid_field, list_kept, listing, run_one, samplers};

const WIDTH: usize = 7;

fn last(tokens: &[TokenId], count: i64) -> &[TokenId] {
    &tokens[tokens.len().saturating_sub(count.try_into().unwrap_or(usize::MAX))..]
}

/// The longest end of `tokens` that also stands earlier in them, just before `token`.
fn repetition(tokens: &[TokenId], token: TokenId) -> Option<usize> {
    let common =
        |at: usize| tokens[..at].iter().rev().zip(tokens.iter().rev()).take_while(|(a, b)| a == b).count();
    (0..tokens.len()).filter(|&at| tokens[at] == token).map(common).max()
}

fn adjusted(state: &RequestState, token: TokenId, mut logit: f32) -> f32 {
    let (params, tokens) = (state.params(), state.tokens());
    if last(tokens, params.repeat_last_n()).contains(&token) {
        logit = if logit > 0.0 {
            logit / params.repetition_penalty()
        } else {
            logit * params.repetition_penalty()
        };
    }
    let copies = last(state.output(), params.repeat_last_n()).iter().filter(|&&id| id == token).count();
    if copies > 0 {
        logit = logit - copies as f32 * params.frequency_penalty() - params.presence_penalty();
    }
    let size = params.no_repeat_ngram_size();
    if size > 0 && repetition(tokens, token).is_some_and(|length| length + 1 >= size) {
        return NEVER;
    }
    let breakers = params.dry_sequence_breakers().unwrap();
    let breaks_at = |end: usize| breakers.iter().any(|word| tokens[..end].ends_with(word));
    let since_break = (0..=tokens.len()).rev().take_while(|&end| !breaks_at(end)).count();
    let length = repetition(last(tokens, params.dry_penalty_last_n()), token).map(|it| it.min(since_break));
    match length.and_then(|length| length.checked_sub(params.dry_allowed_length())) {
        Some(excess) if params.dry_multiplier() > 0.0 && !breakers.contains(&vec![token]) => (logit
            - (params.dry_multiplier() * params.dry_base().powi(excess as i32)).min(f32::MAX))
        .max(f32::MIN),
        _ => logit,
    }
}

/// Stretches of it are copies of earlier ones.
fn repetitive(len: usize, rng: &mut Rng) -> Vec<TokenId> {
    let mut tokens = vec![];
    while tokens.len() < len {
        tokens.push(rng.below(WIDTH - 1) as TokenId);
        let distance = 1 + rng.below(tokens.len());
        (0..rng.pick(&[0, 1, 3, 20, 150])).for_each(|_| tokens.push(tokens[tokens.len() - distance]));
    }
    tokens[..len].to_vec()
}

proptest! {
    #![proptest_config(cases(600))]

    #[test]
    fn each_rule_changes_the_row_as_its_definition_says(seed: u64) {
        let rng = &mut Rng(seed);
        let plain = list_kept(SamplingParams::new().with_seed(seed).with_temperature(4.0), WIDTH);
        let params = plain.clone().with_repetition_penalty(2.0).with_frequency_penalty(0.125).with_presence_penalty(-0.5);
        let params = with_repeats(params, &[0, 1, 2], rng);
        let history = repetitive(rng.pick(&[0, 1, 4, 15, 70, 700]), rng);
        let (prompt, output) = history.split_at(rng.below(history.len() + 1));
        let mut oracle = Sampler::new(Backend::Reference, listing(WIDTH)).unwrap();
        for mut sampler in samplers(listing(WIDTH)) {
            let slot = sampler.resume(&RequestState::new(params.clone(), prompt).with_output(output)).unwrap();
            for step in 0..5 {
                let (row, state) = (RowKind::TenValued.row(WIDTH, seed ^ step), sampler.state(slot).unwrap().clone());
                let by_hand = Vec::from_iter((0..).zip(&row).map(|(id, &logit)| adjusted(&state, id, logit)));
                let twin = oracle.resume(&RequestState::new(plain.clone(), prompt).with_output(state.output())).unwrap();
                let expected = Seen::from(&run_one(&mut oracle, twin, &by_hand, None));
                prop_assert_eq!(&Seen::from(&run_one(&mut sampler, slot, &row, None)), &expected, "{:?}", state);
                if expected.end.is_some() {
                    break;
                }
            }
        }
    }
}

/// Comparing each distance afresh would take 2^33 steps for each token. The benchmarks have the times.
#[test]
fn one_token_repeated_131072_times_saturates_dry_and_bans_its_ngram() {
    let history = vec![1; 1 << 17];
    let dry = SamplingParams::greedy().with_dry_multiplier(1e-30).with_dry_penalty_last_n(-1);
    let ngrams = |size| SamplingParams::greedy().with_no_repeat_ngram_size(size);
    for mut sampler in samplers(SamplerConfig::new(2)) {
        for (params, tokens) in
            [(dry.clone(), [0, 1]), (ngrams(1 << 17), [0, 1]), (ngrams((1 << 17) + 1), [1, 0])]
        {
            let slot = sampler.admit(&params, &history).unwrap();
            assert_eq!(generate(&mut sampler, slot, &[0.0, 1e30], 2), tokens);
        }
    }
}

#[test]
fn ngrams_that_ban_every_token_are_a_fault() {
    for mut sampler in samplers(SamplerConfig::new(2)) {
        let slot = sampler.admit(&SamplingParams::new().with_no_repeat_ngram_size(1), &[0, 1]).unwrap();
        assert_eq!(run_one(&mut sampler, slot, &[0.0; 2], None).tokens(), Err(Fault::NoCandidates));
    }
}

#[test]
fn a_breaker_text_stands_for_the_tokens_that_hold_it_and_for_its_spellings() {
    let vocabulary = Vocabulary::new(["U", "ser", " U", ":", "User:\n", "s", "User", "er:"]);
    let dry = SamplingParams::new().with_dry_multiplier(1.0);
    let params = dry.clone().with_dry_sequence_breakers([[5, 5]]).with_dry_breaker_texts(["User:"]);
    let resolved = vocabulary.resolve_breakers(params.clone(), 8).unwrap();
    let expected = [vec![5, 5], vec![4], vec![0, 1, 3], vec![2, 1, 3], vec![6, 3]];
    assert_eq!(resolved.dry_sequence_breakers(), Some(&expected[..]));
    let none = dry.clone().with_dry_breaker_texts([""; 0]);
    assert_eq!(vocabulary.resolve_breakers(none, 8).unwrap().dry_sequence_breakers(), Some(&[][..]));
    for texts in [vec![String::new()], vec!["a".repeat(61)], vec!["a".into(); 129]] {
        let refused = vocabulary.resolve_breakers(dry.clone().with_dry_breaker_texts(texts), 8);
        assert_eq!(invalid_field(refused), "dry_sequence_breakers");
    }
    // A sampler has no texts, and must not ignore them.
    for mut sampler in samplers(SamplerConfig::new(8)) {
        assert_eq!(invalid_field(sampler.admit(&params, &[])), "dry_sequence_breakers");
        sampler.admit(&resolved, &[]).unwrap();
    }
}

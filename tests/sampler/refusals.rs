//! Each parameter and setting is taken at its limit, and refused by name past it.

use logitguard::limits::*;
use logitguard::{
    DegenerateTokens, Error, RepetitionDetection, RequestState, Sampler, SamplerConfig, SamplingParams,
    StopWord, TokenId,
};

use crate::common::BACKENDS;
use crate::support::{first, invalid_field, samplers};

const WIDTH: usize = 5000;
const LAST: TokenId = WIDTH as TokenId - 1;

fn new() -> SamplingParams {
    SamplingParams::new()
}

fn breaking(words: Vec<Vec<TokenId>>) -> SamplingParams {
    new().with_dry_multiplier(1.0).with_dry_sequence_breakers(words)
}

/// What is taken must also sample, and what is refused must take no slot.
#[track_caller]
fn assert_limit<T: std::fmt::Debug>(
    field: &str,
    with: impl Fn(&T) -> SamplingParams,
    taken: &[T],
    refused: &[T],
) {
    for mut sampler in samplers(SamplerConfig::new(WIDTH).with_max_slots(1)) {
        for value in refused {
            assert_eq!(invalid_field(sampler.admit(&with(value), &[])), field, "{value:?}");
            assert_eq!(invalid_field(sampler.resume(&RequestState::new(with(value), &[]))), field);
            assert_eq!(invalid_field(with(value).validate(sampler.config())), field);
        }
        for value in taken {
            assert_eq!(first(&mut sampler, &with(value), &[1.0; WIDTH]).tokens().map(<[_]>::len), Ok(1));
        }
    }
}

#[test]
fn numbers_are_refused_just_past_their_range_and_when_not_finite() {
    type Setter = fn(SamplingParams, f32) -> SamplingParams;
    let ranges: [(&str, Setter, f32, f32); 11] = [
        ("typical_p", SamplingParams::with_typical_p, 0.0, 1.0),
        ("xtc_probability", SamplingParams::with_xtc_probability, 0.0, 1.0),
        ("xtc_threshold", SamplingParams::with_xtc_threshold, 0.0, 1.0),
        ("dry_multiplier", SamplingParams::with_dry_multiplier, 0.0, f32::MAX),
        ("dry_base", SamplingParams::with_dry_base, 1.0, f32::MAX),
        ("temperature", SamplingParams::with_temperature, 0.0, 1e6),
        ("top_p", SamplingParams::with_top_p, 0.0, 1.0),
        ("min_p", SamplingParams::with_min_p, 0.0, 1.0),
        ("repetition_penalty", SamplingParams::with_repetition_penalty, 1e-45, f32::MAX),
        ("frequency_penalty", SamplingParams::with_frequency_penalty, -2.0, 2.0),
        ("presence_penalty", SamplingParams::with_presence_penalty, -2.0, 2.0),
    ];
    for (field, set, low, high) in ranges {
        let refused = [low.next_down(), high.next_up(), f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let taken = [low, high, if low == 0.0 { -0.0 } else { 1.0 }];
        assert_limit(field, |&value| set(new(), value), &taken, &refused);
    }
    let (taken, refused) = ([100.0, -1e9, f32::NEG_INFINITY], [100f32.next_up(), f32::NAN, f32::INFINITY]);
    assert_limit("logit_bias", |&bias| new().with_logit_bias([(0, 1.0), (1, bias)]), &taken, &refused);
    let (taken, refused) = ([-1.0, 0.0, f32::MAX], [-0.5, -2.0, f32::NAN, f32::INFINITY]);
    assert_limit("top_n_sigma", |&n| new().with_top_n_sigma(n), &taken, &refused);
}

#[test]
fn an_order_is_refused_with_a_name_twice_or_a_penalty_behind_a_filter() {
    use logitguard::FilterName::*;
    let taken = [vec![], vec![Dry, Penalties, Xtc, Temperature]];
    let refused = [vec![TopK, TopP, TopK], vec![Dry, Dry], vec![TopK, Penalties]];
    assert_limit("samplers", |order| new().with_samplers(order.clone()), &taken, &refused);
}

#[test]
fn counts_are_refused_just_past_their_range() {
    assert_limit("top_k", |&k| new().with_top_k(k), &[-1, 0, 1, i64::MAX], &[-2, i64::MIN]);
    let (dry, taken, refused) = (|| new().with_dry_multiplier(1.0), [-1, 0, i64::MAX], [-2, i64::MIN]);
    assert_limit(
        "repeat_last_n",
        |&n| new().with_presence_penalty(1.0).with_repeat_last_n(n),
        &taken,
        &refused,
    );
    assert_limit("dry_penalty_last_n", |&n| dry().with_dry_penalty_last_n(n), &taken, &refused);
    assert_limit("thinking_token_budget", |&n| new().with_thinking_token_budget(n), &[-1], &[-2, 0]);
    let (taken, refused) = ([0, MAX_SEQ_LEN], [MAX_SEQ_LEN + 1, usize::MAX]);
    assert_limit("dry_allowed_length", |&n| dry().with_dry_allowed_length(n), &taken, &refused);
    assert_limit("no_repeat_ngram_size", |&n| new().with_no_repeat_ngram_size(n), &taken, &refused);
    assert_limit("logprobs", |&n| new().with_logprobs(n), &[0, 20], &[21, usize::MAX]);
    assert_limit("max_tokens", |&n| new().with_max_tokens(n), &[1, usize::MAX], &[0]);
    assert_limit("min_tokens", |&n| new().with_max_tokens(5).with_min_tokens(n), &[5], &[6, usize::MAX]);

    let detect = |sizes, count| new().with_repetition_detection(RepetitionDetection::new(sizes, count));
    let (most, past) = (MAX_RUN_LENGTH, [MAX_RUN_LENGTH + 1, usize::MAX]);
    assert_limit("repetition_detection.max_pattern_size", |&n| detect(0..=n, 2), &[0, most], &past);
    assert_limit("repetition_detection.min_pattern_size", |&n| detect(n..=3, 2), &[0, 3], &[4]);
    assert_limit("repetition_detection.min_count", |&n| detect(1..=3, n), &[2, most], &[0, 1, most + 1]);
}

#[test]
fn an_id_past_the_vocabulary_is_refused_in_every_list() {
    let (taken, refused) = (&[LAST], &[LAST + 1, TokenId::MAX]);
    assert_limit("logit_bias", |&id| new().with_logit_bias([(id, 1.0)]), taken, refused);
    assert_limit("allowed_token_ids", |&id| new().with_allowed_token_ids([0, id]), taken, refused);
    assert_limit("dry_sequence_breakers", |&id| breaking(vec![vec![id]]), taken, refused);
    assert_limit("bad_words", |&id| new().with_bad_words([[id, 0]]), taken, refused);
    assert_limit("stop_token_ids", |&id| new().with_stop_token_ids([id]).with_min_tokens(1), taken, refused);
    assert_limit("stop_words", |&id| new().with_stop_words([StopWord::spanning([0, id])]), taken, refused);
}

#[test]
fn lists_are_refused_one_entry_past_their_limit() {
    let check = |field, limit: usize, may_be_empty: bool, with: fn(usize) -> SamplingParams| {
        let refused = [limit + 1, 0];
        assert_limit(field, |&len| with(len), &[limit], &refused[..if may_be_empty { 1 } else { 2 }]);
    };
    check("logit_bias", MAX_LOGIT_BIASES, true, |len| new().with_logit_bias((0..).zip(vec![1.0; len])));
    check("allowed_token_ids", MAX_VOCAB_SIZE, false, |len| new().with_allowed_token_ids(vec![0; len]));
    check("stop_token_ids", MAX_STOP_IDS, true, |len| new().with_stop_token_ids(vec![0; len]));
    check("dry_sequence_breakers", MAX_BREAKERS, true, |len| breaking(vec![vec![0]; len]));
    check("dry_sequence_breakers", MAX_MARKER_TOKENS, false, |len| breaking(vec![vec![0; len]]));
    check("bad_words", MAX_WORDS, true, |len| new().with_bad_words(vec![[0]; len]));
    check("bad_words", MAX_WORD_TOKENS, false, |len| new().with_bad_words([vec![0; len]]));
    check("stop_words", MAX_WORDS, true, |len| new().with_stop_words(vec![StopWord::spanning([0]); len]));
    check("stop_words", MAX_WORD_TOKENS, false, |len| {
        new().with_stop_words([StopWord::spanning(vec![0; len])])
    });
}

#[test]
fn a_message_gives_the_field_the_value_and_the_limit() {
    let message = |params: SamplingParams| params.validate(&SamplerConfig::new(10)).unwrap_err().to_string();
    assert_eq!(message(new().with_top_p(1.5)), "invalid top_p: got 1.5, expected a number from 0 to 1");
    assert_eq!(
        message(new().with_stop_token_ids([12])),
        "invalid stop_token_ids: got token id 12, expected an id below the vocabulary size 10"
    );
}

#[test]
fn a_history_must_fit_the_vocabulary_and_the_context() {
    for mut sampler in samplers(SamplerConfig::new(2).with_max_seq_len(4)) {
        sampler.admit(&new(), &[1; 3]).unwrap();
        let refused = sampler.admit(&new(), &[1; 4]);
        assert!(matches!(refused, Err(Error::PromptTooLong { tokens: 4, max_seq_len: 4, .. })));
        assert_eq!(invalid_field(sampler.admit(&new(), &[2])), "prompt");
        let state = RequestState::new(new(), &[0]);
        assert_eq!(invalid_field(sampler.resume(&state.clone().with_output(&[2]))), "output");
        assert_eq!(invalid_field(sampler.resume(&state.with_output(&[1; 4]))), "history");
    }
}

#[test]
fn settings_are_refused_just_past_their_range() {
    let config = || SamplerConfig::new(4);
    let declare = |id| config().with_degenerate_tokens(DegenerateTokens::new([id]).unwrap());
    let at_limits = SamplerConfig::new(MAX_VOCAB_SIZE)
        .with_max_seq_len(MAX_SEQ_LEN)
        .with_max_slots(MAX_SLOTS)
        .with_max_rows(2)
        .with_max_logprobs(MAX_LOGPROBS)
        .with_eos_token_ids(0..MAX_STOP_IDS as TokenId);
    for &backend in BACKENDS.iter() {
        for config in [at_limits.clone(), SamplerConfig::new(1), declare(3).with_eos_token_ids([3])] {
            Sampler::new(backend, config).unwrap();
        }
        for (field, config) in [
            ("vocab_size", SamplerConfig::new(0)),
            ("vocab_size", SamplerConfig::new(MAX_VOCAB_SIZE + 1)),
            ("max_seq_len", config().with_max_seq_len(0)),
            ("max_seq_len", config().with_max_seq_len(MAX_SEQ_LEN + 1)),
            ("max_slots", config().with_max_slots(0)),
            ("max_slots", config().with_max_slots(MAX_SLOTS + 1)),
            ("max_logprobs", config().with_max_logprobs(MAX_LOGPROBS + 1)),
            ("max_rows", config().with_max_rows(0)),
            ("max_rows", config().with_max_rows(MAX_SLOTS + 1)),
            ("threads", config().with_threads(0)),
            ("threads", config().with_threads(MAX_THREADS + 1)),
            ("eos_token_ids", config().with_eos_token_ids([4])),
            ("eos_token_ids", config().with_eos_token_ids([0; MAX_STOP_IDS + 1])),
            ("degenerate token_ids", declare(4)),
        ] {
            assert_eq!(invalid_field(Sampler::new(backend, config)), field);
        }
    }
}

#[test]
fn a_declaration_of_degenerate_tokens_drops_duplicates_and_has_limits() {
    let declared = DegenerateTokens::new([9, 2, 9]).unwrap();
    assert_eq!((declared.token_ids(), declared.run_length()), (&[9, 2][..], 20));
    declared.clone().with_run_length(MAX_RUN_LENGTH).unwrap();
    for run_length in [0, MAX_RUN_LENGTH + 1] {
        assert_eq!(invalid_field(declared.clone().with_run_length(run_length)), "degenerate run_length");
    }
    DegenerateTokens::new(0..MAX_STOP_IDS as TokenId).unwrap();
    assert_eq!(invalid_field(DegenerateTokens::new(0..=MAX_STOP_IDS as TokenId)), "degenerate token_ids");
}

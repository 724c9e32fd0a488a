//! The limits of a sampler's settings, and of `TopK`.

use logitguard::limits::*;
use logitguard::topk::{TopK, TopKParams};
use logitguard::{DegenerateTokens, Edit, Error, Logits, Query, Sampler, SamplerConfig, SamplingParams};

use crate::caps::within;

type Setter = fn(SamplerConfig, usize) -> SamplerConfig;

/// Each sets a setting to its limit, times the given factor.
const SETTINGS: [(&str, Setter); 7] = [
    ("max_seq_len", |it, by| it.with_max_seq_len(MAX_SEQ_LEN * by)),
    ("max_slots", |it, by| it.with_max_slots(MAX_SLOTS * by)),
    ("max_rows", |it, by| it.with_max_rows(MAX_SLOTS * by)),
    ("max_logprobs", |it, by| it.with_max_logprobs(MAX_LOGPROBS * by)),
    ("max_kept", |it, by| it.with_max_kept(MAX_VOCAB_SIZE * by)),
    ("threads", |it, by| it.with_threads(MAX_THREADS * by)),
    ("eos_token_ids", |it, by| it.with_eos_token_ids((0..).take(MAX_STOP_IDS * by))),
];

/// Samples one rising row in every slot that `requests` fill.
fn sample(config: SamplerConfig, row: &[f32], requests: usize) {
    let params = SamplingParams::greedy()
        .with_max_tokens(1)
        .with_logprobs(config.max_logprobs())
        .with_return_kept(requests <= 2);
    let rows = row.repeat(requests);
    let mut sampler = Sampler::cpu(config).unwrap();
    let slots = Vec::from_iter((0..requests).map(|_| sampler.admit(&params, &[]).unwrap()));
    let ticket = sampler.submit(Logits::new(&rows, row.len()).unwrap(), &slots).unwrap();
    let best = [row.len() as u32 - 1];
    let outcomes = sampler.wait(ticket).unwrap();
    assert_eq!(outcomes.filter(|outcome| outcome.tokens() == Ok(&best[..])).count(), requests);
}

fn assert_refused<T>(name: &str, build: impl FnOnce() -> Result<T, Error>) {
    let error = within(&format!("{name}, ten times"), 2, 1, build).err().expect(name);
    assert!(matches!(&error, Error::Invalid { field, .. } if field.contains(name)), "{name}: {error}");
}

fn edit_one_row_as_often_as_allowed() {
    let edits = Vec::from_iter((0..=MAX_EDITS).map(|at| Edit::new(0, (at % 4096) as u32, 1.0)));
    let (row, params) = (Logits::new(&[0.0f32; 4096], 4096).unwrap(), SamplingParams::greedy());
    let mut sampler = Sampler::cpu(SamplerConfig::new(4096)).unwrap();
    let mut sample = |edits| sampler.sample(row, Query::new(&params, &[], 0).with_edits(edits));
    assert_refused("edits", || sample(&edits));
    within("edits", 60, 768, || assert_eq!(sample(&edits[1..]).unwrap().tokens(), Ok(&[0][..])));
}

pub fn reach_and_pass_the_limits() {
    let row = Vec::from_iter((0..MAX_VOCAB_SIZE).map(|id| id as f32 * 1e-5));
    let widest = || SamplerConfig::new(MAX_VOCAB_SIZE);
    for (name, set) in SETTINGS {
        within(name, 60, 1024, || sample(set(widest(), 1), &row, 2));
        assert_refused(name, || Sampler::cpu(set(widest(), 10)));
    }
    assert_refused("vocab_size", || Sampler::cpu(SamplerConfig::new(10 * MAX_VOCAB_SIZE)));
    let guarded = |ids, run| DegenerateTokens::new((0..).take(ids))?.with_run_length(run);
    assert_refused("token_ids", || guarded(10 * MAX_STOP_IDS, 1));
    assert_refused("run_length", || guarded(1, 10 * MAX_RUN_LENGTH));

    let all = SETTINGS.iter().fold(widest(), |config, (_, set)| set(config, 1));
    let all = all.with_degenerate_tokens(guarded(MAX_STOP_IDS, MAX_RUN_LENGTH).unwrap());
    within("all settings together", 60, 1024, || sample(all, &row, 2));
    let crowded = SamplerConfig::new(2).with_max_slots(MAX_SLOTS).with_max_logprobs(0);
    within("every slot in one step", 60, 1536, || sample(crowded, &row[..2], MAX_SLOTS));

    edit_one_row_as_often_as_allowed();

    let (mut top_k, logits) = (TopK::cpu(), || Logits::new(&row, row.len()).unwrap());
    within("TopK", 10, 8, || {
        let selection = top_k.select(logits(), None, &TopKParams::new(MAX_TOP_K)).unwrap();
        assert_eq!(selection.indices().iter().min(), Some(&((MAX_VOCAB_SIZE - MAX_TOP_K) as i32)));
    });
    assert_refused("k", || top_k.select(logits(), None, &TopKParams::new(10 * MAX_TOP_K)).map(drop));
    let too_wide = row.repeat(10);
    assert_refused("", || {
        top_k.select(Logits::new(&too_wide, too_wide.len())?, None, &TopKParams::new(1)).map(drop)
    });
}

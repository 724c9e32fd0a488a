//! A request's rows are sampled side by side, each as if the drafts before it had come true.

use logitguard::{End, Fault, Finish, Sampler, SamplerConfig, SamplingParams, Step, StopWord};

use crate::common::cuda::Device;
use crate::support::list_kept;
use crate::{Twins, seen, submit};

/// Rows whose tokens rank in the order of their ids, 0.1 apart.
fn falling(rows: usize, width: usize) -> Vec<f32> {
    (0..rows * width).map(|index| 5.0 - 0.1 * (index % width) as f32).collect()
}

#[test]
fn small_grid_earlier_drafts_count_toward_penalties_with_or_without_an_entry() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(40));
    // Token 1 has an entry for its bias, and the others get theirs from the drafts.
    let params = SamplingParams::greedy().with_frequency_penalty(0.16).with_logit_bias([(1, 0.01)]);
    let pair = twins.admit(&params.with_seed(1).with_logprobs(2), &[]);
    let tokens = [0, 1, 0, 2, 1, 3];
    assert_eq!(twins.step(&falling(6, 40), &[pair; 6], &tokens[..5])[0].tokens, tokens);
    twins.step(&falling(1, 40), &[pair], &[]);
    twins.release(pair);
}

#[test]
fn small_grid_a_bad_word_may_begin_in_the_history_and_go_on_in_the_drafts() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(40));
    let params =
        SamplingParams::greedy().with_bad_words([vec![0, 0, 0], vec![1, 0]]).with_presence_penalty(0.01);
    let pair = twins.admit(&params, &[0, 0]);
    assert_eq!(twins.step(&falling(1, 40), &[pair], &[])[0].tokens, [0]);
    assert_eq!(twins.step(&falling(3, 40), &[pair; 3], &[0, 1])[0].tokens, [0, 1, 1]);
}

#[test]
fn small_grid_a_ban_comes_before_a_penalty_and_an_entry_before_a_draft() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(256));
    // Each rule gives a token to another warp, so the result would depend on which warp is ahead.
    let params = SamplingParams::greedy()
        .with_logit_bias((0..256).map(|id| (id, 0.2 * id as f32)))
        .with_bad_words([vec![255], vec![253]])
        .with_frequency_penalty(0.01);
    let pair = twins.admit(&list_kept(params, 1), &[]);
    assert_eq!(twins.step(&falling(12, 256), &[pair; 12], &[254; 11])[0].tokens, [254; 12]);
}

#[test]
fn small_grid_every_thread_sees_the_newest_token_of_a_span() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(300));
    let words = (0..100).rev().map(|id| StopWord::generated_only([id, id, id]));
    let pair = twins.admit(&SamplingParams::greedy().with_stop_words(words), &[]);
    let end = twins.step(&falling(4, 300), &[pair; 4], &[0; 3])[0].end;
    assert_eq!(end, Some(End::Finish(Finish::StopWord(99))));
}

#[test]
fn small_grid_min_tokens_ends_inside_a_span_and_yields_to_a_grammar() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(30).with_eos_token_ids([0]));
    let params = SamplingParams::greedy().with_min_tokens(2).with_stop_token_ids([0]);
    for (masks, tokens) in [([7, 7, 7], &[1, 1, 0][..]), ([7, 1, 7], &[1, 0])] {
        let pair = twins.admit(&params, &[]);
        assert_eq!(twins.masked_step(&falling(3, 30), &[pair; 3], &[1, 1], &masks)[0].tokens, tokens);
    }
}

#[test]
fn a_row_after_a_rejected_draft_is_neither_judged_nor_counted() {
    let Some(device) = Device::open() else { return };
    let mut twins = Twins::new(device, SamplerConfig::new(40));
    let pair = twins.admit(&SamplingParams::new().with_seed(1).with_top_k(2).with_top_p(0.1), &[]);
    let mut rows = falling(4, 40);
    rows[3 * 40] = f32::NAN;
    assert_eq!(twins.step(&rows, &[pair; 4], &[0, 7, 0])[0].end, None);
    assert_eq!(twins.cuda.counters().unwrap().get("rows"), Some(2));
    let end = twins.step(&rows, &[pair; 4], &[0, 0, 0])[0].end;
    assert_eq!(end, Some(End::Fault(Fault::NanLogits { count: 1 })));
}

#[test]
fn the_rows_behind_padding_drafts_are_never_read() {
    let Some((device, emulator)) = Device::emulated() else { return };
    let mut sampler = Sampler::cuda(SamplerConfig::new(4000), &device.stream).unwrap();
    let slots = [sampler.admit(&SamplingParams::greedy(), &[]).unwrap(); 4];
    let logits = device.upload(&falling(4, 4000));
    // Another test's thread may run the kernels as soon as they are queued, so the count starts before that.
    let [loaded] = emulator.counts_during(["bytes_loaded"], || {
        let ticket = submit(&mut sampler, &logits, 4, Step::new(&slots).with_drafts(&[0, u32::MAX, 4000]));
        assert_eq!(seen(&mut sampler, ticket)[0].tokens, [0, 0]);
    });
    assert!((2 * 16_000..3 * 16_000).contains(&loaded), "{loaded}");
}

//! Windows, DRY, n-grams and thinking follow from the tokens alone, however a request came by them.

use logitguard::{
    Backend, Logits, LoopAction, Query, RepetitionDetection, RequestState, Sampler, SamplerConfig,
    SamplingParams, Slot, Step, ThinkingMarkers, ThinkingParams, TokenId,
};
use proptest::prelude::*;

use crate::common::Rng;
use crate::scenes::{with_chain, with_repeats};
use crate::support::{LogprobBits, Seen, cases, list_kept, listing, run, run_one, samplers};

/// So few tokens that markers and repetitions come by chance.
const WIDTH: usize = 6;
const LENGTH: usize = 40;

fn request(rng: &mut Rng) -> (SamplerConfig, RequestState) {
    let markers = match rng.below(3) {
        0 => ThinkingMarkers::new([0], [5]),
        1 => ThinkingMarkers::new([0], [4, 5]).with_forced_end([3, 3, 4, 5]),
        _ => ThinkingMarkers::new([0, 1], [1, 1, 5]).with_forced_end([2, 1, 2, 1, 1, 5]),
    };
    let mut params = list_kept(SamplingParams::new().with_seed(rng.word()).with_max_tokens(LENGTH), WIDTH);
    if rng.one_in(2) {
        params = params.with_repetition_penalty(1.2).with_frequency_penalty(rng.pick(&[0.0, 0.3, -0.3]));
    }
    if !rng.one_in(3) {
        params = with_repeats(params, &[0, 1, 2], rng);
    }
    if rng.one_in(2) {
        params = params.with_thinking_token_budget(rng.below(7) as i64);
    }
    if rng.one_in(3) {
        let thinking = ThinkingParams::new().with_temperature(rng.pick(&[0.0, 0.3])).with_typical_p(0.8);
        params = with_chain(params, rng).with_thinking_params(thinking);
    }
    if rng.one_in(2) {
        let rule = RepetitionDetection::new(1..=3, rng.pick(&[2, 3])).with_action(LoopAction::EndThinking);
        params = params.with_repetition_detection(rule).with_min_tokens(rng.pick(&[0, 30]));
    }
    let prompt = Vec::from_iter((0..rng.below(12)).map(|_| rng.below(WIDTH) as TokenId));
    (listing(WIDTH).with_thinking_markers(markers), RequestState::new(params, &prompt))
}

/// Gives a request its next tokens in one of several ways. Returns what was seen, and the slot that it now has.
fn advance(
    sampler: &mut Sampler,
    mut slot: Slot,
    rows: &[f32],
    plain: &[TokenId],
    rng: &mut Rng,
) -> (Vec<Seen>, Slot) {
    let state = sampler.state(slot).unwrap().clone();
    let (at, row) = (state.output().len(), &rows[state.output().len() * WIDTH..][..WIDTH]);
    let matrix = |ahead: usize| Logits::new(&rows[(at + ahead) * WIDTH..][..WIDTH], WIDTH).unwrap();
    match rng.below(8) {
        0 | 1 => {
            let mut drafts = Vec::from_iter(plain[at..].iter().copied().take(1 + rng.below(7)));
            if !drafts.is_empty() && rng.one_in(2) {
                let wrong = rng.below(drafts.len());
                drafts[wrong] = rng.pick(&[0, 1, 5, TokenId::MAX]);
            }
            let slots = vec![slot; drafts.len() + 1];
            let step = Step::new(&slots).with_drafts(&drafts);
            return (
                vec![Seen::from(&run(sampler, &rows[at * WIDTH..][..slots.len() * WIDTH], step)[0])],
                slot,
            );
        }
        2 => {
            let tickets = [0, 1].map(|ahead| sampler.submit(matrix(ahead), &[slot]).unwrap());
            return (tickets.map(|it| Seen::from(&sampler.wait(it).unwrap().next().unwrap())).into(), slot);
        }
        3 => {
            let paused = sampler.release(slot).unwrap();
            slot = sampler.resume(&paused).unwrap();
        }
        4 => {
            let detour = Vec::from_iter((0..rng.below(9)).map(|_| rng.below(WIDTH) as TokenId));
            sampler.append(slot, &detour).unwrap();
            _ = run_one(sampler, slot, row, None);
            let back = at.saturating_sub(rng.below(5));
            sampler.truncate(slot, back).unwrap();
            sampler.append(slot, &plain[back..at]).unwrap();
        }
        5 => {
            let query = Query::new(state.params(), state.tokens(), at);
            let alone = Seen::from(&sampler.sample(matrix(0), query).unwrap());
            assert_eq!(Seen::from(&run_one(sampler, slot, row, None)), alone);
            return (vec![alone], slot);
        }
        6 => {
            sampler.set_params(slot, &SamplingParams::new().with_seed(state.seed())).unwrap();
            sampler.set_params(slot, state.params()).unwrap();
        }
        _ => (),
    }
    (vec![Seen::from(&run_one(sampler, slot, row, None))], slot)
}

proptest! {
    #![proptest_config(cases(800))]

    #[test]
    fn drafts_overlap_pauses_rollbacks_and_single_calls_all_give_the_same_tokens(seed: u64) {
        let rng = &mut Rng(seed);
        let (config, state) = request(rng);
        let rows = Vec::from_iter((0..(LENGTH + 2) * WIDTH).map(|at| 2.0 * rng.unit() - 0.4 * (at % WIDTH) as f32));
        let mut oracle = Sampler::new(Backend::Reference, config.clone()).unwrap();
        let slot = oracle.resume(&state).unwrap();
        let steps = rows.chunks(WIDTH).flat_map(|row| Seen::from(&run_one(&mut oracle, slot, row, None)).logprobs);
        let (expected, plain) = (Vec::from_iter(steps), oracle.release(slot).unwrap());
        for mut sampler in samplers(config) {
            let (mut slot, mut logprobs) = (sampler.resume(&state).unwrap(), Vec::<LogprobBits>::new());
            while sampler.state(slot).unwrap().end().is_none() {
                let seen;
                (seen, slot) = advance(&mut sampler, slot, &rows, plain.output(), rng);
                logprobs.extend(seen.into_iter().flat_map(|seen| seen.logprobs));
                prop_assert!(plain.output().starts_with(sampler.state(slot).unwrap().output()), "{:?}", plain);
            }
            prop_assert_eq!((&sampler.release(slot).unwrap(), &logprobs), (&plain, &expected));
        }
    }
}

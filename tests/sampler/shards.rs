//! A vocabulary that is split over ranks: the unsharded bits, the cost in messages, and ranks that disagree.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use logitguard::half::{bf16, f16};
use logitguard::shards::{Communicator, Threads, even_shard};
use logitguard::{
    Backend, BoxError, DrawMethod, Dtype, Edit, Error, Fault, GrammarMasks, Logits, NanPolicy, Outcome,
    Query, Result, Sampler, SamplerConfig, SamplingParams, Stats, Step, ThinkingMarkers, ThinkingParams,
    TokenId,
};
use proptest::prelude::*;

use crate::common::{Rng, RowKind, real_row_of_width};
use crate::scenes::Scene;
use crate::support::{Seen, cases, fast_backends, invalid_field};

fn even(vocab_size: usize, ranks: usize) -> Vec<Range<usize>> {
    (0..ranks).map(|rank| even_shard(vocab_size, rank, ranks)).collect()
}

/// Runs `work` on a thread for each of `shards`, with its rank and its communicator.
fn on_threads<T: Send>(
    shards: &[Range<usize>],
    work: impl Fn(usize, Range<usize>, Threads) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let members = Threads::group(shards.len()).into_iter().zip(shards).enumerate();
        let work = &work;
        let ranks = Vec::from_iter(
            members.map(|(rank, (threads, ids))| scope.spawn(move || work(rank, ids.clone(), threads))),
        );
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn on_ranks<T: Send>(
    backend: Backend,
    config: &SamplerConfig,
    shards: &[Range<usize>],
    work: impl Fn(usize, &mut Sampler) -> T + Sync,
) -> Vec<T> {
    on_threads(shards, |rank, ids, threads| {
        work(rank, &mut Sampler::sharded(backend, config.clone(), ids, threads).unwrap())
    })
}

/// A sampler's part of some rows, each with a NaN behind it.
struct Part(Vec<u8>, Dtype, usize, usize);

impl Part {
    fn new(sampler: &Sampler, rows: &[f32], dtype: Dtype) -> Self {
        let (ids, rows) = (sampler.shard(), rows.chunks(sampler.config().vocab_size()));
        let bytes = |value: f32| match dtype {
            Dtype::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
            Dtype::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
            _ => value.to_ne_bytes().to_vec(),
        };
        let values = rows.clone().flat_map(|row| row[ids.clone()].iter().copied().chain([f32::NAN]));
        Self(values.flat_map(bytes).collect(), dtype, rows.len(), ids.len() + 1)
    }

    fn logits(&self) -> Logits<'_> {
        Logits::from_bytes(&self.0, self.1, self.2, self.3).unwrap()
    }
}

fn step<'a>(sampler: &mut Sampler, rows: &[f32], step: impl Into<Step<'a>>) -> Result<Vec<Outcome>> {
    let ticket = sampler.submit(Part::new(sampler, rows, Dtype::Bf16).logits(), step)?;
    Ok(sampler.wait(ticket)?.collect())
}

fn scene_config(seed: u64) -> SamplerConfig {
    let mut scene = Scene::new(seed);
    let (start, zeros) = (scene.token(), scene.rng.below(scene.width));
    let [end, other] = [1, 2].map(|further| (start + further) % scene.width as TokenId);
    let markers = ThinkingMarkers::new([start], [end]).with_forced_end([other, end]);
    let config = SamplerConfig::new(scene.width).with_max_slots(4).with_max_rows(20).with_max_logprobs(70);
    let config = config.with_thinking_markers(markers).with_row_checks(scene.rng.one_in(2));
    let config = config
        .with_zero_token_ids((zeros..scene.width).take(scene.rng.pick(&[0, 0, 30])).map(|id| id as TokenId));
    config
        .with_nan_policy(scene.rng.pick(&[NanPolicy::Fail, NanPolicy::Observe]))
        .with_threads(1 + scene.rng.below(2))
}

fn scene_params(scene: &mut Scene) -> SamplingParams {
    let mut params = scene.params();
    // Most of those would be gathered.
    if !scene.rng.one_in(4) {
        let top_k = scene.rng.pick(&[0, 0, 0, 2, 50, 64, 65]);
        let top_p = if top_k == 0 { 1.0 } else { params.top_p() };
        params = params.with_return_kept(false).with_top_k(top_k).with_top_p(top_p);
    }
    match scene.rng.below(8) {
        0 => params.with_thinking_token_budget(scene.rng.pick(&[0, 1, 2])),
        1 => params.with_thinking_params(
            ThinkingParams::new().with_temperature(0.5).with_top_k(scene.rng.pick(&[0, 5])),
        ),
        2 => params.with_logprobs(scene.rng.pick(&[64, 65])),
        3 | 4 => params.with_logprobs(None).with_return_entropy(false),
        _ => params,
    }
}

/// Plays a few steps with every kind of input, two at a time, and writes down all that the sampler says.
fn play(sampler: &mut Sampler, seed: u64) -> Vec<String> {
    let (mut scene, mut said, mut tickets) = (Scene::new(seed), Vec::new(), Vec::new());
    let (width, dtypes) = (scene.width, [Dtype::F32, Dtype::F16, Dtype::Bf16]);
    let slots = [(); 4].map(|()| sampler.admit(&scene_params(&mut scene), &scene.tokens(8)).unwrap());
    let (dtype, mut last_row) = (scene.rng.pick(&dtypes), scene.rows(1));
    for turn in 0..3 {
        let (mut owners, mut rows, mut drafts, mut scored) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for owner in slots.into_iter().map(Some).chain([None]) {
            for number in 0..scene.rng.pick(&[1, 1, 3]) {
                let best =
                    (0..width).max_by(|&a, &b| last_row[a].total_cmp(&last_row[b]).then(b.cmp(&a))).unwrap();
                let draft = [best as TokenId, best as TokenId, scene.token(), TokenId::MAX];
                drafts.extend((owner.is_some() && number > 0).then(|| scene.rng.pick(&draft)));
                scored.extend((owner.is_none() && number != 1).then(|| (owners.len(), scene.token())));
                last_row = match scene.rng.below(10) {
                    0 => last_row,
                    1 => scene.rng.pick(&RowKind::ALL).row(width, scene.rng.word()),
                    _ => scene.rows(1),
                };
                if scene.rng.one_in(8) {
                    let length = width / 16 + scene.rng.below(3);
                    last_row[scene.rng.below(width)..].iter_mut().take(length).for_each(|value| *value = 0.0);
                }
                rows.extend(&last_row);
                owners.push(owner);
            }
        }
        let masked =
            Vec::from_iter((0..owners.len()).filter(|&row| owners[row].is_some() && scene.rng.one_in(4)));
        let (masks, edits) =
            (Vec::from_iter(masked.iter().flat_map(|_| scene.mask())), scene.edits(owners.len()));
        let redraws = Vec::from_iter(owners.iter().map(|_| scene.rng.pick(&[0, 0, 2])));
        let step =
            Step::sparse(&owners).with_drafts(&drafts).with_scored(&scored, scene.rng.pick(&[0, 2, 2, 65]));
        let step = step.with_masks(GrammarMasks::new(&masks, width.div_ceil(32)).for_rows(&masked));
        let step = step
            .with_edits(&edits[..scene.rng.below(2) * edits.len()])
            .with_redraws(&redraws)
            .with_witnesses(scene.rng.one_in(2));
        let (raw, processed) = (
            Part::new(sampler, &rows, dtype),
            Part::new(sampler, &scene.rows(owners.len()), scene.rng.pick(&dtypes)),
        );
        tickets.push(match scene.rng.below(8) {
            0 => sampler.submit_processed(raw.logits(), processed.logits(), step),
            1 => {
                sampler.submit_processed(raw.logits(), processed.logits(), step.with_processed_rows(&masked))
            }
            _ => sampler.submit(raw.logits(), step),
        });
        for ticket in tickets.drain(..if turn == 0 { 0 } else { tickets.len() }) {
            let outcomes = sampler.wait(ticket.unwrap()).unwrap();
            said.extend(
                outcomes.scores().map(|it| format!("{it:?} {:?} {}", it.witness(), it.is_corrupted())),
            );
            said.extend(outcomes.map(|it| format!("{:?} {:?}", Seen::from(&it), it.witnesses())));
        }
    }
    said.extend(slots.map(|slot| format!("{:?}", sampler.release(slot).unwrap())));
    said
}

fn check(seed: u64, ranks: usize) -> Result<(), TestCaseError> {
    let (config, rng) = (scene_config(seed), &mut Rng(!seed));
    let width = config.vocab_size();
    let mut borders = Vec::from_iter((1..ranks).map(|_| {
        let anywhere = rng.below(width + 1);
        rng.pick(&[anywhere, anywhere, anywhere / 64 * 64, 1, width - 1])
    }));
    borders.extend([0, width]);
    borders.sort_unstable();
    let shards =
        if rng.one_in(3) { even(width, ranks) } else { borders.windows(2).map(|it| it[0]..it[1]).collect() };
    let expected = play(&mut Sampler::new(Backend::Reference, config.clone()).unwrap(), seed);
    for backend in fast_backends() {
        for said in on_ranks(backend, &config, &shards, |_, sampler| play(sampler, seed)) {
            let first_difference =
                said.iter().zip(&expected).enumerate().find(|(_, (said, expected))| said != expected);
            prop_assert!(said == expected, "{backend:?} in {shards:?}: {first_difference:#?}");
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn a_few_shards_give_the_unsharded_bits(seed: u64, ranks in 1..=3usize) {
        check(seed, ranks)?;
    }
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn many_shards_give_the_unsharded_bits(seed: u64) {
        check(seed, 8)?;
        check(seed.rotate_left(1), 16)?;
    }
}

#[test]
fn ties_across_borders_go_to_the_lower_ids_in_a_large_vocabulary() {
    const WIDTH: usize = 600_001;
    let config = SamplerConfig::new(WIDTH).with_max_slots(4).with_max_rows(4);
    let params =
        SamplingParams::new().with_seed(5).with_logprobs(20).with_logit_bias([(0, -1.0), (599_000, 0.001)]);
    let all = [params.clone().with_top_k(64), params.clone().with_draw(DrawMethod::Gumbel), params];
    let work = |_, sampler: &mut Sampler| {
        let slots = all.each_ref().map(|params| sampler.admit(params, &[]).unwrap());
        Vec::from_iter(step(sampler, &vec![1.5; 3 * WIDTH], &slots).unwrap().iter().map(Seen::from))
    };
    let expected = work(0, &mut Sampler::cpu(config.clone()).unwrap());
    for backend in fast_backends() {
        assert!(
            on_ranks(backend, &config, &[0..7, 7..40, 40..WIDTH], work).iter().all(|seen| *seen == expected)
        );
    }
}

/// Notes the size of each exchange.
struct Counted(Threads, Arc<Mutex<Vec<usize>>>);

impl Communicator for Counted {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.1.lock().unwrap().push(own.len());
        self.0.all_gather(own, all)
    }
}

#[test]
fn a_step_sends_what_its_plan_says_and_only_what_its_rows_need() {
    const WIDTH: usize = 128_256;
    let (plain, rows) = (
        SamplingParams::new().with_temperature(0.8),
        [0, 1].map(|row| real_row_of_width(row, WIDTH)).concat(),
    );
    let thinking = ThinkingParams::new().with_top_k(20).with_temperature(1.0);
    // The first row's parameters, the most exchanges, and the most bytes in hundredths of a gather of both rows.
    let table = [
        (SamplingParams::greedy().with_repetition_penalty(1.2).with_thinking_params(thinking), 1, 2),
        (plain.clone().with_top_k(64).with_top_p(0.9), 1, 2),
        (plain.clone().with_draw(DrawMethod::Gumbel), 1, 2),
        (plain.clone().with_min_p(0.05).with_logprobs(20).with_return_entropy(true), 4, 5),
        (plain.with_top_p(0.95), 2, 52),
    ];
    let config = SamplerConfig::new(WIDTH).with_max_slots(2).with_max_rows(2).with_row_checks(true);
    let config = config.with_thinking_markers(ThinkingMarkers::new([1], [2]));
    for backend in fast_backends() {
        on_threads(&even(WIDTH, 8), |_, ids, threads| {
            let (sent, gather) = (Arc::default(), 2 * 2 * ids.len());
            let mut sampler =
                Sampler::sharded(backend, config.clone(), ids, Counted(threads, Arc::clone(&sent))).unwrap();
            for (params, exchanges, share) in &table {
                let slots =
                    [params, &SamplingParams::greedy()].map(|params| sampler.admit(params, &[3]).unwrap());
                sent.lock().unwrap().clear();
                sampler.prepare(&slots).unwrap();
                let planned = Vec::from_iter(sampler.exchange_plan().unwrap().bytes(Dtype::Bf16));
                assert!(
                    step(&mut sampler, &rows, &slots).unwrap().iter().all(|outcome| outcome.tokens().is_ok())
                );
                assert_eq!(*sent.lock().unwrap(), planned);
                assert!(
                    planned.len() <= *exchanges && 100 * planned.iter().sum::<usize>() <= share * gather,
                    "{planned:?}"
                );
                slots.into_iter().for_each(|slot| sampler.discard(slot).unwrap());
            }
        });
    }
}

#[test]
fn a_corrupt_row_names_the_ranks_that_held_its_bad_parts() {
    const WIDTH: usize = 1600;
    let bad = |ids: Range<usize>, value| {
        let mut row = real_row_of_width(0, WIDTH);
        row[ids].fill(value);
        row
    };
    let table = [
        (bad(799..801, f32::NAN), Some(Fault::NanLogits { count: 2 }), &[1, 2][..]),
        (bad(1599..1600, f32::INFINITY), Some(Fault::InfLogits), &[3]),
        (bad(400..800, 0.0), Some(Fault::DeadLogits), &[1]),
        (bad(350..450, 0.0), Some(Fault::DeadLogits), &[0, 1]),
        (bad(351..450, 0.0), None, &[]),
        (bad(0..WIDTH, 2.0), Some(Fault::FlatLogits), &[0, 1, 2, 3]),
    ];
    for backend in fast_backends() {
        on_ranks(backend, &SamplerConfig::new(WIDTH).with_row_checks(true), &even(WIDTH, 4), |_, sampler| {
            for (row, fault, ranks) in &table {
                // The second is gathered.
                for params in [SamplingParams::greedy(), SamplingParams::new().with_top_p(0.5)] {
                    let (slots, mut stats) = ([sampler.admit(&params, &[]).unwrap()], Stats::default());
                    let outcome = step(sampler, row, &slots).unwrap().remove(0);
                    stats.record(&outcome);
                    assert_eq!(
                        (outcome.tokens().err(), Vec::from_iter(outcome.corrupt_ranks().iter())),
                        (*fault, ranks.to_vec())
                    );
                    assert_eq!(stats.corrupt_ranks, outcome.corrupt_ranks());
                }
            }
        });
    }
}

#[test]
fn ranks_that_disagree_all_get_an_error_and_no_request_changes() {
    let (row, params) = (real_row_of_width(0, 200), SamplingParams::new().with_seed(1));
    for (backend, what) in fast_backends().flat_map(|backend| (0..7).map(move |what| (backend, what))) {
        on_ranks(backend, &SamplerConfig::new(200).with_max_slots(2), &even(200, 2), |rank, sampler| {
            let odd = |case| u32::from(rank == 1 && what == case);
            let own = params.clone().with_seed(u64::from(odd(0))).with_temperature(1.0 + odd(1) as f32);
            let slots = [sampler.admit(&own, &[odd(2)]).unwrap()];
            if what == 3 {
                assert_eq!(step(sampler, &row, &slots).unwrap()[0].tokens().map(<[_]>::len), Ok(1));
                sampler.truncate(slots[0], rank).unwrap();
            }
            let (before, mask, edits) =
                (sampler.state(slots[0]).unwrap().clone(), [!odd(4); 7], [Edit::new(0, odd(5), 1.0)]);
            let this = Step::new(&slots).with_masks(GrammarMasks::new(&mask, 7)).with_edits(&edits);
            let part = Part::new(sampler, &row, [Dtype::Bf16, Dtype::F16][odd(6) as usize]);
            let result = sampler.submit(part.logits(), this).and_then(|ticket| sampler.wait(ticket));
            assert!(
                matches!(&result, Err(Error::Ranks(why)) if why.contains("disagree")),
                "{what}: {result:?}"
            );
            assert_eq!(sampler.release(slots[0]).unwrap(), before);
            let slots = [sampler.admit(&params, &[]).unwrap()];
            assert!(step(sampler, &row, &slots).unwrap()[0].tokens().is_ok());
        });
    }
}

#[test]
fn single_calls_that_differ_only_in_position_or_long_ago_get_an_error() {
    let (row, params) = (real_row_of_width(0, 200), SamplingParams::new().with_seed(1).with_top_k(9));
    for (backend, what) in fast_backends().flat_map(|backend| (0..3).map(move |what| (backend, what))) {
        on_ranks(backend, &SamplerConfig::new(200).with_max_slots(2), &even(200, 2), |rank, sampler| {
            let odd = |case| u32::from(rank == 1 && what == case);
            let history = [&[odd(0)][..], &[7; 5000]].concat();
            let part = Part::new(sampler, &row, Dtype::F32);
            let result = sampler.sample(part.logits(), Query::new(&params, &history, 3000 - odd(1) as usize));
            assert_eq!(matches!(result, Err(Error::Ranks(_))), what < 2, "{what}: {result:?}");
        });
    }
}

#[test]
fn naming_the_processed_rows_makes_another_plan() {
    on_ranks(Backend::Cpu, &SamplerConfig::new(200), &even(200, 1), |_, sampler| {
        let slots = [SamplingParams::new().with_top_p(0.9), SamplingParams::greedy()]
            .map(|it| sampler.admit(&it, &[]).unwrap());
        let [unnamed, named] = [Step::new(&slots), Step::new(&slots).with_processed_rows(&[0])].map(|step| {
            sampler.prepare(step).unwrap();
            sampler.exchange_plan().unwrap()
        });
        assert_ne!(unnamed, named);
    });
}

#[test]
fn on_the_host_unequal_plans_are_found_before_unequal_bytes_are_sent() {
    on_ranks(Backend::Cpu, &SamplerConfig::new(200), &even(200, 2), |rank, sampler| {
        let slots =
            [sampler.admit(&SamplingParams::new().with_seed(1).with_top_p([1.0, 0.5][rank]), &[]).unwrap()];
        assert!(
            matches!(step(sampler, &[1.0; 200], &slots), Err(Error::Ranks(why)) if why.contains("disagree"))
        );
    });
}

#[test]
fn a_request_without_a_seed_gets_the_same_one_on_every_rank() {
    for backend in fast_backends() {
        let seen = on_ranks(backend, &SamplerConfig::new(900), &even(900, 3), |_, sampler| {
            let (params, part) = (SamplingParams::new(), Part::new(sampler, &[1.0; 900], Dtype::F32));
            let seeds = [(); 2]
                .map(|()| sampler.admit(&params, &[]).and_then(|slot| sampler.release(slot)).unwrap().seed());
            (seeds, sampler.sample(part.logits(), Query::new(&params, &[], 0)).unwrap().tokens().unwrap()[0])
        });
        assert!(seen.iter().all(|it| *it == seen[0]) && seen[0].0[0] != seen[0].0[1], "{seen:?}");
    }
}

#[test]
fn shards_that_do_not_cover_the_vocabulary_or_differ_in_their_config_are_refused_on_every_rank() {
    for backend in fast_backends() {
        for shards in
            [[0..5, 4..10], [0..4, 5..10], [1..5, 5..10], [0..5, 5..9], [0..5, 5..11], [5..10, 0..5]]
        {
            on_threads(&shards, |_, ids, threads| {
                assert_eq!(
                    invalid_field(Sampler::sharded(backend, SamplerConfig::new(10), ids, threads)),
                    "shard"
                );
            });
        }
        on_threads(&even(10, 2), |rank, ids, threads| {
            let config = SamplerConfig::new(10).with_eos_token_ids([rank as TokenId]);
            assert!(matches!(Sampler::sharded(backend, config, ids, threads), Err(Error::Ranks(_))));
        });
    }
}

#[test]
fn a_rank_that_leaves_or_never_comes_gives_the_others_an_error() {
    on_ranks(Backend::Cpu, &SamplerConfig::new(9), &even(9, 3), |rank, sampler| {
        let slots = [sampler.admit(&SamplingParams::greedy(), &[]).unwrap()];
        assert!(
            rank == 1
                || matches!(step(sampler, &[1.0; 9], &slots), Err(Error::Ranks(why)) if why.contains("left"))
        );
    });
    let mut group = Threads::group(2);
    let alone = group.remove(0).with_timeout(Duration::from_millis(1));
    let refused = Sampler::sharded(Backend::Cpu, SamplerConfig::new(9), 0..4, alone);
    assert!(matches!(refused, Err(Error::Ranks(why)) if why.contains("in time")));
}

//! A sharded step beside gathering the rows and then sampling them: `cargo bench --bench shards`.
//!
//! The ranks are threads, and may outnumber the cores. So they run once while rank 0 records what it receives, and then
//! rank 0 is timed alone, against that recording. Its time includes copying the messages, but no network.

#[path = "../tests/common/mod.rs"]
mod common;
mod support;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use logitguard::half::bf16;
use logitguard::shards::{Communicator, Threads, even_shard};
use logitguard::{Backend, BoxError, DrawMethod, Logits, Sampler, SamplerConfig, SamplingParams};
use support::rounds::median;

const WIDTH: usize = 128_256;
const ROWS: usize = 128;
const STEPS: usize = 4;

/// Rank 0's communicator. It records while it has `threads`, and else plays that back.
struct Recorded {
    threads: Option<Threads>,
    ranks: usize,
    exchanges: Arc<Mutex<Vec<Vec<u8>>>>,
    played: usize,
}

impl Communicator for Recorded {
    fn rank(&self) -> usize {
        0
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        let mut exchanges = self.exchanges.lock().unwrap();
        if let Some(threads) = &mut self.threads {
            threads.all_gather(own, all)?;
            exchanges.push(all.to_vec());
        } else {
            all.copy_from_slice(&exchanges[self.played]);
            all[..own.len()].copy_from_slice(own);
            self.played += 1;
        }
        Ok(())
    }
}

/// The time of the last of a few steps. `fill` comes before each, and counts.
fn last_step(
    mut sampler: Sampler,
    params: &SamplingParams,
    rows: &mut [bf16],
    mut fill: impl FnMut(&mut [bf16]),
) -> Duration {
    let slots = Vec::from_iter(
        (0..ROWS as u64).map(|seed| sampler.admit(&params.clone().with_seed(seed), &[0]).unwrap()),
    );
    let step = |_| {
        let start = Instant::now();
        fill(rows);
        let ticket = sampler.submit(Logits::new(rows, sampler.shard().len()).unwrap(), &slots).unwrap();
        assert!(sampler.wait(ticket).unwrap().all(|outcome| outcome.tokens().is_ok()));
        start.elapsed()
    };
    Vec::from_iter((0..STEPS).map(step))[STEPS - 1]
}

fn compare(name: &str, params: &SamplingParams, parts: &[Vec<bf16>]) {
    let (ranks, config, exchanges) = (parts.len(), SamplerConfig::new(WIDTH), Arc::default());
    let ids = |rank| even_shard(WIDTH, rank, ranks);
    let first_rank = |threads| {
        let recorded = Recorded { threads, ranks, exchanges: Arc::clone(&exchanges), played: 0 };
        let sampler = Sampler::sharded(Backend::Cpu, config.clone(), ids(0), recorded).unwrap();
        last_step(sampler, params, &mut parts[0].clone(), |_| ())
    };
    std::thread::scope(|scope| {
        let mut group = Threads::group(ranks).into_iter();
        let first = group.next();
        for (threads, part) in group.zip(&parts[1..]) {
            let (config, own) = (config.clone(), ids(threads.rank()));
            scope.spawn(move || {
                last_step(
                    Sampler::sharded(Backend::Cpu, config, own, threads).unwrap(),
                    params,
                    &mut part.clone(),
                    |_| (),
                )
            });
        }
        first_rank(first);
    });
    let gather = |whole: &mut [bf16]| {
        for (rank, part) in parts.iter().enumerate() {
            let rows = whole.chunks_mut(WIDTH).zip(part.chunks(ids(rank).len()));
            rows.for_each(|(row, part)| row[ids(rank)].copy_from_slice(part));
        }
    };
    let mut whole = vec![bf16::ZERO; ROWS * WIDTH];
    let rounds = [(); 5].map(|()| {
        (first_rank(None), last_step(Sampler::cpu(config.clone()).unwrap(), params, &mut whole, gather))
    });
    let [sharded, gathered] = [|it: &(Duration, Duration)| it.0, |it: &(Duration, Duration)| it.1]
        .map(|side| median(rounds.iter().map(|it| 1e3 * side(it).as_secs_f64())));
    // The first exchange is that of the start.
    let exchanges = &exchanges.lock().unwrap()[1..];
    let (count, bytes) = (exchanges.len() / STEPS, exchanges.iter().map(Vec::len).sum::<usize>() / STEPS);
    let share = 100.0 * bytes as f64 / (2 * ROWS * WIDTH) as f64;
    println!(
        "| {name} | {ranks} | {count} | {} | {share:.1}% | {sharded:.2} | {gathered:.2} | {:.1} |",
        bytes / 1000,
        gathered / sharded
    );
}

fn main() {
    let plain = SamplingParams::new().with_temperature(0.8);
    let cases = [
        ("Greedy", SamplingParams::greedy()),
        ("Top-k 50, top-p 0.9", support::top_k()),
        ("The same with penalties", support::top_k().with_repetition_penalty(1.1)),
        ("Gumbel, temperature", plain.clone().with_draw(DrawMethod::Gumbel)),
        ("Temperature", plain.clone()),
        ("Top-k 50 with 20 logprobs", support::top_k().with_logprobs(20)),
        ("Top-p alone, which is gathered", plain.with_top_p(0.95)),
    ];
    let rows = Vec::from_iter((0..common::REAL_ROWS).map(|row| common::real_row_of_width(row, WIDTH)));
    println!(
        "| Case | Ranks | Exchanges | kB a rank receives | Of a gather | Sharded, ms | Gathered, ms | Times as fast |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for (ranks, cases) in [(8, &cases[..]), (64, &cases[..2])] {
        let part = |rank| {
            rows.iter()
                .cycle()
                .take(ROWS)
                .flat_map(|row| &row[even_shard(WIDTH, rank, ranks)])
                .map(|&it| bf16::from_f32(it))
                .collect()
        };
        let parts: Vec<Vec<bf16>> = (0..ranks).map(part).collect();
        cases.iter().for_each(|(name, params)| compare(name, params, &parts));
    }
}

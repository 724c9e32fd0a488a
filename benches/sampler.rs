//! One whole step of the CPU sampler, guard on, on one thread: `cargo bench --bench sampler`.

#[path = "../tests/common/mod.rs"]
mod common;
mod support;

use std::hint::black_box;

use common::{Rng, RowKind, real_row_of_width};
use logitguard::half::{bf16, f16};
use logitguard::{
    DegenerateTokens, Edit, Element, GrammarMasks, Logits, Query, RepetitionDetection, RequestState, Sampler,
    SamplerConfig, SamplingParams, Step,
};
use support::{Comparison, ROWS, WIDTH, bare_read, main_cases, top_k};

/// A closure that samples one row for one request.
fn stepper<'a, T: Element>(
    rows: &'a [Vec<T>],
    config: SamplerConfig,
    state: RequestState,
    mask: Option<&'a [u32]>,
    edits: &'a [Edit],
) -> impl FnMut(usize) + 'a {
    let mut sampler = Sampler::cpu(config).unwrap();
    let slots = [sampler.resume(&state).unwrap()];
    let mut steps = 0usize;
    move |row| {
        let step = mask.map_or(Step::new(&slots), |mask| {
            Step::new(&slots).with_masks(GrammarMasks::new(mask, mask.len()))
        });
        let ticket = sampler
            .submit(Logits::new(&rows[row], rows[row].len()).unwrap(), step.with_edits(edits))
            .unwrap();
        for outcome in sampler.wait(ticket).unwrap() {
            assert_eq!(black_box(outcome.tokens().unwrap()).len(), 1);
        }
        steps += 1;
        // The history stays near its starting length, however long the benchmark runs.
        if steps.is_multiple_of(256) {
            sampler.truncate(slots[0], state.output().len()).unwrap();
        }
    }
}

fn plain<T: Element>(rows: &[Vec<T>], params: SamplingParams) -> impl FnMut(usize) + '_ {
    stepper(rows, SamplerConfig::new(WIDTH), RequestState::new(params.with_seed(1), &[0]), None, &[])
}

fn against_read(bench: &mut Comparison, name: &str, rows: &[Vec<f32>], params: SamplingParams) {
    bench.run(name, plain(rows, params), "bare read", |row| bare_read(bytemuck::cast_slice(&rows[row])));
}

fn dtypes<T: Element>(bench: &mut Comparison, rows: &[Vec<f32>], narrow: fn(f32) -> T) {
    let narrowed: Vec<Vec<T>> = rows.iter().map(|row| row.iter().copied().map(narrow).collect()).collect();
    for (name, params) in main_cases() {
        let name = format!("{:?}/{name}", T::DTYPE).to_lowercase();
        bench.run(&name, plain(&narrowed, params.clone()), "f32", plain(rows, params));
    }
}

fn options(bench: &mut Comparison, rows: &[Vec<f32>]) {
    let (mut rng, config) = (Rng(1), SamplerConfig::new(WIDTH));
    let neighbours: Vec<u32> = (0..WIDTH as u32).collect();
    let (mut scattered, mut likely) = (neighbours.clone(), neighbours.clone());
    rng.shuffle(&mut scattered);
    let totals: Vec<f32> = (0..WIDTH).map(|id| rows.iter().map(|row| row[id]).sum()).collect();
    likely.sort_by(|&a, &b| totals[b as usize].total_cmp(&totals[a as usize]));
    let lowering =
        top_k().with_repetition_penalty(1.1).with_frequency_penalty(0.2).with_presence_penalty(0.2);
    let raising =
        top_k().with_repetition_penalty(0.9).with_frequency_penalty(-0.2).with_presence_penalty(-0.2);
    for (history, ids) in [("scattered", &scattered), ("neighbours", &neighbours), ("likely", &likely)] {
        for (name, params) in [("penalties", &lowering), ("raising_penalties", &raising)] {
            let state = RequestState::new(params.clone().with_seed(1), &[0]).with_output(&ids[..4096]);
            let case = stepper(rows, config.clone(), state, None, &[]);
            bench.run(&format!("options/{name}/{history}"), case, "top_k", plain(rows, top_k()));
        }
    }
    let biased = top_k().with_logit_bias(scattered[..4096].iter().map(|&id| (id, 10.0 * rng.unit() - 5.0)));
    bench.run("options/biases", plain(rows, biased), "top_k", plain(rows, top_k()));

    let mask: Vec<u32> = (0..WIDTH / 32).map(|_| rng.word() as u32).collect();
    let state = RequestState::new(top_k().with_seed(1), &[0]);
    bench.run(
        "options/grammar",
        stepper(rows, config, state, Some(&mask), &[]),
        "top_k",
        plain(rows, top_k()),
    );
    against_read(bench, "options/min_p", rows, SamplingParams::new().with_min_p(0.05));
    against_read(bench, "options/raw_logprobs", rows, top_k().with_logprobs(20));
}

fn ways_in(bench: &mut Comparison, rows: &[Vec<f32>]) {
    let (mut rng, config) = (Rng(2), SamplerConfig::new(WIDTH));
    let totals: Vec<f32> = (0..WIDTH).map(|id| rows.iter().map(|row| row[id]).sum()).collect();
    let mut likely = Vec::from_iter(0..WIDTH as u32);
    likely.sort_by(|&a, &b| totals[b as usize].total_cmp(&totals[a as usize]));
    let scattered = Vec::from_iter((0..32_000).map(|_| rng.below(WIDTH) as u32));
    for (name, ids) in [("scattered", &scattered), ("likely", &likely)] {
        let edits = Vec::from_iter(ids[..64].iter().map(|&id| Edit::new(0, id, 4.0 * rng.unit() - 2.0)));
        let case = stepper(rows, config.clone(), RequestState::new(top_k().with_seed(1), &[0]), None, &edits);
        bench.run(&format!("ways_in/edits/{name}"), case, "top_k", plain(rows, top_k()));
    }
    for (name, params) in [
        ("entropy", top_k().with_return_entropy(true)),
        ("token_logprobs", top_k().with_logprob_token_ids(scattered[..256].iter().copied())),
        ("kept", top_k().with_return_kept(true)),
    ] {
        bench.run(&format!("ways_in/{name}"), plain(rows, params), "top_k", plain(rows, top_k()));
    }

    // As in text, the nth commonest token comes about 1/n as often as the commonest.
    let text = Vec::from_iter((0..32_000).map(|_| likely[(WIDTH as f32).powf(rng.unit()) as usize - 1]));
    let penalised = top_k().with_repetition_penalty(1.1).with_frequency_penalty(0.2);
    let plain_cases = main_cases().map(|(name, params)| (name, params, &text[..]));
    let histories =
        [("penalties/100", &text[..100]), ("penalties/text", &text), ("penalties/scattered", &scattered)];
    for (name, params, history) in
        plain_cases.into_iter().chain(histories.map(|(name, it)| (name, penalised.clone(), it)))
    {
        let (params, position) = (params.with_seed(1), history.len() / 2);
        let state = RequestState::new(params.clone(), &history[..position]).with_output(&history[position..]);
        let mut calls = 0;
        let one_call = |row: usize| {
            calls += 1;
            let query = Query::new(&params, history, position).with_child_index(calls);
            let outcome = logitguard::sample(Logits::new(&rows[row], WIDTH).unwrap(), query).unwrap();
            assert_eq!(black_box(outcome.tokens().unwrap()).len(), 1);
        };
        let step = stepper(rows, config.clone(), state, None, &[]);
        bench.run(&format!("ways_in/one_call/{name}"), one_call, "a slot's step", step);
    }
}

fn filters(bench: &mut Comparison, rows: &[Vec<f32>]) {
    type Setter = fn(SamplingParams) -> SamplingParams;
    let filters: [(&str, Setter); 3] = [
        ("top_n_sigma", |it| it.with_top_n_sigma(1.0)),
        ("typical_p", |it| it.with_typical_p(0.9)),
        ("xtc", |it| it.with_xtc_probability(1.0)),
    ];
    for (name, set) in filters {
        against_read(bench, &format!("filters/{name}/alone"), rows, set(SamplingParams::new()));
        bench.run(&format!("filters/{name}/added"), plain(rows, set(top_k())), "top_k", plain(rows, top_k()));
    }

    let after = |params: &SamplingParams, history: &[u32]| {
        let state = RequestState::new(params.clone().with_seed(1), history);
        // Rolling back at every step keeps the history's end as it is.
        let mut sampler = Sampler::cpu(SamplerConfig::new(WIDTH)).unwrap();
        let slots = [sampler.resume(&state).unwrap()];
        move |row: usize| {
            let ticket = sampler.submit(Logits::new(&rows[row], WIDTH).unwrap(), &slots).unwrap();
            assert_eq!(black_box(sampler.wait(ticket).unwrap().next().unwrap()).tokens().unwrap().len(), 1);
            sampler.truncate(slots[0], 0).unwrap();
        }
    };
    let mut rng = Rng(3);
    let text = Vec::from_iter((0..1 << 17).map(|_| (WIDTH as f32).powf(rng.unit()) as u32 - 1));
    let (dry, same) = (top_k().with_dry_multiplier(0.8), vec![5; 1 << 17]);
    bench.run("repeats/dry/64", after(&dry, &text), "top_k", after(&top_k(), &text));
    for (name, params) in
        [("dry", dry.with_dry_penalty_last_n(-1)), ("ngrams", top_k().with_no_repeat_ngram_size(4))]
    {
        bench.run(&format!("repeats/{name}/text"), after(&params, &text), "top_k", after(&top_k(), &text));
        let tenth = after(&params, &same[..13_107]);
        bench.run(&format!("repeats/{name}/one_token"), after(&params, &same), "a tenth as long", tenth);
    }
}

fn hard_rows(bench: &mut Comparison, real: &[Vec<f32>]) {
    against_read(bench, "hard/real/hot", real, SamplingParams::new().with_temperature(2.0).with_top_p(0.99));
    for kind in [
        RowKind::Constant,
        RowKind::Ascending,
        RowKind::Descending,
        RowKind::NarrowBand,
        RowKind::NarrowBandWithOutlier,
    ] {
        let rows: Vec<_> = (0..ROWS as u64).map(|seed| kind.row(WIDTH, seed)).collect();
        against_read(bench, &format!("hard/{kind:?}/top_k"), &rows, top_k());
        against_read(bench, &format!("hard/{kind:?}/top_p"), &rows, SamplingParams::new().with_top_p(0.95));
    }
}

fn stop_rules(bench: &mut Comparison, rows: &[Vec<f32>]) {
    let declared = DegenerateTokens::new([2, WIDTH as u32 - 1]).unwrap();
    let greedy_after = |output: usize| {
        let state = RequestState::new(SamplingParams::greedy(), &[0]).with_output(&vec![5; output]);
        stepper(rows, SamplerConfig::new(WIDTH).with_degenerate_tokens(declared.clone()), state, None, &[])
    };
    bench.run("stops/declared", greedy_after(0), "none declared", plain(rows, SamplingParams::greedy()));
    bench.run("stops/output_100000", greedy_after(100_000), "output of 1,000", greedy_after(1000));

    let rule = RepetitionDetection::new(1..=1024, 1024);
    let state = RequestState::new(SamplingParams::greedy().with_repetition_detection(rule), &[0]);
    let looping =
        stepper(rows, SamplerConfig::new(WIDTH), state.with_output(&Vec::from_iter(0..2048)), None, &[]);
    bench.run("stops/loops", looping, "no rule", plain(rows, SamplingParams::greedy()));
}

/// A greedy step with the row checks, against one without. A narrower row gives them less to hide behind.
fn row_checks<T: Element>(bench: &mut Comparison, narrow: fn(f32) -> T) {
    for width in [WIDTH, common::REAL_WIDTH] {
        let row = |row| Vec::from_iter(real_row_of_width(row, width).into_iter().map(narrow));
        let rows = Vec::from_iter((0..ROWS).map(row));
        let [checked, plain] = [true, false].map(|checks| {
            let config = SamplerConfig::new(width).with_row_checks(checks);
            stepper(&rows, config, RequestState::new(SamplingParams::greedy(), &[0]), None, &[])
        });
        bench.run(&format!("row_checks/{:?}/{width}", T::DTYPE).to_lowercase(), checked, "no checks", plain);
    }
}

fn main() {
    let mut bench = Comparison::new();
    let rows: Vec<_> = (0..ROWS).map(|row| real_row_of_width(row, WIDTH)).collect();
    for (name, params) in main_cases() {
        against_read(&mut bench, &format!("f32/{name}"), &rows, params);
    }
    dtypes(&mut bench, &rows, bf16::from_f32);
    dtypes(&mut bench, &rows, f16::from_f32);
    options(&mut bench, &rows);
    ways_in(&mut bench, &rows);
    filters(&mut bench, &rows);
    hard_rows(&mut bench, &rows);
    stop_rules(&mut bench, &rows);
    row_checks(&mut bench, f32::from);
    row_checks(&mut bench, bf16::from_f32);
    bench.print();
}

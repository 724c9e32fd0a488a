//! Top-k, NaN counting, the sampling step and admission on a GPU:
//! `cargo bench --features cuda --bench gpu`. docs/gpu-bundle.md explains the cases.
//!
//! No kernel here only reads. `copy` is a device-to-device copy, whose time is halved to stand for a
//! plain read; `nan_count` is the nearest that our own kernels come to one.
#![allow(unsafe_code)]

#[path = "gpu/batch.rs"]
mod batch;
#[path = "gpu/cases.rs"]
mod cases;
#[path = "../tests/common/mod.rs"]
mod common;
#[path = "gpu/figures.rs"]
mod figures;
#[path = "gpu/inputs.rs"]
mod inputs;
#[cfg(all(feature = "cudarc-0-19", feature = "nccl"))]
#[path = "../examples/nccl_shards.rs"]
mod nccl_shards;
#[path = "gpu/timer.rs"]
mod timer;

use batch::Batch;
use cases::Case;
use common::REAL_ROWS;
use common::cuda::{Device, Graph};
use figures::Figures;
use inputs::{Inputs, beyond_l2};
use logitguard::half::bf16;
use logitguard::topk::{DeviceSelection, TopK, TopKParams};
use logitguard::{Element, Outcomes};
use timer::{Timer, on_host};

struct Bench {
    figures: Figures,
    device: Device,
    timer: Timer,
    beyond_l2: usize,
}

/// A line of gpu/shapes.txt.
#[derive(Clone, Copy)]
struct Shape {
    vocab_size: usize,
    /// Requests. With drafts, each has several rows.
    batch: usize,
    all_cases: bool,
}

impl Shape {
    fn parse(text: &str) -> Self {
        let [vocab_size, batch, cases @ ("all" | "main")] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("`{text}` is not VOCABULARY BATCH all|main");
        };
        Self {
            vocab_size: vocab_size.parse().unwrap(),
            batch: batch.parse().unwrap(),
            all_cases: cases == "all",
        }
    }

    fn title<T: Element>(self) -> String {
        format!("{:?} {} {}", T::DTYPE, self.vocab_size, self.batch).to_lowercase()
    }
}

fn main() {
    // A program of its own would add a third copy of the kernels to the bundle.
    #[cfg(all(feature = "cudarc-0-19", feature = "nccl"))]
    if std::env::args().any(|argument| argument == "--nccl") {
        return nccl_shards::main().unwrap();
    }
    let Some(device) = Device::open() else { return };
    let name = device.stream.device_name().unwrap();
    let emulated = name.contains("emulator");
    println!("device: {name}");
    if emulated {
        println!("EMULATED: the kernels run on the CPU, and every figure below is meaningless.");
    }
    let beyond_l2 = beyond_l2(emulated);
    let timer = Timer::new(&device, beyond_l2);
    let mut bench = Bench { figures: Figures::new(emulated), device, timer, beyond_l2 };
    let place = if emulated { "emulator " } else { "gpu " };
    for line in include_str!("gpu/shapes.txt").lines() {
        let Some(shape) = line.strip_prefix(place).map(Shape::parse) else { continue };
        bench.shape(shape, bf16::from_f32);
        bench.shape(shape, f32::from);
        if shape.all_cases {
            cases::admissions(shape.vocab_size).iter().for_each(|case| bench.admission(case, shape));
        }
    }
}

impl Bench {
    fn shape<T: Element + bytemuck::Pod>(&mut self, shape: Shape, narrow: fn(f32) -> T) {
        let (device, beyond_l2, title) = (self.device.clone(), self.beyond_l2, shape.title::<T>());
        let rows = |span| Inputs::new(&device, shape.vocab_size, shape.batch * span, beyond_l2, narrow);
        let inputs = rows(1);
        self.copy_and_top_k(&title, &inputs);
        let mut steps = cases::main_steps(shape.vocab_size);
        if shape.all_cases {
            steps.extend(cases::other_steps(shape.vocab_size));
        }
        for case in &steps {
            let with_drafts = (case.drafts > 0).then(|| rows(case.span()));
            self.step(case, shape, with_drafts.as_ref().unwrap_or(&inputs));
        }
    }

    fn copy_and_top_k<T: Element + bytemuck::Pod>(&mut self, title: &str, inputs: &Inputs<T>) {
        let mut copy = self.device.alloc(inputs.size());
        self.kernels("copy", title, inputs, |turn| inputs.copy(turn, &mut copy));

        let mut topk = TopK::cuda(&self.device.stream).unwrap();
        let mut counts = self.device.alloc(inputs.batch);
        self.kernels("nan_count", title, inputs, |turn| {
            inputs
                .with_logits(turn, |logits| topk.queue_count_nans(logits, None, counts.slice_mut()))
                .unwrap();
        });
        for k in [50, 512, 2048] {
            let params = TopKParams::new(k).with_values(true);
            let mut indices = self.device.alloc(inputs.batch * k);
            let mut values = self.device.alloc(inputs.batch * k);
            self.kernels(&format!("top_k_{k}"), title, inputs, |turn| {
                let out = DeviceSelection::new(indices.slice_mut(), counts.slice_mut())
                    .with_values(values.slice_mut());
                inputs.with_logits(turn, |logits| topk.queue_select(logits, None, &params, out)).unwrap();
            });
        }
    }

    /// A graph for each of the first batches, each launched once, as a first launch is slow.
    fn graphs<T>(&self, inputs: &Inputs<T>, mut queue: impl FnMut(usize)) -> Vec<Graph> {
        let graphs: Vec<_> =
            (0..inputs.batches.min(REAL_ROWS)).map(|turn| self.device.capture(|| queue(turn))).collect();
        graphs.iter().for_each(Graph::launch);
        graphs
    }

    fn kernels<T>(&mut self, case: &str, title: &str, inputs: &Inputs<T>, queue: impl FnMut(usize)) {
        let graphs = self.graphs(inputs, queue);
        self.figures.measure("kernels", case, title, |turn| self.timer.time(&graphs[turn % graphs.len()]));
    }

    fn step<T: Element + bytemuck::Pod>(&mut self, case: &Case, shape: Shape, inputs: &Inputs<T>) {
        let title = shape.title::<T>();
        let mut batch = Batch::new(case, shape.batch, &self.device.stream);
        let graphs = self
            .graphs(inputs, |turn| inputs.with_logits(turn, |logits| batch.sampler.launch(logits)).unwrap());
        batch.admit_all();
        self.figures.measure("kernels", case.name, &title, |turn| {
            let turn = turn % graphs.len();
            batch.draft(inputs, turn);
            let (sampler, step) = batch.step();
            sampler.prepare(step).unwrap();
            let time = self.timer.time(&graphs[turn]);
            let ticket = sampler.collect().unwrap();
            let outcomes = sampler.wait(ticket).unwrap();
            batch.finish_step(outcomes);
            time
        });
        // Events cannot see the host's share, so this one is by the host's clock.
        self.figures.measure("submit_wait", case.name, &title, |turn| {
            batch.draft(inputs, turn);
            self.device.stream.synchronize().unwrap();
            let (time, outcomes) = on_host(|| submit_and_wait(&mut batch, inputs, turn));
            batch.finish_step(outcomes);
            time
        });
    }

    /// The life of a batch of requests: admission, one step and release. Each figure is one part of it.
    fn admission(&mut self, case: &Case, shape: Shape) {
        let inputs = Inputs::new(&self.device, shape.vocab_size, shape.batch, self.beyond_l2, bf16::from_f32);
        let mut batch = Batch::new(case, shape.batch, &self.device.stream);
        for (what, busy, part) in
            [("admit", false, 0), ("admit_busy", true, 0), ("first_step", false, 1), ("release", false, 2)]
        {
            self.figures.measure(what, case.name, &shape.title::<bf16>(), |turn| {
                self.device.stream.synchronize().unwrap();
                if busy {
                    self.timer.occupy_stream();
                }
                let (admit, ()) = on_host(|| batch.admit_all());
                let (first_step, mut outcomes) = on_host(|| submit_and_wait(&mut batch, &inputs, turn));
                assert!(outcomes.all(|outcome| outcome.tokens().is_ok_and(|tokens| tokens.len() == 1)));
                let (release, ()) = on_host(|| batch.release_all());
                [admit, first_step, release][part]
            });
        }
    }
}

fn submit_and_wait<T: Element + bytemuck::Pod>(
    batch: &mut Batch<'_>,
    inputs: &Inputs<T>,
    turn: usize,
) -> Outcomes {
    let (sampler, step) = batch.step();
    let ticket = inputs.with_logits(turn, |logits| sampler.submit(logits, step)).unwrap();
    sampler.wait(ticket).unwrap()
}

//! Both draws on the rows of three real models: `scripts/record-rows`, then `cargo bench --bench rows [FILTER]`.

mod support;

use std::path::Path;

use logitguard::{DrawMethod, SamplingParams};
use support::recorded::Recorded;
use support::rounds::{Timing, time_rows};

const MODELS: [&str; 3] = ["xlm-r", "smollm2", "gpt2"];

fn cases() -> Vec<(String, SamplingParams)> {
    let top_p = SamplingParams::new().with_top_p(0.95);
    let wide = [
        ("temperature 1", SamplingParams::new()),
        ("top-p 0.95", top_p.clone()),
        ("top-p at T = 1.5", top_p.clone().with_temperature(1.5)),
        ("top-p with penalties", top_p.with_repetition_penalty(1.1).with_presence_penalty(0.5)),
        ("top-k", support::top_k()),
    ];
    let mut cases = vec![("Greedy".to_owned(), SamplingParams::greedy())];
    for draw in [DrawMethod::Cumulative, DrawMethod::Gumbel] {
        cases
            .extend(wide.clone().map(|(name, params)| (format!("{draw:?}: {name}"), params.with_draw(draw))));
    }
    cases
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/rows");
    let models = MODELS.iter().map(|model| Recorded::read(&folder.join(format!("{model}.safetensors"))));
    let models = models.collect::<Result<Vec<_>, _>>()?;
    println!("| Bare reads: mean (worst row), and mean us | {} |\n|---|---|---|---|", MODELS.join(" | "));
    for (name, params) in cases().into_iter().filter(|(name, _)| name.contains(&filter)) {
        print!("| {name} |");
        for model in &models {
            let Timing { mean, worst, read } = time_rows(&model.rows, model.stepper(params.clone())?);
            print!(" {:.1} ({:.1}), {mean:.1} |", mean / read, worst / read);
        }
        println!();
    }
    Ok(())
}

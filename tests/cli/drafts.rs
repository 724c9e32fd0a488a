//! SmolLM2-135M-Instruct drafts for SmolLM2-360M-Instruct. Both are downloaded once.

use logitguard::model::{Batch, KvLayout, Model};
use logitguard::models::Checkpoint;
use logitguard::{DrawMethod, Logits, Query, SamplingParams, TokenId};
use serde_json::json;

use crate::{jsonl, logitguard, tiny_chat_model};

const TARGET: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const DRAFTER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The rows that gave the last `count` of `tokens`.
fn rows(model: &mut impl Model, tokens: &[TokenId], count: usize) -> Vec<Vec<f32>> {
    let mut batch = Batch::new();
    batch.push(&tokens[..tokens.len() - 1], 0, &[0], count).unwrap();
    let logits = model.forward(&batch).unwrap();
    (0..count).map(|row| logits.copy_row(row).unwrap()).collect()
}

/// What rejection sampling accepts: the probability that the two rows have in common.
fn overlap(rows: [&[f32]; 2]) -> f64 {
    let [target, drafter] = rows.map(|row| {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        row.iter().map(move |&logit| f64::from(logit).exp() / total)
    });
    target.zip(drafter).map(|(a, b)| a.min(b)).sum()
}

fn agreement(rows: [&[f32]; 2], draw: DrawMethod, seed: u64) -> f64 {
    const DRAWS: usize = 32;
    let params = SamplingParams::new().with_seed(seed).with_draw(draw);
    let agree = |&position: &usize| {
        let query = Query::new(&params, &[], position);
        let [a, b] = rows.map(|row| logitguard::sample(Logits::new(row, row.len()).unwrap(), query).unwrap());
        a.tokens() == b.tokens()
    };
    (0..DRAWS).filter(agree).count() as f64 / DRAWS as f64
}

#[test]
fn a_real_drafter_changes_no_text_and_is_accepted_nearly_as_often_as_by_rejection_sampling() {
    let prompts = [
        "Write a story about a ferry.",
        "Why are there tides?",
        "Plan a picnic.",
        "Describe your ideal city.",
        "Explain why the sky is blue.",
        "Write a Python function that adds two numbers.",
    ];
    let input = jsonl(prompts.map(|prompt| json!({"prompt": prompt})));
    let flags = "generate --input - --draw gumbel --seed 1 --max-tokens 48 --no-sampling-defaults --model";
    let run = |more: &[&str]| {
        logitguard(&[&Vec::from_iter(flags.split(' ')), &[TARGET][..], more].concat(), &input).exited(0)
    };
    let (alone, drafted) = (run(&[]), run(&["--draft-model", DRAFTER]));
    assert_eq!(drafted.stdout, alone.stdout);
    assert_eq!(run(&["--draft-tokens", "3"]).stdout, alone.stdout);
    assert!(
        drafted.stderr.contains("drafts accepted: ") && !drafted.stderr.contains("drafter"),
        "{}",
        drafted.stderr
    );

    let mut models = [TARGET, DRAFTER].map(|name| Checkpoint::open(name).unwrap().load_model(2).unwrap());
    models.iter_mut().for_each(|model| model.allocate_kv(KvLayout::new(1, 256).unwrap()).unwrap());
    let (mut rejection, mut gumbel, mut cumulative, mut seed) = (0.0, 0.0, 0.0, 0);
    for line in alone.lines() {
        let [prompt, output]: [Vec<TokenId>; 2] =
            ["prompt_token_ids", "token_ids"].map(|key| serde_json::from_value(line[key].clone()).unwrap());
        let [target, drafter] =
            models.each_mut().map(|it| rows(it, &[&prompt[..], &output].concat(), output.len()));
        for (target, drafter) in target.iter().zip(&drafter) {
            seed += 1;
            rejection += overlap([target, drafter]);
            gumbel += agreement([target, drafter], DrawMethod::Gumbel, seed);
            cumulative += agreement([target, drafter], DrawMethod::Cumulative, seed);
        }
    }
    let shares = [rejection, gumbel, cumulative].map(|sum| sum / seed as f64);
    println!("accepted by rejection sampling, Gumbel and cumulative, over {seed} rows: {shares:.3?}");
    assert!(gumbel >= 0.92 * rejection && gumbel > cumulative, "{shares:?}");
}

#[test]
fn a_drafter_with_other_tokens_is_refused() {
    let (model, drafter) = (tiny_chat_model(), tiny_chat_model());
    let file = drafter.path().join("tokenizer.json");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("<|end|>", "<|eot|>")).unwrap();
    let [model, drafter] = [&model, &drafter].map(|dir| dir.path().to_str().unwrap());
    let run = logitguard(&["generate", "hi", "--model", model, "--draft-model", drafter], "").exited(2);
    assert!(run.stderr.contains("another vocabulary than the model: token 200"), "{}", run.stderr);
}

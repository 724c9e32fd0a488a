//! `generate`: a streamed chat answer, or a file of requests.

mod batch;
mod flags;
mod params;

use std::io::{IsTerminal, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use logitguard::engine::{Engine, Event};
use logitguard::health::Health;
use logitguard::model::Model;
use logitguard::{SamplerConfig, SamplingParams, Stats, limits};

use crate::failure::{Exit, Failure, Status};
use crate::jsonl::{Lines, Object};
use crate::setup::{EngineArgs, draft_report};
use crate::stderr::note;
use params::Params;

#[derive(clap::Args)]
pub struct Args {
    /// The user's message [default: standard input]
    prompt: Option<String>,
    /// Run JSON Lines of {"prompt" or "prompt_token_ids", "params"}, with the flags as defaults
    /// ("-" is standard input); implies --json
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    input: Option<PathBuf>,
    /// Print one line of JSON for each request, in input order
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    params: flags::ParamFlags,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Exit {
    let defaults = args.params.to_object();
    let params = Params::parse(defaults.clone(), &SamplingParams::new()).map_err(Failure::Input)?;
    // What can be refused without the model is refused before it is downloaded.
    params
        .sampling
        .validate_without_model(&args.engine.sampler.configure(SamplerConfig::new(limits::MAX_VOCAB_SIZE)))?;

    if let Some(path) = &args.input {
        let lines = Lines::read(path)?;
        return batch::run(args.engine.load()?, lines.objects(), &defaults);
    }
    let prompt = match &args.prompt {
        Some(prompt) => prompt.clone(),
        None => piped_prompt()?,
    };
    if args.json {
        let line = Object::from_iter([("prompt".to_owned(), prompt.into())]);
        return batch::run(args.engine.load()?, [(1, Ok(line))].into_iter(), &defaults);
    }
    if args.params.needs_json() {
        return Err(Failure::Input("logprobs, and -n above 1, need --json".into()));
    }
    stream(args, &prompt, defaults)
}

/// UTF-8 or, with a byte order mark, UTF-16. Any line ending is read as a line feed.
fn piped_prompt() -> Result<String, Failure> {
    let unreadable = |cause: String| Failure::Input(format!("cannot read the prompt: {cause}"));
    let (mut stdin, mut bytes) = (std::io::stdin(), Vec::new());
    if !stdin.is_terminal() {
        stdin.read_to_end(&mut bytes).map_err(|error| unreadable(error.to_string()))?;
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(unreadable(format!("it is not valid {}", encoding.name())));
    }
    match text.trim_end() {
        "" => Err(Failure::Input("give a prompt, or --input FILE".into())),
        text => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
    }
}

fn stream(args: &Args, prompt: &str, params: Object) -> Exit {
    let mut loaded = args.engine.load()?;
    let params = Params::parse(params, &loaded.default_params).map_err(Failure::Input)?;
    let request = params.into_request(loaded.chat_prompt(prompt).map_err(Failure::Input)?);
    let (engine, mut stdout) = (&mut loaded.engine, std::io::stdout());
    let (handle, started) = (engine.submit(request)?, Instant::now());
    let mut line_is_open = false;
    while engine.open_requests() > 0 {
        for event in engine.step() {
            if let Event::Delta(delta) = event {
                line_is_open |= !delta.text.is_empty();
                write!(stdout, "{}", delta.text)?;
                stdout.flush()?;
            }
        }
    }
    if line_is_open {
        writeln!(stdout)?;
    }
    let elapsed = started.elapsed();
    let status = settle_health(engine);
    let completion = engine.wait(&handle)?;
    let (seed, choice) = (completion.seed, &completion.choices[0]);
    if choice.corrupted {
        note(format_args!("warning: the answer went past corrupt logits ({} NaN)", choice.nan_count));
    }
    note(format_args!(
        "{}; finish: {}; seed: {seed}",
        summary(engine.stats(), elapsed),
        choice.finish.reason()
    ));
    Ok(status)
}

/// Finishes any background audits. After any failure or corruption, runs the engine's health check and reports its
/// verdict.
fn settle_health(engine: &mut Engine<impl Model>) -> Status {
    while engine.open_audits() > 0 {
        engine.step();
    }
    let stats = engine.stats();
    if stats.audits_failed > 0 {
        note(format_args!(
            "audits failed: {} of {}",
            stats.audits_failed,
            stats.audits_failed + stats.audits_passed
        ));
    }
    if *engine.health() == Health::Healthy
        && stats.failed_requests + stats.corrupted_requests + stats.audits_failed == 0
    {
        return Status::AllWell;
    }
    engine.check_health();
    note(format_args!("health: {}", engine.health()));
    if *engine.health() == Health::Healthy { Status::AllWell } else { Status::RequestFailed }
}

fn summary(stats: Stats, elapsed: Duration) -> String {
    let (tokens, seconds) = (stats.generated_tokens, elapsed.as_secs_f64().max(1e-9));
    let share = 100.0 * stats.sample.total.as_secs_f64() / seconds;
    let mut text = format!(
        "{tokens} tokens in {seconds:.2} s, prefill included: {:.1} tokens/s; sampler: {share:.2}% of the time",
        tokens as f64 / seconds
    );
    text.extend(draft_report(&stats).map(|report| format!("; {report}")));
    if stats.pauses > 0 {
        text += &format!("; pauses: {}", stats.pauses);
    }
    text
}

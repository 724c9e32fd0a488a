//! `baseline`: records hashes of a few fixed generations, or checks them.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use logitguard::BoxError;
use logitguard::baseline::{
    Baseline, BaselineError, Case, Environment, Origin, Outputs, Suite, generate_text,
};

use crate::failure::{Exit, Failure, Status};
use crate::setup::{EngineArgs, Loaded};
use crate::stderr::note;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

// Both hide --overlap, since they always run with it and without, and --trust-special-tokens, since
// their prompts are not chats.
#[derive(clap::Subcommand)]
enum Action {
    /// Runs three prompts twice, with overlap off and on, and writes the hashes of their outputs.
    #[command(after_help = "Exit status: 0 if the file was written, 1 if a generation failed or the two \
                            runs differ, 2 for bad usage or input.")]
    #[command(mut_arg("overlap", |flag| flag.hide(true)))]
    #[command(mut_arg("trust_special_tokens", |flag| flag.hide(true)))]
    Record {
        /// The file to write, as JSON whatever its extension
        file: PathBuf,
        #[command(flatten)]
        engine: EngineArgs,
    },
    /// Runs the prompts again, on the file's model unless --model is given, and lists what differs.
    #[command(after_help = "Exit status: 0 if all match, 1 for a mismatch, a failed generation or a \
                            duplicate, missing or extra entry, 2 for another environment or bad input.")]
    #[command(mut_arg("overlap", |flag| flag.hide(true)))]
    #[command(mut_arg("trust_special_tokens", |flag| flag.hide(true)))]
    #[command(mut_arg("model", |flag| flag.default_value(None)))]
    Check {
        /// A file from `baseline record`
        file: PathBuf,
        /// Compare even if the model or the environment differs from the file's
        #[arg(long)]
        force_env: bool,
        #[command(flatten)]
        engine: EngineArgs,
    },
}

pub fn run(args: Args) -> Exit {
    match args.action {
        Action::Record { file, engine } => record(&file, engine),
        Action::Check { file, force_env, engine } => check(&file, force_env, engine),
    }
}

fn record(path: &Path, args: EngineArgs) -> Exit {
    let unwritable =
        |cause: &dyn Display| Failure::Input(format!("cannot write {}: {cause}", path.display()));
    // Common mistakes in the path are refused before the model is downloaded and run.
    if path.is_dir() {
        return Err(unwritable(&"it is a folder"));
    }
    if path.parent().is_some_and(|folder| !Path::new(".").join(folder).is_dir()) {
        return Err(unwritable(&"its folder does not exist"));
    }
    let mut origin = origin(&args)?;
    if let Some(commit) = commit() {
        origin = origin.with_commit(commit);
    }
    match with_pipeline(args, |pipeline| Suite::text().record(&origin, pipeline))? {
        Ok(baseline) => {
            baseline.write(path).map_err(|error| unwritable(&error))?;
            writeln!(
                std::io::stdout(),
                "recorded {} entries in {}",
                baseline.entries().len(),
                path.display()
            )?;
            Ok(Status::AllWell)
        }
        Err(error) => {
            note(format_args!("error: nothing was recorded: {error}"));
            Ok(Status::RequestFailed)
        }
    }
}

fn check(path: &Path, force_env: bool, mut args: EngineArgs) -> Exit {
    let baseline = Baseline::read(path)
        .map_err(|error| Failure::Input(format!("cannot read {}: {error}", path.display())))?;
    let recorded = baseline.origin();
    if args.model.as_ref().is_none_or(|given| is_same_folder(given, recorded.model())) {
        let pinned = recorded.model().split_once('@').filter(|_| !Path::new(recorded.model()).exists());
        args.model = Some(pinned.map_or(recorded.model(), |(id, _)| id).to_owned());
        args.revision = args.revision.or(pinned.map(|(_, revision)| revision.to_owned()));
    }
    let differences = recorded.differences(&origin(&args)?);
    if !differences.is_empty() {
        let error = BaselineError::Environment(differences);
        if !force_env {
            return Err(Failure::Input(format!("{error}\nrecord a baseline here, or pass --force-env")));
        }
        note(format_args!("warning: {error}"));
    }
    let report = with_pipeline(args, |pipeline| Suite::text().check_forced(&baseline, pipeline))?;
    writeln!(std::io::stdout(), "{report}")?;
    Ok(if report.is_clean() { Status::AllWell } else { Status::RequestFailed })
}

fn origin(args: &EngineArgs) -> Result<Origin, Failure> {
    let model = args.revision.as_ref().map_or(args.model().to_owned(), |it| format!("{}@{it}", args.model()));
    Ok(Origin::new(model, Environment::detect(args.sampler.backend())?))
}

fn is_same_folder(a: &str, b: &str) -> bool {
    matches!((std::fs::canonicalize(a), std::fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

fn commit() -> Option<String> {
    let git = std::process::Command::new("git").args(["rev-parse", "HEAD"]).output().ok();
    git.filter(|output| output.status.success())
        .and_then(|output| String::from_utf8(output.stdout).ok())
        .or_else(|| std::env::var("LOGITGUARD_COMMIT").ok())
        .map(|commit| commit.trim().to_owned())
        .filter(|commit| !commit.is_empty())
}

type Pipeline<'a> = &'a mut dyn FnMut(&Case, &mut Outputs) -> Result<(), BoxError>;

/// Gives `work` a pipeline that generates text, and that loads the model again whenever a case switches
/// overlap. If the model cannot be loaded, that error replaces the result: it is no finding about outputs.
fn with_pipeline<T>(mut args: EngineArgs, work: impl FnOnce(Pipeline) -> T) -> Result<T, Failure> {
    let mut loaded: Option<Result<Loaded, Failure>> = None;
    let result = work(&mut |case, outputs| {
        if args.overlap != case.async_mode() {
            args.overlap = case.async_mode();
            // Dropped first, so that two copies of the weights are never held.
            loaded.take_if(|loaded| loaded.is_ok());
        }
        let Ok(Loaded { engine, tokenizer: Some(tokenizer), .. }) = loaded.get_or_insert_with(|| load(&args))
        else {
            return Err("the model is not loaded".into());
        };
        note(format_args!("running {}", case.id()));
        // Not as a chat: some templates hold today's date, and base models have none.
        generate_text(engine, &tokenizer.encode(case.prompt())?, case, outputs)
    });
    loaded.transpose().map(|_| result)
}

fn load(args: &EngineArgs) -> Result<Loaded, Failure> {
    let loaded = args.load()?;
    match loaded.tokenizer {
        Some(_) => Ok(loaded),
        None => {
            Err(Failure::Input(format!("{} has no tokenizer.json, which a baseline needs", args.model())))
        }
    }
}

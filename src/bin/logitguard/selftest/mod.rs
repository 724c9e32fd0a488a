//! `selftest`: compares a backend with known answers and with the `reference` backend, on this machine.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod driver;
mod known;
mod rows;
mod sampling;
mod scenario;
mod stops;
mod topk;

use std::io::Write;

use logitguard::Backend;
use logitguard::counters::Counters;

use crate::failure::{Exit, Failure, Status};
use crate::setup::BackendName;

#[derive(clap::Args)]
pub struct Args {
    /// The backend to test
    #[arg(long, value_enum, default_value = "cpu")]
    backend: BackendName,
    /// Use fewer and smaller rows, as for a run under compute-sanitizer
    #[arg(long)]
    quick: bool,
}

/// How many rows a check gave the backend, or the first thing that went wrong.
type Checked<T = usize> = Result<T, Box<dyn std::error::Error>>;
type Check = (&'static str, fn(&Subject) -> Checked);

const CHECKS: &[Check] = &[
    ("known answers", known::answers),
    ("kinds of row", sampling::kinds_of_row),
    ("vocabulary sizes", sampling::vocabulary_sizes),
    ("parameters", sampling::parameters),
    ("NaN, infinity and the row checks", sampling::corrupt_rows),
    ("grammar masks", sampling::masks),
    ("drafts", sampling::drafts),
    ("stop rules and degenerate runs", stops::rules),
    ("a batch larger than the grid", sampling::large_batch),
    ("two steps in flight", sampling::two_in_flight),
    ("top-k", topk::selections),
    ("NaN counts", topk::nan_counts),
];

/// What is being tested, and how hard.
struct Subject {
    backend: Backend,
    quick: bool,
    /// More rows than the device has blocks for at once.
    large_batch: usize,
}

impl Subject {
    fn size<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}

pub fn run(args: &Args) -> Exit {
    let backend = args.backend.into();
    let (name, multiprocessors, own_checks) = open(backend)?;
    // No card runs more than 32 blocks on a multiprocessor.
    let large_batch = multiprocessors * if args.quick { 4 } else { 32 } + 1;
    let subject = Subject { backend, quick: args.quick, large_batch };

    let mut out = std::io::stdout();
    writeln!(out, "device: {name}")?;
    let mut failed = 0;
    for (check, run) in CHECKS.iter().chain(own_checks) {
        match run(&subject) {
            Ok(rows) => writeln!(out, "ok      {check} ({rows} rows)")?,
            Err(cause) => {
                failed += 1;
                writeln!(out, "FAILED  {check}: {}", cause.to_string().replace('\n', "\n          "))?;
            }
        }
    }
    let checks = CHECKS.len() + own_checks.len();
    if failed > 0 {
        writeln!(out, "{failed} of {checks} checks FAILED on {name}")?;
        return Ok(Status::RequestFailed);
    }
    writeln!(out, "all {checks} {}checks passed on {name}", subject.size("quick ", ""))?;
    Ok(Status::AllWell)
}

/// The device's name, its multiprocessors, and the checks that only it has.
fn open(backend: Backend) -> Result<(String, usize, &'static [Check]), Failure> {
    #[cfg(feature = "cuda")]
    if backend == Backend::Cuda {
        // No sampler is built yet: if its start-up check fails, that is a failed test, not a missing device.
        let name = logitguard::cuda::Stream::new(0)?.device_name()?;
        let multiprocessors = driver::multiprocessors().map_err(|error| Failure::Input(error.to_string()))?;
        return Ok((name, multiprocessors, cuda::CHECKS));
    }
    logitguard::topk::TopK::new(backend, 1)?;
    let name = format!("{} host, backend {backend:?}", std::env::consts::ARCH).to_lowercase();
    Ok((name, 8, &[]))
}

/// `Debug` prints a float so that it reads back exactly, so equal text is equal bits.
fn same<T: std::fmt::Debug>(expected: T, actual: T, place: impl FnOnce() -> String) -> Checked<()> {
    let (expected, actual) = (format!("{expected:?}"), format!("{actual:?}"));
    if expected == actual {
        return Ok(());
    }
    Err(format!("{}\nexpected {expected}\nactual   {actual}", place()).into())
}

fn no_faults(counters: &Counters) -> Checked<()> {
    ["faults", "faults_large"]
        .iter()
        .try_for_each(|name| same(Some(0), counters.get(name), || format!("the counter `{name}`")))
}

//! `serve`: the HTTP server, with the process-wide parts that the library leaves to its caller.

use std::net::{TcpListener, ToSocketAddrs};
use std::num::NonZero;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use logitguard::counters::CounterLogger;
use logitguard::serve::Server;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::failure::{Exit, Failure, Status};
use crate::setup::{EngineArgs, draft_report};
use crate::signals::termination;
use crate::stderr::note;

/// Bounds of the latency histograms, in seconds.
const BUCKETS: [f64; 14] = [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0];
/// The exit status that shells give a command that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Ask for this key, as a bearer token or in x-api-key, on every route but /health
    #[arg(long, value_name = "KEY", env = "LOGITGUARD_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Requests that may be open beyond --max-batch; the next gets a 429
    #[arg(long, value_name = "N", default_value_t = 512)]
    max_queue: usize,
    /// The largest request body; a larger one gets a 413
    #[arg(long, value_name = "N", default_value_t = 2 << 20)]
    max_body_bytes: usize,
    /// The largest reply; a request that could pass it gets a 400, or without max_tokens may end with `length`
    #[arg(long, value_name = "N", default_value_t = 256 << 20)]
    max_reply_bytes: usize,
    /// Connections served at once; the next waits, and idle ones are closed to make room for it
    #[arg(long, value_name = "N", default_value = "4096")]
    max_connections: NonZero<usize>,
    /// The time for a request's headers to arrive, which is also the longest that a connection stays idle
    #[arg(long, value_name = "N", default_value = "10")]
    header_seconds: NonZero<u64>,
    /// The time that open requests have to finish after SIGTERM or Ctrl-C; another Ctrl-C cuts it short
    #[arg(long, value_name = "N", default_value_t = 20)]
    drain_seconds: u64,
    /// The name that clients give as the model [default: the value of --model]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Exit {
    let api_key = args.api_key.as_deref().map(api_key).transpose()?;
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false)
        .init();
    let unable = |cause: std::io::Error| {
        Failure::Input(format!("cannot serve on {}:{}: {cause}", args.host, args.port))
    };
    // For what runs beside the server: the upkeep of metrics, and signals.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().map_err(unable)?;
    let metrics = record_metrics(&runtime)?;

    let mut loaded = args.engine.load()?;
    let name = args.served_model_name.as_deref().unwrap_or(args.engine.model());
    let mut server = Server::new(name, loaded.tokenizer.clone())
        .with_default_params(&loaded.default_params)
        .with_max_queue(args.max_queue)
        .with_max_body_bytes(args.max_body_bytes)
        .with_max_reply_bytes(args.max_reply_bytes)
        .with_max_connections(args.max_connections.get())
        .with_header_time(Duration::from_secs(args.header_seconds.get()))
        .with_drain_time(Duration::from_secs(args.drain_seconds))
        .with_metrics(move || metrics.render());
    if let Some(key) = api_key {
        server = server.with_api_key(key);
    }
    let (listener, shutdown) = {
        let _inside = runtime.enter();
        (listen(args).map_err(unable)?, shutdown(&runtime).map_err(unable)?)
    };
    note(format_args!("listening on http://{}", listener.local_addr().map_err(unable)?));
    server.run(&mut loaded.engine, listener, shutdown).map_err(unable)?;
    if let Some(report) = draft_report(&loaded.engine.stats()) {
        note(format_args!("{report}"));
    }

    // Has the counters printed once, as the engine is dropped, even if periodic logging was off.
    loaded.engine.set_counter_logger(CounterLogger::new(Duration::MAX));
    Ok(Status::AllWell)
}

/// The key without what a file of secrets puts around it. Not a clap parser, whose errors print the value.
fn api_key(given: &str) -> Result<&str, Failure> {
    let key = given.trim_start_matches('\u{feff}').trim_ascii();
    let flaw = match key {
        "" => "is blank",
        _ if key.contains(|it: char| it.is_ascii_control() && it != '\t') => {
            "has a line break or another control character inside it, which no header can carry"
        }
        _ => return Ok(key),
    };
    Err(Failure::Input(format!("the API key (--api-key or LOGITGUARD_API_KEY) {flaw}")))
}

/// Resolves at the first signal. A Ctrl-C after that ends the process. Another SIGTERM does not, since
/// supervisors may send one both to the process and to its group.
fn shutdown(runtime: &Runtime) -> std::io::Result<impl Future<Output = ()> + use<>> {
    let (first, runtime) = (termination()?, runtime.handle().clone());
    Ok(async move {
        first.await;
        runtime.spawn(async {
            if tokio::signal::ctrl_c().await.is_ok() {
                std::process::exit(INTERRUPTED);
            }
        });
    })
}

/// The standard library's backlog of 128 would make a burst of clients wait for retransmissions.
fn listen(args: &Args) -> std::io::Result<TcpListener> {
    let mut addresses = (args.host.as_str(), args.port).to_socket_addrs()?;
    let address = addresses.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(1024)?.into_std()
}

fn record_metrics(runtime: &Runtime) -> Result<PrometheusHandle, Failure> {
    let metrics = PrometheusBuilder::new()
        .set_buckets(&BUCKETS)
        .and_then(PrometheusBuilder::install_recorder)
        .map_err(|cause| Failure::Input(format!("cannot record metrics: {cause}")))?;
    // The exporter keeps every sample until a scrape or an upkeep, and a scrape may never come.
    let upkeep = metrics.clone();
    runtime.spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

// Layer 10
//! A reference HTTP server: the OpenAI and Anthropic text APIs over an [`Engine`].
//!
//! The engine stays on the thread that calls [`Server::run`], and never waits for a client. The
//! server installs no global logger, metrics recorder or signal handler.

mod api;
mod connection;
mod driver;
mod job;
mod lanes;
mod reply;
mod routes;
mod upload;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::generating::engine::Engine;
use crate::models::Tokenizer;
use crate::rules::params::SamplingParams;
use crate::running::health::Health;
use crate::running::model::Model;
use driver::Command;
use lanes::Lanes;

/// After the drain, the time that clients have to read the rest of their replies.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// The settings of a server.
///
/// ```no_run
/// # fn serve(mut engine: logitguard::engine::Engine<impl logitguard::model::Model>) -> std::io::Result<()> {
/// let listener = std::net::TcpListener::bind("127.0.0.1:8000")?;
/// logitguard::serve::Server::new("my-model", None).run(&mut engine, listener, std::future::pending())
/// # }
/// ```
pub struct Server {
    model_name: String,
    tokenizer: Option<Tokenizer>,
    api_key: Option<String>,
    metrics: Option<Box<dyn Fn() -> String + Send + Sync>>,
    default_params: SamplingParams,
    max_queue: usize,
    max_body_bytes: usize,
    max_reply_bytes: usize,
    max_connections: usize,
    header_time: Duration,
    drain_time: Duration,
}

/// What the engine's thread and the routes share.
struct Shared {
    server: Server,
    sizes: api::Sizes,
    commands: mpsc::Sender<Command>,
    /// One permit for each request that may be open.
    places: Arc<Semaphore>,
    bodies: upload::Quota,
    parsers: Lanes,
    writers: Lanes,
    health: Mutex<Health>,
    draining: AtomicBool,
    started: u64,
}

impl Server {
    /// A server for the model that clients call `model_name`. Without a tokenizer it takes only
    /// prompts of token ids; with one, the engine needs its
    /// [vocabulary](crate::engine::EngineConfig::with_vocabulary).
    pub fn new(model_name: impl Into<String>, tokenizer: Option<Tokenizer>) -> Self {
        Self {
            model_name: model_name.into(),
            tokenizer,
            api_key: None,
            metrics: None,
            default_params: SamplingParams::new(),
            max_queue: 512,
            max_body_bytes: 2 << 20,
            max_reply_bytes: 256 << 20,
            max_connections: 4096,
            header_time: Duration::from_secs(10),
            drain_time: Duration::from_secs(20),
        }
    }

    settings! {
        /// Requests that may be open beyond one for each of the sampler's slots. The next gets a 429.
        /// Default: 512.
        max_queue, with_max_queue: usize;
        /// The largest request body. A larger one gets a 413. Default: 2 MiB.
        max_body_bytes, with_max_body_bytes: usize;
        /// The largest reply, whole or streamed. A request that could pass it gets a 400, unless it leaves
        /// its length open and there is room for 1,024 tokens in each sequence: then it ends before the
        /// limit. Default: 256 MiB.
        max_reply_bytes, with_max_reply_bytes: usize;
        /// Connections served at once: at least 1. The next waits, and idle ones are closed to make room
        /// for it. Default: 4,096.
        max_connections, with_max_connections: usize;
        /// The time for a request's headers to arrive, counted from the connection's start or its last
        /// reply. Then the connection is closed. Default: 10 s.
        header_time, with_header_time: Duration;
        /// The time that open requests have to finish at shutdown, before they fail. Default: 20 s.
        drain_time, with_drain_time: Duration;
    }

    /// Stands in for the parameters that a request leaves out, other than `seed`, `bad_words`,
    /// `max_tokens` and `logprobs`. See [`GenerationConfig`](crate::GenerationConfig).
    #[must_use]
    pub fn with_default_params(mut self, params: &SamplingParams) -> Self {
        self.default_params = params.clone();
        self
    }

    /// Asks for this key, as a bearer token or in `x-api-key`, on every route but `GET /health`.
    #[must_use]
    pub fn with_api_key(mut self, key: impl Into<String>) -> Self {
        self.api_key = Some(key.into());
        self
    }

    /// Answers `/metrics` with what `render` returns, in Prometheus's text format.
    #[must_use]
    pub fn with_metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.metrics = Some(Box::new(render));
        self
    }

    /// Serves until `shutdown` resolves and open requests have drained. It blocks, and runs the
    /// engine on this thread.
    ///
    /// # Errors
    /// If the listener cannot be used or threads cannot start, or if this thread belongs to an async
    /// runtime.
    ///
    /// # Panics
    /// A panic on this thread goes on to the caller, after the open requests have been failed.
    pub fn run<M: Model>(
        self,
        engine: &mut Engine<M>,
        listener: std::net::TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> std::io::Result<()> {
        if tokio::runtime::Handle::try_current().is_ok() {
            return Err(std::io::Error::other("the server needs a thread outside any async runtime"));
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("logitguard-http")
            .enable_all()
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            connection::Listener::new(listener, &self)?
        };
        describe_metrics();
        let places = self.max_queue.saturating_add(engine.runner().sampler().config().max_slots());
        let (commands, inbox) = mpsc::channel();
        let shared = Arc::new(Shared {
            sizes: api::Sizes::new(&self, engine),
            server: self,
            commands: commands.clone(),
            places: Arc::new(Semaphore::new(places.min(Semaphore::MAX_PERMITS))),
            bodies: upload::Quota::new(places),
            parsers: Lanes::start("logitguard-parse")?,
            writers: Lanes::start("logitguard-write")?,
            health: Mutex::new(engine.health().clone()),
            draining: AtomicBool::new(false),
            started: api::now(),
        });

        runtime.spawn(async move {
            shutdown.await;
            let _ = commands.send(Command::Drain);
        });
        // The port stays open through the drain, so that a load balancer can read `draining` from /health.
        let (drained, until_drained) = oneshot::channel::<()>();
        let http = runtime.spawn(listener.serve(routes::router(Arc::clone(&shared)), until_drained));

        // Unwinding drops every job's channel, which its client is told as `shutting_down`.
        let ended = catch_unwind(AssertUnwindSafe(|| driver::run(engine, &shared, inbox)));
        drop(drained);
        let _ = runtime.block_on(async { tokio::time::timeout(FLUSH_TIME, http).await });
        runtime.shutdown_background();
        ended.unwrap_or_else(|panic| resume_unwind(panic));
        Ok(())
    }
}

fn describe_metrics() {
    crate::running::stats::describe_metrics();
    metrics::describe_gauge!("logitguard_ready", "1 unless the engine is unhealthy.");
    metrics::describe_gauge!("logitguard_open_requests", "Requests that the engine has taken and not ended.");
    metrics::describe_gauge!("logitguard_free_kv_blocks", "KV blocks that nothing holds.");
    metrics::describe_counter!(
        "logitguard_http_failures_total",
        "Error replies and failed streams, by their code."
    );
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("model_name", &self.model_name)
            .field("max_queue", &self.max_queue)
            .field("max_body_bytes", &self.max_body_bytes)
            .field("max_reply_bytes", &self.max_reply_bytes)
            .field("max_connections", &self.max_connections)
            .finish_non_exhaustive()
    }
}

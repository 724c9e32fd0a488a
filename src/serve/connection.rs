//! Accepts connections, and bounds how many there are and how long each may do nothing.
//!
//! At the limit a newcomer waits, and the others are asked to make room: idle ones close at once, and busy
//! ones after their reply. So clients that keep their connections alive cannot keep a health check out.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::sleep;
use tokio_io_timeout::TimeoutWriter;

use super::Server;

/// How long a socket may take no bytes before it is closed, which frees its reply's place in the queue.
const STALL_TIME: Duration = Duration::from_secs(60);
/// A connection younger than this is not asked to make room, as its first request may be on its way.
const GRACE_TIME: Duration = Duration::from_secs(1);
/// The pause after an `accept` that failed for want of file descriptors or memory.
const RETRY_TIME: Duration = Duration::from_millis(50);
/// A connection's read buffer, which must hold all the headers of a request.
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Full,
    Closing,
}

pub(super) struct Listener {
    socket: TcpListener,
    http: http1::Builder,
    permits: Arc<Semaphore>,
    /// Each connection holds a receiver.
    state: watch::Sender<State>,
}

impl Listener {
    pub fn new(socket: std::net::TcpListener, server: &Server) -> std::io::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut http = http1::Builder::new();
        // hyper adds the time to an `Instant`, which can overflow.
        let header_time = server.header_time.min(Duration::from_secs(u32::MAX.into()));
        // Without `writev`, hyper may copy a whole reply into its buffer.
        http.timer(TokioTimer::new())
            .header_read_timeout(header_time)
            .max_header_size(BUFFER_BYTES)
            .max_buf_size(BUFFER_BYTES)
            .writev(true);
        Ok(Self {
            socket: TcpListener::from_std(socket)?,
            http,
            permits: Arc::new(Semaphore::new(server.max_connections.clamp(1, Semaphore::MAX_PERMITS))),
            state: watch::Sender::new(State::Open),
        })
    }

    /// Serves until `stop` resolves and every connection has finished its reply.
    pub async fn serve(self, router: Router, stop: impl Future) {
        let mut stop = pin!(stop);
        loop {
            tokio::select! {
                Some((socket, permit)) = self.accept() => self.spawn(socket, permit, router.clone()),
                _ = &mut stop => break,
            }
        }
        drop(self.socket);
        self.state.send_replace(State::Closing);
        self.state.closed().await;
    }

    async fn accept(&self) -> Option<(TcpStream, OwnedSemaphorePermit)> {
        let socket = loop {
            match self.socket.accept().await.map_err(|error| error.kind()) {
                Ok((socket, _)) => break socket,
                Err(ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                Err(_) => {
                    self.announce(State::Full);
                    sleep(RETRY_TIME).await;
                }
            }
        };
        if self.permits.available_permits() == 0 {
            self.announce(State::Full);
        }
        let permit = Arc::clone(&self.permits).acquire_owned().await.ok()?;
        self.announce(State::Open);
        Some((socket, permit))
    }

    fn announce(&self, new: State) {
        self.state.send_if_modified(|state| std::mem::replace(state, new) != new);
    }

    fn spawn(&self, socket: TcpStream, permit: OwnedSemaphorePermit, router: Router) {
        // Events are small, and each is wanted at once.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(STALL_TIME));
        let connection =
            self.http.serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router));
        let mut state = self.state.subscribe();
        tokio::spawn(async move {
            let (mut connection, _permit) = (pin!(connection), permit);
            tokio::select! {
                // A request that has arrived is read first, so that its connection does not count as idle.
                biased;
                _ = &mut connection => return,
                () = asked_to_close(&mut state) => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }
}

async fn asked_to_close(state: &mut watch::Receiver<State>) {
    let _ = tokio::time::timeout(GRACE_TIME, state.wait_for(|&state| state == State::Closing)).await;
    let _ = state.wait_for(|&state| state != State::Open).await;
}

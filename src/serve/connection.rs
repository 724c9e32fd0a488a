//! Connections that close when the client stops reading, which frees its reply's place in the queue.

use std::io::Result;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio_io_timeout::TimeoutWriter;

/// How long a socket may take no bytes before it is closed.
const STALL_TIME: Duration = Duration::from_secs(60);

pub(super) struct Listener(TcpListener);

impl Listener {
    pub fn new(listener: std::net::TcpListener) -> Result<Self> {
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener).map(Self)
    }
}

impl axum::serve::Listener for Listener {
    type Io = Pin<Box<TimeoutWriter<TcpStream>>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        let (socket, address) = axum::serve::Listener::accept(&mut self.0).await;
        // Events are small, and each is wanted at once.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(STALL_TIME));
        (Box::pin(socket), address)
    }

    fn local_addr(&self) -> Result<SocketAddr> {
        self.0.local_addr()
    }
}

//! HTTP over a bare socket, so that a test can stop reading or hang up.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use super::Server;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub fn send_to(address: &str, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

/// A request after which the connection closes.
pub fn http(method: &str, path: &str, headers: &str, body: &str) -> String {
    let fixed = format!("host: test\r\nconnection: close\r\ncontent-length: {}", body.len());
    format!("{method} {path} HTTP/1.1\r\n{headers}{fixed}\r\n\r\n{body}")
}

/// Whether the server has neither answered on this connection nor closed it.
pub fn is_waiting(socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    let waiting = socket.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    socket.set_nonblocking(false).unwrap();
    waiting
}

impl Server {
    pub fn send_raw(&self, bytes: &str) -> TcpStream {
        send_to(&self.address, bytes)
    }

    pub fn send(&self, method: &str, path: &str, headers: &str, body: &str) -> TcpStream {
        self.send_raw(&http(method, path, headers, body))
    }

    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.send("POST", path, "", &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.begin(path, body))
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.send("GET", path, "", ""))
    }
}

impl Reply {
    pub fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, mut rest) = text.split_once("\r\n\r\n").unwrap();
        let mut body = String::new();
        while head.contains("transfer-encoding: chunked") && !rest.is_empty() {
            let (size, after) = rest.split_once("\r\n").unwrap();
            let (chunk, after) = after.split_at(usize::from_str_radix(size, 16).unwrap());
            body += chunk;
            rest = &after[2..];
        }
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body + rest }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each event, with `[DONE]` as a string. A name must be the data's type.
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{self:?}");
        let event = |block: &str| {
            let (name, data) = block.split_once("data: ").unwrap();
            let data =
                if data == "[DONE]" { data.into() } else { serde_json::from_str::<Value>(data).unwrap() };
            assert_eq!(name.strip_prefix("event: ").map(str::trim_end), data["type"].as_str());
            data
        };
        self.body.split_terminator("\n\n").filter(|block| !block.starts_with(':')).map(event).collect()
    }

    #[track_caller]
    pub fn failed(self, status: u16, code: &str) -> Self {
        assert_eq!((self.status, self.json()["error"]["code"].as_str()), (status, Some(code)), "{self:?}");
        self
    }
}

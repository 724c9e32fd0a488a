//! How a command ends.

use std::fmt::Display;
use std::io::ErrorKind;

use logitguard::Fault;
use logitguard::engine::RequestError;
use serde::Serialize;

use crate::stderr::note;

pub type Exit = Result<Status, Failure>;

/// The exit status. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    AllWell = 0,
    RequestFailed = 1,
    BadInput = 2,
}

/// What stops a whole command.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Input(String),
    #[error(transparent)]
    Refused(#[from] logitguard::Error),
    #[error(transparent)]
    Load(#[from] logitguard::models::LoadError),
    #[error("{code}: {0}", code = .0.code())]
    Request(#[from] RequestError),
    #[error("cannot write the output: {0}")]
    Output(#[from] std::io::Error),
}

impl Failure {
    pub fn report(self) -> Status {
        // A reader such as `head` that has had enough needs no message.
        if !matches!(&self, Self::Output(error) if error.kind() == ErrorKind::BrokenPipe) {
            note(format_args!("error: {self}"));
        }
        match self {
            Self::Refused(logitguard::Error::WarmUp(_) | logitguard::Error::Unhealthy(_)) => {
                Status::RequestFailed
            }
            Self::Input(_) | Self::Refused(_) | Self::Load(_) => Status::BadInput,
            Self::Request(_) | Self::Output(_) => Status::RequestFailed,
        }
    }
}

/// What goes wrong with one line of a file, while the other lines go on.
#[derive(Clone, Debug, Serialize)]
pub struct LineError {
    code: &'static str,
    message: String,
    #[serde(skip)]
    status: Status,
}

impl LineError {
    /// A request that was understood and refused.
    pub fn refused(cause: impl Display) -> Self {
        Self { code: "invalid_request", message: cause.to_string(), status: Status::RequestFailed }
    }

    /// A line that is not a JSON object.
    pub fn broken(cause: impl Display) -> Self {
        Self { status: Status::BadInput, ..Self::refused(cause) }
    }

    /// Adds the line's number to the message, prints that on stderr, and returns the exit status for it.
    pub fn report(&mut self, line: usize) -> Status {
        self.message = format!("line {line}: {}", self.message);
        note(format_args!("error: {}: {}", self.code, self.message));
        self.status
    }
}

impl From<RequestError> for LineError {
    fn from(error: RequestError) -> Self {
        Self { code: error.code(), ..Self::refused(error) }
    }
}

impl From<logitguard::Error> for LineError {
    fn from(error: logitguard::Error) -> Self {
        match error {
            logitguard::Error::Unhealthy(reason) => RequestError::Unhealthy(reason).into(),
            refusal => Self::refused(refusal),
        }
    }
}

impl From<String> for LineError {
    fn from(cause: String) -> Self {
        Self::refused(cause)
    }
}

impl From<Fault> for LineError {
    fn from(fault: Fault) -> Self {
        RequestError::from(fault).into()
    }
}

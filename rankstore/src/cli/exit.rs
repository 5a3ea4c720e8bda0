//! How a command ends.

use std::io::{self, Write};

use crate::{Error, ErrorKind};

const NO: u8 = 1;
pub const BAD_USAGE: u8 = 2;
const TIMEOUT: u8 = 3;
const OTHER_FAILURE: u8 = 4;

/// What a command that ran to its end found.
#[derive(Clone, Copy)]
pub enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}

pub enum Failure {
    Store(Error),
    /// Whoever read the output has left, as `head` does.
    ReaderGone,
    /// The error is printed already, and [`report`] gave this exit status.
    Reported(u8),
}

impl Failure {
    pub fn io(what: &str, cause: io::Error) -> Self {
        Self::Store(Error::new(ErrorKind::Io, what).with_source(cause))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

pub fn status(outcome: Result<Answer, Failure>) -> u8 {
    match outcome {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => NO,
        Err(Failure::ReaderGone) => OTHER_FAILURE,
        Err(Failure::Reported(status)) => status,
        Err(Failure::Store(error)) => report(&error),
    }
}

/// Prints the error, and gives its exit status.
pub fn report(error: &Error) -> u8 {
    let _ = writeln!(io::stderr(), "rankstore: {error}");
    match error.kind() {
        ErrorKind::BadUrl | ErrorKind::InvalidArgument => BAD_USAGE,
        ErrorKind::Timeout => TIMEOUT,
        _ => OTHER_FAILURE,
    }
}

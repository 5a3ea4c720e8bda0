//! How a case ends early. Cases return errors instead of panicking, so a report can hold them.

use std::any::Any;
use std::fmt::Debug;
use std::panic::Location;

use store_core::{Error, ErrorKind};

pub(crate) type Verdict<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
}

impl Stop {
    #[track_caller]
    pub(crate) fn failed(message: String) -> Self {
        const MAX_CHARS: usize = 1000;
        let message: String = message.chars().take(MAX_CHARS).collect();
        Self::Failed(format!("{message} [{}]", Location::caller()))
    }

    pub(crate) fn panicked(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::Failed(format!("it panicked: {}", message.unwrap_or("no message")))
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(format!("a call failed: {error:?}"))
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::verdict::Stop::failed(format!($($message)+)));
        }
    };
}

macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {
        ensure_eq!($actual, $expected, "{}", stringify!($actual))
    };
    ($actual:expr, $expected:expr, $($what:tt)+) => {
        match (&$actual, &$expected) {
            (actual, expected) => ensure!(
                actual == expected,
                "{}: expected {expected:?}, got {actual:?}",
                format_args!($($what)+)
            ),
        }
    };
}

/// The error of a call that must fail as `kind`.
#[track_caller]
pub(crate) fn fails_as<T: Debug>(kind: ErrorKind, outcome: Result<T, Error>) -> Verdict<Error> {
    match outcome {
        Err(error) if error.kind() == kind => Ok(error),
        other => Err(Stop::failed(format!("expected {kind:?}, got {other:?}"))),
    }
}

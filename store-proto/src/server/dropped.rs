use std::io;
use std::net::IpAddr;
use std::time::Duration;

use crate::c10d::DecodeError;
use crate::native::BadFrame;
use crate::{RefusalKind, Refused};

/// Why the server ends a connection.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages explain them.
pub enum Dropped {
    #[error(transparent)]
    Undecodable(#[from] DecodeError),
    #[error(transparent)]
    Broken(#[from] io::Error),
    #[error(transparent)]
    BadFrame(#[from] BadFrame),
    /// PyTorch's protocol has no gentler way to say no.
    #[error("{}", .0.cause)]
    Refused(Refused),
    /// This is no fault, and is neither counted nor logged.
    #[error("its session has ended, or has a newer connection")]
    Unneeded,
    #[error("memory is past the limit of {limit} bytes, and it held the most, {held} bytes")]
    Evicted { held: usize, limit: usize },
    #[error("the upstream is lost: {0}")]
    Upstream(String),
    #[error("its address is not allowed")]
    NotAllowed,
    #[error("it is none of the job's machines; to admit it, give every node --rdzv-conf allow={0}")]
    Outsider(IpAddr),
    #[error(
        "it has no token; give it RANKSTORE_TOKEN, or if it is a stock client, allow its address"
    )]
    NoToken,
    #[error("its token is wrong")]
    WrongToken,
    #[error("its token no longer holds")]
    Revoked,
    #[error("it was the oldest of too many that had not proved a token")]
    Crowded,
    #[error("the limit of {0} connections is reached")]
    TooMany(usize),
    #[error("it did not finish its handshake in {0:?}")]
    SlowHandshake(Duration),
    #[error("it is plain, but this server requires TLS")]
    Plain,
    #[error("{0}")]
    Tls(String),
}

impl Dropped {
    /// All that [`Dropped::label`] gives.
    pub const LABELS: [&str; 11] = [
        "connections",
        "dead_peer",
        "handshake_timeout",
        "lost",
        "memory",
        "not_allowed",
        "protocol",
        "tls",
        "token",
        "too_large",
        "upstream",
    ];

    /// The reason's name in the status and the metrics.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Undecodable(DecodeError::TooLarge { .. }) => "too_large",
            Self::Refused(refused) => match refused.kind() {
                RefusalKind::TooLarge => "too_large",
                RefusalKind::Full => "memory",
                RefusalKind::Other | RefusalKind::Forgotten => "upstream",
                _ => "protocol",
            },
            Self::Upstream(_) => "upstream",
            Self::Unneeded => "lost",
            Self::Undecodable(DecodeError::Tls) | Self::Plain | Self::Tls(_) => "tls",
            Self::Undecodable(_) | Self::BadFrame(_) => "protocol",
            Self::Broken(cause) => match cause.kind() {
                io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable => "dead_peer",
                io::ErrorKind::InvalidData => "tls",
                _ => "lost",
            },
            Self::Evicted { .. } => "memory",
            Self::NotAllowed | Self::Outsider(_) => "not_allowed",
            Self::NoToken | Self::WrongToken | Self::Revoked => "token",
            Self::TooMany(_) => "connections",
            Self::SlowHandshake(_) | Self::Crowded => "handshake_timeout",
        }
    }
}

//! What a client shows a server, and how it takes the server's answer.

use std::io;
use std::net::SocketAddr;
use std::sync::Once;

use store_core::{Error, ErrorKind};
use store_proto::handshake::{Purpose, Token};

use crate::tls::{self, Tls};
use crate::token::{self, VARIABLE};

#[derive(Debug, Default)]
pub(crate) struct Credentials {
    pub(crate) tls: Option<Tls>,
    pub(super) token: Option<Token>,
    /// A token that was given for this very server is one that the server must prove too. The variable's is for
    /// all servers, PyTorch's among them.
    is_mutual: bool,
    pub(super) purpose: Purpose,
}

/// It is the inner error of an `InvalidData`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn refusal(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Refusal(why.into()))
}

impl Credentials {
    /// Without a token of its own, it has that of the variable.
    pub(crate) fn new(tls: Option<Tls>, own: Option<Token>) -> Self {
        Self {
            tls,
            is_mutual: own.is_some(),
            token: own.or_else(|| token::of_variable().flatten()),
            purpose: Purpose::Connect,
        }
    }

    pub(super) fn refused(&self) -> io::Error {
        let at_workers =
            "If a job's workers meet there, give its nodes --rdzv-conf allow=ADDRESS instead";
        refusal(match (&self.token, self.is_mutual) {
            (Some(_), true) => "the server does not know the token".into(),
            (Some(_), false) => {
                format!("the server does not know the token in {VARIABLE}. {at_workers}")
            }
            (None, _) => format!(
                "the server admits this machine only with a token; set {VARIABLE}, or write tcp://:TOKEN@HOST:PORT. \
                 {at_workers}"
            ),
        })
    }

    /// For a server that has let the client in without knowing its token.
    pub(super) fn check_admitted(&self) -> io::Result<()> {
        match self.is_mutual {
            true => Err(refusal("the server has not proved that it knows the token")),
            false => Ok(()),
        }
    }

    /// For a server that has asked for no token.
    pub(super) fn check_open(&self, address: SocketAddr) -> io::Result<()> {
        static WARNING: Once = Once::new();
        match (&self.token, self.is_mutual) {
            (Some(_), true) => {
                return Err(refusal(format!(
                    "a token was given, but the server asks for none; start the server with that {VARIABLE}, or give none"
                )));
            }
            (Some(_), false) => WARNING.call_once(|| {
                tracing::warn!(
                    "the server at {address} asks for no token, so {VARIABLE} does not close it"
                );
            }),
            (None, _) => {}
        }
        Ok(())
    }
}

/// The error for a token that is refused, if `cause` is that.
pub(super) fn as_refusal(cause: &io::Error) -> Option<Error> {
    let Refusal(why) = cause.get_ref()?.downcast_ref()?;
    Some(Error::new(ErrorKind::CredentialsRefused, why))
}

/// The error for a first connection that failed as `InvalidData`, which trying again would not mend.
pub(super) fn explain(cause: io::Error) -> Error {
    let of_tls = tls::explain(&cause).map(|(kind, why)| Error::new(kind, why));
    (as_refusal(&cause).or(of_tls))
        .unwrap_or_else(|| Error::new(ErrorKind::Unreachable, "cannot connect").with_source(cause))
}

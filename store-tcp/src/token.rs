//! Where tokens come from, for a client and for a server.

use std::io;

use store_core::backend::bad_url;
use store_core::{Result, StoreUrl};
use store_proto::handshake::{Nonce, Token};

pub(crate) const VARIABLE: &str = "RANKSTORE_TOKEN";

/// The inner `None` is for a variable that is set, but blank.
pub(crate) fn of_variable() -> Option<Option<Token>> {
    std::env::var_os(VARIABLE).map(|text| Token::new(&text.to_string_lossy()))
}

/// The password, or a name that stands alone.
pub(crate) fn of_url(url: &StoreUrl) -> Result<Option<Token>> {
    match (url.username(), url.password()) {
        (None, None) => Ok(None),
        (Some(text), None) | (None, Some(text)) => {
            (Token::new(text).map(Some)).ok_or_else(|| bad_url("the URL's token is blank"))
        }
        (Some(_), Some(_)) => Err(bad_url(
            "tcp:// takes no user, since a token alone says whose it is; write tcp://:TOKEN@HOST:PORT",
        )),
    }
}

pub(crate) fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    Ok(nonce)
}

//! Chooses the protocol of a new handle.

use std::sync::Arc;

use store_core::backend::{Driven, Driver, bad_url};
use store_core::{Error, ErrorKind, Limits, Result, StoreInfo, StoreUrl};
use store_proto::WireLimits;
use store_proto::names::KEY_PREFIX;
use store_proto::native::Op;

use super::c10d::C10dDriver;
use super::dial::Target;
use super::native::Session;
use super::server_calls::ServerCalls;
use super::socket::Socket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// The native one if the server offers it.
    Best,
    C10d,
    Native,
}

impl Protocol {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        match url
            .option("protocol")
            .map(|name| name.trim().to_ascii_lowercase())
            .as_deref()
        {
            None => Ok(Self::Best),
            Some("c10d") => Ok(Self::C10d),
            Some("native") => Ok(Self::Native),
            Some(other) => Err(bad_url(format!(
                "bad option protocol={other}: write c10d or native"
            ))),
        }
    }
}

/// A handle's two faces, in the protocol that was chosen.
pub(crate) struct Client {
    pub(crate) driven: Driven<dyn Driver>,
    pub(crate) server: Arc<dyn ServerCalls>,
}

impl Client {
    /// Takes over a connection that has shaken hands. `rank` is for the server's status.
    pub(crate) fn start(
        (socket, target): (Socket, Target),
        protocol: Protocol,
        rank: Option<u32>,
        info: StoreInfo,
    ) -> Result<Self> {
        let info = info.with_limits(callers_limits(&target.hello.limits));
        let target = Arc::new(target);
        match (protocol, target.hello.knows_native(Op::Attach)) {
            (Protocol::Best | Protocol::Native, true) => {
                Ok(Self::on(Session::start(socket, target, rank), info))
            }
            (Protocol::Native, false) => {
                let message = "protocol=native, but the server is PyTorch's, and has only c10d";
                Err(Error::new(ErrorKind::Unsupported, message))
            }
            _ => Ok(Self::on(C10dDriver::start(socket, target), info)),
        }
    }

    fn on(driver: impl Driver + ServerCalls, info: StoreInfo) -> Self {
        let driver = Arc::new(driver);
        Self {
            server: Arc::clone(&driver) as _,
            driven: Driven::from_arc(driver, info),
        }
    }
}

fn callers_limits(wire: &WireLimits) -> Limits {
    let (limit, mut limits) = (
        |limit| (limit != usize::MAX).then_some(limit),
        Limits::default(),
    );
    limits.max_key_len = limit(wire.key_len).map(|len| len.saturating_sub(KEY_PREFIX.len()));
    limits.max_value_len = limit(wire.value_len);
    limits
}

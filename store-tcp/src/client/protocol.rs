//! Chooses the protocol of a new handle.

use std::sync::Arc;

use store_core::backend::{Driven, Driver, QueueSource, bad_url};
use store_core::{
    Appending, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Leasing, Limits,
    PrefixDeletion, Queues, Result, Store, StoreInfo, StoreUrl,
};

use super::c10d::C10dDriver;
use super::dial::Target;
use super::native::NativeDriver;
use super::server_calls::ServerCalls;
use super::socket::Socket;
use crate::protocol::c10d::Opcode;
use crate::protocol::native::Op;
use crate::protocol::{KEY_PREFIX, WireLimits};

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

/// A [`Driven`] of either driver. Its accessors say which of the capabilities it really has.
pub(crate) trait FullStore:
    Store + Appending + KeyCounting + KeyDeletion + KeyListing + Leasing + PrefixDeletion + Queues
{
}

impl FullStore for Driven<C10dDriver> {}
impl FullStore for Driven<NativeDriver> {}

pub(crate) struct Client {
    pub(crate) store: Box<dyn FullStore>,
    pub(crate) server: Arc<dyn ServerCalls>,
    pub(crate) speaks_c10d: bool,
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
        if protocol != Protocol::C10d && target.hello.knows_native(Op::Attach) {
            let has_queues = target.hello.knows_native(Op::Pop);
            let driver = NativeDriver::start(socket, target, rank);
            return Ok(Self {
                server: driver.server_calls(),
                speaks_c10d: false,
                store: Box::new(driven(driver, has_queues, info)),
            });
        }
        if protocol == Protocol::Native {
            let message = "protocol=native, but the server is PyTorch's or an older rankstore's, and has only c10d";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let driver = C10dDriver::start(socket, target);
        let has_queues = driver.knows(Opcode::QueuePop);
        Ok(Self {
            server: driver.server_calls(),
            speaks_c10d: true,
            store: Box::new(driven(driver, has_queues, info)),
        })
    }
}

fn driven<D: Driver + QueueSource>(driver: D, has_queues: bool, info: StoreInfo) -> Driven<D> {
    match has_queues {
        true => Driven::with_queues(driver, info),
        false => Driven::new(driver, info),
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

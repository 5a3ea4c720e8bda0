//! Opens the upstream, and finds what a server can offer in front of it.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use parking_lot::Mutex;
use store_core::backend::Deadline;
use store_core::internal::without_aliases;
use store_core::{Error, ErrorKind, Registry, Result, Store, StoreUrl};
use tokio::sync::Semaphore;

use super::batcher::{Batcher, Order};
use super::fetches::Fetches;
use super::state::{Health, Upstream};
use super::tickets::Tickets;
use super::waits::POLLS_IN_FLIGHT;
use crate::TcpStore;
use crate::protocol::c10d::Opcode;
use crate::protocol::names::EPOCH;
use crate::protocol::native::Op;
use crate::protocol::{Hello, KEY_PREFIX, WireLimits};
use crate::server::settings::Settings;

pub(in crate::server) async fn connect(
    registry: &Registry,
    url: StoreUrl,
    settings: &Settings,
    own: SocketAddr,
) -> Result<Upstream> {
    let url = without_aliases(registry, url)?;
    if url.scheme() == "tcp" && is_own_address(&url, own).await {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("a server cannot be its own upstream, as {url} is"),
        ));
    }
    let store = registry.open_url(url.into_visitor()).await?;
    let root = store
        .downcast_ref::<TcpStore>()
        .map(|tcp| Arc::clone(&tcp.server));
    let mut hello = describe(&*store, settings.limits);
    hello.epoch = match &root {
        Some(root) => root.epoch(),
        None => stored_epoch(&*store, hello.epoch).await?,
    };
    let is_relay = root.is_some();
    // Joining with no rank is how a relay makes itself known.
    let ranks_joined = match &root {
        Some(root) => (Deadline::for_call(store.info().timeout())
            .run(root.join(0))
            .await)
            .transpose()?,
        None => None,
    };
    let fetches = Fetches::new(settings.max_memory, hello.limits.value_len);
    Ok(Upstream {
        store,
        root,
        hello,
        reads: Batcher::new(is_relay, Order::InTurn),
        adds: Batcher::new(is_relay, Order::InTurn),
        sets: Batcher::new(is_relay, Order::Overlapping),
        weight_of_sets: 0.into(),
        waits: Default::default(),
        barriers: Arc::default(),
        polls: Semaphore::new(POLLS_IN_FLIGHT),
        lines: Arc::default(),
        tickets: Tickets::new(),
        fetches,
        ranks_joined: ranks_joined.unwrap_or(0).into(),
        health: Mutex::new(Health::Up),
    })
}

async fn is_own_address(url: &StoreUrl, own: SocketAddr) -> bool {
    // Only an address of this machine can be bound.
    let is_here = |address: SocketAddr| {
        let (address, own) = (address.ip().to_canonical(), own.ip().to_canonical());
        address == own
            || (address.is_unspecified() && own.is_loopback())
            || (own.is_unspecified() && UdpSocket::bind((address, 0)).is_ok())
    };
    for endpoint in url
        .endpoints(None)
        .unwrap_or_default()
        .iter()
        .filter(|endpoint| endpoint.port() == own.port())
    {
        if tokio::net::lookup_host((endpoint.host(), endpoint.port()))
            .await
            .is_ok_and(|mut found| found.any(is_here))
        {
            return true;
        }
    }
    false
}

/// The first server on a store gives it one, which then lasts as long as the data.
pub(super) async fn stored_epoch(store: &dyn Store, proposed: u64) -> Result<u64> {
    let stored = store
        .compare_set(EPOCH, b"", format!("{proposed:016x}").as_bytes())
        .await?;
    let epoch = stored.and_then(|hex| u64::from_str_radix(str::from_utf8(&hex).ok()?, 16).ok());
    epoch.ok_or_else(|| {
        Error::new(
            ErrorKind::CorruptData,
            "the upstream's epoch is not one that a server wrote",
        )
        .with_store(store.info().url())
    })
}

fn describe(store: &dyn Store, mut limits: WireLimits) -> Hello {
    let theirs = store.info().limits();
    let at_most = |ours: &mut usize, theirs: Option<usize>| {
        *ours = theirs.map_or(*ours, |theirs| theirs.min(*ours))
    };
    at_most(
        &mut limits.key_len,
        theirs
            .max_key_len
            .map(|len| len.saturating_add(KEY_PREFIX.len())),
    );
    at_most(&mut limits.value_len, theirs.max_value_len);
    at_most(&mut limits.keys, theirs.max_keys_per_call);
    let mut hello = Hello::ours(limits);
    let leases = [
        Op::AcquireLease,
        Op::RenewLease,
        Op::ReleaseLease,
        Op::ListLeases,
        Op::WatchLeases,
    ];
    let needs: [(bool, &[Opcode], &[Op]); 7] = [
        (
            store.as_appending().is_some(),
            &[Opcode::Append],
            &[Op::Append],
        ),
        (
            store.as_key_deletion().is_some(),
            &[Opcode::DeleteKey],
            &[Op::Delete],
        ),
        (
            store.as_key_counting().is_some(),
            &[Opcode::GetNumKeys],
            &[Op::Count],
        ),
        (
            store.as_key_listing().is_some(),
            &[Opcode::ListKeys],
            &[Op::List, Op::CountPrefix],
        ),
        (
            store.as_prefix_deletion().is_some(),
            &[],
            &[Op::DeletePrefix],
        ),
        (
            store.as_queues().is_some(),
            &[Opcode::QueuePush, Opcode::QueuePop, Opcode::QueueLen],
            &[Op::Push, Op::Pop, Op::QueueLen],
        ),
        // A store renews its leases for as long as this server lives, and not the client.
        (false, &[], &leases),
    ];
    for (_, opcodes, ops) in needs.into_iter().filter(|(is_there, ..)| !is_there) {
        opcodes
            .iter()
            .for_each(|opcode| hello.opcodes.remove(*opcode));
        ops.iter().for_each(|op| hello.native &= !(1 << *op as u8));
    }
    hello
}

//! What a server says about itself. It has keys, but never a value. As JSON, its fields are part of
//! the product's interface, and `docs/server.md` describes them.

mod render;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result, Store, StoreExt};

use crate::client::ServerCalls;
pub(crate) use render::size;

/// The status of a server.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    pub connections: u64,
    pub connections_accepted: u64,
    pub sessions: u64,
    pub requests: u64,
    pub keys: u64,
    pub queues: u64,
    pub leases: u64,
    pub ranks_joined: i64,
    pub waiting_clients: u64,
    pub barrier_count: u64,
    pub memory: Memory,
    /// Connections, by the reason.
    pub dropped: BTreeMap<String, u64>,
    /// For lack of memory.
    pub refused_writes: u64,
    pub seconds_since_refused_write: Option<u64>,
    /// Whether the lists of keys and hosts are filled in. They are not for one who lacks the token.
    pub has_names: bool,
    /// The connected clients that gave a rank.
    pub ranks: Clients,
    pub prefix_count: u64,
    pub prefixes: Vec<Prefix>,
    pub awaited_group_count: u64,
    pub awaited: Vec<AwaitedGroup>,
    pub barriers: Vec<Barrier>,
    pub relay_count: u64,
    pub relays: Vec<Relay>,
    pub upstream: Option<UpstreamStatus>,
    /// The admin port has them all, and a tenant only itself.
    pub tenants: Vec<TenantUsage>,
}

impl Status {
    /// Asks the server that `store` is a handle on, within the handle's timeout. Only our own server, in its
    /// own protocol, has a status: any other store gives [`Unsupported`](ErrorKind::Unsupported).
    pub async fn of(store: &dyn Store) -> Result<Self> {
        let asking = async {
            let no_server =
                |_| Error::new(ErrorKind::Unsupported, "only a tcp:// server has a status");
            let server = store.extension::<dyn ServerCalls>().map_err(no_server)?;
            Self::from_json(&server.status().await?)
        };
        let deadline = Deadline::for_call(store.info().timeout());
        let status = deadline.run(asking).await;
        let status = status.unwrap_or_else(|| Err(Error::timeout(deadline.elapsed())));
        status.map_err(|error| error.with_store(store.info().url()))
    }

    pub(crate) fn to_json(&self) -> String {
        // Only a map whose keys are no strings could fail.
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads what the admin port's `/status` gives.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|cause| {
            let message = "cannot read the server's status; is the server of another release?";
            Error::new(ErrorKind::CorruptData, message).with_source(cause)
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TenantUsage {
    pub name: String,
    pub connections: u64,
    pub requests: u64,
    pub refused_writes: u64,
    /// Its memory, or with a quota in front of an upstream, its data there.
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

/// A server in front of this one, with the ranks that have joined through it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Relay {
    pub host: String,
    pub address: String,
    pub ranks: i64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub url: String,
    /// `up`, `away` or `lost`.
    pub state: String,
    pub cause: Option<String>,
    /// Those on their way, apart from waits.
    pub requests: u64,
}

/// In bytes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Memory {
    pub data: u64,
    pub waits: u64,
    pub buffers: u64,
    pub sessions: u64,
    pub limit: u64,
}

impl Memory {
    pub(crate) fn used(&self) -> u64 {
        let parts = [self.data, self.waits, self.buffers, self.sessions];
        parts.into_iter().fold(0, u64::saturating_add)
    }
}

/// The keys and queues that are alike up to their first slash.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Prefix {
    pub prefix: String,
    pub names: u64,
    pub bytes: u64,
}

/// The ranks of those clients that gave one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ranks {
    /// For people, as in `0-4,7`.
    #[serde(rename = "ranks")]
    pub text: Option<String>,
    /// The first and the last rank of each run.
    pub rank_ranges: Vec<(u64, u64)>,
}

impl Ranks {
    /// The runs of consecutive ranks, in order.
    pub fn runs(&self) -> Vec<RangeInclusive<u64>> {
        (self.rank_ranges.iter().map(|&(first, last)| first..=last)).collect()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Clients {
    pub clients: u64,
    #[serde(flatten)]
    pub ranks: Ranks,
    pub host_count: u64,
    pub hosts: Vec<Host>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Host {
    pub address: String,
    pub name: Option<String>,
    pub clients: u64,
    #[serde(flatten)]
    pub ranks: Ranks,
    /// If there is one client.
    pub pid: Option<u32>,
}

/// Clients that wait for the same thing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Waiters {
    #[serde(flatten)]
    pub who: Clients,
    pub longest_wait_seconds: f64,
}

/// Awaited keys that differ only in their numbers.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AwaitedGroup {
    pub pattern: String,
    pub key_count: u64,
    pub keys: Vec<AwaitedKey>,
    #[serde(flatten)]
    pub waiters: Waiters,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AwaitedKey {
    pub key: String,
    pub clients: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Barrier {
    pub key: String,
    pub arrived: i64,
    pub expected: i64,
    #[serde(flatten)]
    pub waiters: Waiters,
}

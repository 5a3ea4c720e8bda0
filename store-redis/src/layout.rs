//! The names of what is stored: `NAMESPACE:v1:{SHARD}:KIND:NAME`.

use std::ops::Range;

use store_core::Result;
use store_core::backend::bad_url;

/// A script can touch only one hash slot, so each shard has its own epoch and receipts. This many
/// spread a job over a cluster, and keep that bookkeeping small.
const CLUSTER_SHARDS: Shard = 64;
const CLUSTER_SLOTS: u16 = 16384;
/// All leases are in one shard, since a listing would otherwise have to ask every one.
pub(crate) const LEASE_SHARD: Shard = 0;

pub(crate) type Shard = u8;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Key = b'k' as isize,
    Queue = b'q' as isize,
    Epoch = b'e' as isize,
    History = b'h' as isize,
    Receipts = b'r' as isize,
    Turn = b't' as isize,
    Leases = b'l' as isize,
    Takers = b'w' as isize,
    Deadlines = b'x' as isize,
}

pub(crate) struct Layout {
    /// The part of a name that comes before the shard.
    key_prefix: String,
    shards: Shard,
    /// With a ttl, what the job's keys start with.
    expiring_job: Option<String>,
}

fn checksum(text: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(text.as_bytes())
}

pub(crate) fn slot(shard: Shard) -> u16 {
    checksum(&format!("{shard:02x}")) % CLUSTER_SLOTS
}

impl Layout {
    /// `expiring_job` is the URL's prefix, if it has a ttl.
    pub(crate) fn new(
        namespace: &str,
        is_cluster: bool,
        expiring_job: Option<Option<&str>>,
    ) -> Result<Self> {
        if namespace.is_empty() || namespace.contains(['{', '}']) {
            return Err(bad_url("namespace must not be empty or have braces"));
        }
        let with_slash = |prefix: Option<&str>| prefix.map(|prefix| format!("{prefix}/"));
        Ok(Self {
            key_prefix: format!("{namespace}:v1:"),
            shards: if is_cluster { CLUSTER_SHARDS } else { 1 },
            expiring_job: expiring_job.map(|prefix| with_slash(prefix).unwrap_or_default()),
        })
    }

    pub(crate) fn shards(&self) -> Range<Shard> {
        0..self.shards
    }

    pub(crate) fn shard_of(&self, name: &str) -> Shard {
        (checksum(name) % u16::from(self.shards)) as Shard
    }

    pub(crate) fn name(&self, shard: Shard, kind: Kind, name: &str) -> String {
        let kind = char::from(kind as u8);
        format!("{}{{{shard:02x}}}:{kind}:{name}", self.key_prefix)
    }

    /// A queue's shard, and the names of its items and of its line of takers.
    pub(crate) fn queue(&self, queue: &str) -> (Shard, Vec<String>) {
        let shard = self.shard_of(queue);
        let names = [Kind::Queue, Kind::Takers].map(|kind| self.name(shard, kind, queue));
        (shard, names.into())
    }

    /// The keys of all leases, and what their channels start with. They are in [`LEASE_SHARD`].
    pub(crate) fn leases(&self) -> [String; 6] {
        [
            "index", "expiries", "records", "token", "watched", "changed:",
        ]
        .map(|name| self.name(LEASE_SHARD, Kind::Leases, name))
    }

    /// The reverse of [`name`](Self::name).
    pub(crate) fn split<'a>(&self, stored: &'a str) -> Option<(Shard, &'a str)> {
        let rest = stored.strip_prefix(&self.key_prefix)?;
        let shard = Shard::from_str_radix(rest.get(1..3)?, 16).ok()?;
        Some((shard, rest.get("{00}:k:".len()..)?))
    }

    /// The shard's epoch and history. A job that expires has its own, which go with it.
    pub(crate) fn records(&self, shard: Shard) -> [String; 2] {
        [Kind::Epoch, Kind::History].map(|kind| match &self.expiring_job {
            Some(job) => self.name(shard, kind, &format!("ttl:{job}")),
            None => self.name(shard, kind, "lasting"),
        })
    }

    pub(crate) fn job(&self) -> &str {
        self.expiring_job.as_deref().unwrap_or_default()
    }

    /// A pattern for `SCAN`.
    pub(crate) fn pattern(&self, kinds: &[Kind], prefix: &str) -> String {
        let kinds = String::from_iter(kinds.iter().map(|kind| char::from(*kind as u8)));
        format!(
            "{}{{??}}:[{kinds}]:{}*",
            literal(&self.key_prefix),
            literal(prefix)
        )
    }
}

fn literal(text: &str) -> String {
    let escaped = |c: char| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c]);
    text.chars().flat_map(escaped).collect()
}

//! Runs the script's operations on their shards, through outages and exactly once.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};
use store_core::backend::{Reconnection, nonce};
use store_core::{Bytes, Error, Result};

use crate::discovery::Discovery;
use crate::failure::unexpected_reply;
use crate::history::LastSeen;
use crate::layout::{Kind, LEASE_SHARD, Layout, Shard};
use crate::receipts::{PendingWrite, RECEIPT_LIFE, Receipts};
use crate::routes::Routes;
use crate::script::Invocation;
use crate::settings::Settings;

/// What a write's script gave.
pub(crate) struct WriteReply {
    pub(crate) is_done: bool,
    pub(crate) data: Bytes,
}

pub(crate) struct Client {
    pub(crate) routes: Routes,
    pub(crate) reconnection: Arc<Reconnection>,
    /// Each shard's epoch. The list is empty until they are loaded.
    epochs: Vec<String>,
    /// Each shard's newest write that this handle knows of.
    last_seen: Arc<[LastSeen]>,
    id: String,
    receipts: Receipts,
}

impl Client {
    pub(crate) fn new(discovery: Arc<Discovery>) -> Self {
        let shards = discovery.settings.layout.shards();
        Self {
            reconnection: Arc::new(Reconnection::new(discovery.settings.reconnect)),
            routes: Routes::new(discovery),
            epochs: Vec::new(),
            last_seen: shards.map(|_| LastSeen::default()).collect(),
            id: nonce(),
            receipts: Receipts::default(),
        }
    }

    /// Another client, which takes the store for reset exactly when this one does.
    pub(crate) fn with_own_connections(&self) -> Self {
        Self {
            epochs: self.epochs.clone(),
            last_seen: Arc::clone(&self.last_seen),
            ..Self::new(Arc::clone(&self.routes.discovery))
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.routes.discovery.settings
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.settings().layout
    }

    /// Learns each shard's epoch, or gives it one, and clears away what dead handles have left.
    pub(crate) async fn load_epochs(&mut self) -> Result<()> {
        self.epochs = self.layout().shards().map(|_| nonce()).collect();
        let client = &*self;
        let requests = client.layout().shards().map(|shard| async move {
            let leases = client.layout().leases().into_iter();
            let leases = leases.filter(|_| shard == LEASE_SHARD).collect();
            let request = Invocation {
                // With `replicas=N`, a handle can be opened and read while too few replicas are there.
                awaits_replicas: client.settings().replicas.is_none(),
                ..client.invocation(shard, "greet", None, leases, &[])
            };
            decode(client.run(shard, &request, Duration::MAX).await?)
        });
        self.epochs = try_join_all(requests).await?;
        Ok(())
    }

    pub(crate) fn invocation<'a>(
        &'a self,
        shard: Shard,
        operation: &str,
        pending: Option<&PendingWrite>,
        names: Vec<String>,
        arguments: &'a [&'a [u8]],
    ) -> Invocation<'a> {
        let receipts = self.layout().name(shard, Kind::Receipts, &self.id);
        let (id, floor) = pending.map_or((0, 0), |pending| (pending.id, pending.floor));
        let ttl = self.settings().ttl.unwrap_or_default();
        Invocation {
            keys: (self.layout().records(shard).into_iter())
                .chain([
                    receipts,
                    self.layout().name(shard, Kind::Deadlines, "deadlines"),
                ])
                .chain(names)
                .collect(),
            header: [
                self.epochs[usize::from(shard)].clone(),
                operation.to_owned(),
                ttl.as_millis().to_string(),
                id.to_string(),
                floor.to_string(),
                RECEIPT_LIFE.as_millis().to_string(),
            ],
            arguments,
            last_seen: &self.last_seen[usize::from(shard)],
            required_receipt: self.receipts.required_of(shard),
            is_own_write: pending.is_some(),
            awaits_replicas: pending.is_some(),
            may_have_run: false.into(),
            has_copy_in_flight: false.into(),
        }
    }

    /// A request that may have run is not sent again after `resend_window`.
    async fn run(
        &self,
        shard: Shard,
        call: &Invocation<'_>,
        resend_window: Duration,
    ) -> Result<Value> {
        let started = Instant::now();
        let attempt = || async {
            let map = self.routes.map().await?;
            if call.may_have_run.load(Ordering::Relaxed) && started.elapsed() > resend_window {
                return Err(Error::timeout(started.elapsed()));
            }
            let sending = call.send(&self.routes, map.master(shard));
            self.routes.on_master(&map, shard, sending).await
        };
        self.reconnection.retry(attempt).await
    }

    /// Runs an operation that can be repeated without harm.
    pub(crate) async fn ask<T: FromRedisValue>(
        &self,
        shard: Shard,
        operation: &str,
        names: Vec<String>,
        arguments: &[&[u8]],
    ) -> Result<T> {
        let call = self.invocation(shard, operation, None, names, arguments);
        decode(self.run(shard, &call, Duration::MAX).await?)
    }

    /// As [`ask`](Self::ask), and it waits for the replicas as a write does.
    pub(crate) async fn ask_replicated<T: FromRedisValue>(
        &self,
        shard: Shard,
        operation: &str,
        names: Vec<String>,
        arguments: &[&[u8]],
    ) -> Result<T> {
        let call = Invocation {
            awaits_replicas: true,
            ..self.invocation(shard, operation, None, names, arguments)
        };
        decode(self.run(shard, &call, Duration::MAX).await?)
    }

    pub(crate) async fn write(
        &self,
        shard: Shard,
        operation: &str,
        names: Vec<String>,
        arguments: &[&[u8]],
    ) -> Result<WriteReply> {
        let mut pending = self.receipts.issue(shard);
        let call = self.invocation(shard, operation, Some(&pending), names, arguments);
        // A copy must arrive while its receipt is still there.
        let reply = self.run(shard, &call, RECEIPT_LIFE / 2).await;
        pending.is_settled = !call.has_copy_in_flight.into_inner();
        pending.is_acknowledged = reply.is_ok();
        match reply {
            Ok(Value::BulkString(reply)) if !reply.is_empty() => Ok(WriteReply {
                is_done: reply[0] == b'+',
                data: Bytes::from(reply).slice(1..),
            }),
            Ok(_) => Err(unexpected_reply().with_unknown_outcome()),
            Err(error) if call.may_have_run.into_inner() => Err(error.with_unknown_outcome()),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn remove_receipts(&self) -> Result<()> {
        let shards = self.receipts.settled_shards().into_iter();
        let removals = shards.map(|shard| self.ask::<Value>(shard, "forget", Vec::new(), &[]));
        try_join_all(removals).await.map(drop)
    }
}

fn decode<T: FromRedisValue>(reply: Value) -> Result<T> {
    redis::from_redis_value(reply).map_err(|_| unexpected_reply())
}

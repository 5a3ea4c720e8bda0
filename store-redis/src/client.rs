//! Runs the script's operations on their shards, through outages and exactly once.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};
use store_core::internal::{Reconnection, nonce};
use store_core::{Bytes, Error, Result};

use crate::failure::unexpected_reply;
use crate::layout::{Kind, Layout, Shard};
use crate::receipts::{Receipts, Ticket};
use crate::routes::{Atlas, Routes};
use crate::script::Invocation;
use crate::settings::Settings;

/// How long receipts outlast a handle's last write to their shard.
const RECEIPT_LIFE: Duration = Duration::from_secs(600);

/// What a write's script gave.
pub(crate) struct Outcome {
    pub(crate) is_done: bool,
    pub(crate) data: Bytes,
}

pub(crate) struct Client {
    pub(crate) routes: Routes,
    pub(crate) reconnection: Arc<Reconnection>,
    /// Of each shard. It is empty until the greeting.
    pub(crate) epochs: Vec<String>,
    id: String,
    receipts: Receipts,
}

impl Client {
    pub(crate) fn new(atlas: Arc<Atlas>, epochs: Vec<String>) -> Self {
        Self {
            reconnection: Arc::new(Reconnection::new(atlas.settings.reconnect)),
            routes: Routes::new(atlas),
            epochs,
            id: nonce(),
            receipts: Receipts::default(),
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.routes.atlas.settings
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.settings().layout
    }

    /// Learns each shard's epoch, or gives it one.
    pub(crate) async fn greet(&mut self) -> Result<()> {
        self.epochs = self.layout().shards().map(|_| nonce()).collect();
        let client = &*self;
        let greetings = client.layout().shards().map(|shard| async move {
            let greeting = client.invocation(shard, "greet", None, Vec::new(), &[]);
            decode(client.run(shard, &greeting, Duration::MAX).await?)
        });
        self.epochs = try_join_all(greetings).await?;
        Ok(())
    }

    pub(crate) fn invocation<'a>(
        &self,
        shard: Shard,
        operation: &str,
        ticket: Option<&Ticket>,
        names: Vec<String>,
        arguments: &'a [&'a [u8]],
    ) -> Invocation<'a> {
        let receipts = self.layout().name(shard, Kind::Receipts, &self.id);
        let (id, floor) = ticket.map_or((0, 0), |ticket| (ticket.id, ticket.floor));
        let ttl = self.settings().ttl.unwrap_or_default();
        Invocation {
            keys: [self.layout().epoch(shard), receipts]
                .into_iter()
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
            replicas: ticket.map_or(0, |_| self.settings().replicas),
            may_have_run: false.into(),
            has_stray_copy: false.into(),
        }
    }

    /// A request that may have run is not sent again after `patience`.
    async fn run(&self, shard: Shard, call: &Invocation<'_>, patience: Duration) -> Result<Value> {
        let started = Instant::now();
        let attempt = || async {
            let map = self.routes.map().await?;
            if call.may_have_run.load(Ordering::Relaxed) && started.elapsed() > patience {
                return Err(Error::timeout(started.elapsed()));
            }
            let sending = call.send(&self.routes, map.master(shard));
            self.routes.on_master(&map, shard, sending).await
        };
        self.reconnection.persist(attempt).await
    }

    /// For an operation that can be repeated without harm.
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

    pub(crate) async fn write(
        &self,
        shard: Shard,
        operation: &str,
        names: Vec<String>,
        arguments: &[&[u8]],
    ) -> Result<Outcome> {
        let mut ticket = self.receipts.issue(shard);
        let call = self.invocation(shard, operation, Some(&ticket), names, arguments);
        // A copy must arrive while its receipt is still there.
        let reply = self.run(shard, &call, RECEIPT_LIFE / 2).await;
        ticket.is_settled = !call.has_stray_copy.into_inner();
        match reply {
            Ok(Value::BulkString(reply)) if !reply.is_empty() => Ok(Outcome {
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

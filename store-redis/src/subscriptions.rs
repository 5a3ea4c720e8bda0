//! The connection on which all of a handle's waiters hear of new keys, and a cluster's further ones for takers.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::RedisResult;
use store_core::backend::{Cached, Reconnection, Wakeups};
use store_core::{Endpoint, Error, ErrorKind, Result};

use crate::client::Client;
use crate::connection::RedisConnection;
use crate::discovery::Discovery;
use crate::failure::classify;
use crate::layout::Shard;
use crate::refusals::{LastRefusal, RefusalCounter};
use crate::settings::Topology;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);
/// A cluster passes announcements between its nodes with no guarantee, and a flush makes none.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

struct Subscriber {
    address: Endpoint,
    connection: RedisConnection,
    wakeups: Wakeups,
    channels: Mutex<HashSet<String>>,
}

impl Subscriber {
    async fn dial(
        discovery: Arc<Discovery>,
        address: Endpoint,
        refusal: LastRefusal,
    ) -> Result<Arc<Self>> {
        let wakeups = Wakeups::default();
        let subscriber = Arc::new(Self {
            connection: discovery.dial_master(&address, wakeups.clone()).await?,
            address,
            wakeups,
            channels: Mutex::default(),
        });
        let refusals = RefusalCounter::new(&subscriber.connection, refusal);
        tokio::spawn(Self::heartbeat(Arc::downgrade(&subscriber), refusals));
        Ok(subscriber)
    }

    /// Whether the client has moved on to another master. The old one may stay up, with nothing to tell.
    async fn is_left_behind(&self, client: &Client, master: &Endpoint) -> Result<bool> {
        if matches!(client.settings().topology, Topology::Cluster) {
            return Ok(false);
        }
        let (ours, theirs) = (&self.connection, client.routes.connection(master).await?);
        // Without `INFO`, any newer connection may be to another server.
        let is_same = !ours.server.run_id.is_empty() && ours.server.run_id == theirs.server.run_id;
        Ok(!is_same && ours.opened < theirs.opened)
    }

    async fn heartbeat(subscriber: Weak<Self>, mut refusals: RefusalCounter) {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            let Some(subscriber) = subscriber.upgrade() else {
                return;
            };
            let pinged =
                tokio::time::timeout(HEARTBEAT_TIMEOUT, subscriber.prune_and_ping(&mut refusals))
                    .await;
            if !matches!(pinged, Ok(Ok(()))) {
                subscriber.connection.abort();
                return;
            }
        }
    }

    /// Leaves the channels that nobody listens to, and checks that the server is there.
    async fn prune_and_ping(&self, refusals: &mut RefusalCounter) -> RedisResult<()> {
        let is_idle = |channel: &String| !self.wakeups.has_listener(channel.as_bytes());
        let idle: Vec<_> = self.channels.lock().extract_if(is_idle).collect();
        let leaving = idle.iter().map(|channel| async move {
            self.connection
                .query::<()>(redis::cmd("UNSUBSCRIBE").arg(channel))
                .await?;
            // A new listener's subscription may have got there first.
            self.wakeups.wake(channel.as_bytes());
            RedisResult::Ok(())
        });
        try_join_all(leaving).await?;
        if self.wakeups.is_empty() {
            return Ok(());
        }
        refusals.update(&self.connection, &self.address).await?;
        self.connection.query(&redis::cmd("PING")).await
    }
}

/// A handle's subscriptions. They connect at the first wait.
pub(crate) struct Subscriptions {
    /// The subscribers, by the master that each must be on, if any.
    subscribers: Mutex<HashMap<Option<Endpoint>, Arc<Cached<Subscriber>>>>,
    /// This is apart from the client's reconnection, where any request that succeeds clears the cause of an outage.
    reconnection: Reconnection,
    refusal: LastRefusal,
}

impl Subscriptions {
    pub(crate) fn new(reconnect: Duration) -> Self {
        Self {
            subscribers: Mutex::default(),
            reconnection: Reconnection::new(reconnect),
            refusal: LastRefusal::default(),
        }
    }

    /// Subscribes, and gives a future that ends when it is time to look again. That says whether
    /// a message came.
    ///
    /// A node of a cluster counts only its own listeners. With `counted_by`, that shard's master counts this one.
    pub(crate) async fn listen(
        &self,
        client: &Client,
        channel: String,
        counted_by: Option<Shard>,
    ) -> Result<impl Future<Output = bool> + use<>> {
        let attempt = || async {
            let map = client.routes.map().await?;
            // Every node of a cluster hears every announcement, so any will do.
            let any = || fastrand::u8(client.layout().shards());
            let master = map.master(counted_by.unwrap_or_else(any));
            let is_cluster = matches!(client.settings().topology, Topology::Cluster);
            let place = (is_cluster && counted_by.is_some()).then(|| master.clone());
            let cached = Arc::clone(self.subscribers.lock().entry(place).or_default());
            let dial = || {
                let (discovery, refusal) =
                    (Arc::clone(&client.routes.discovery), self.refusal.clone());
                Subscriber::dial(discovery, master.clone(), refusal)
            };
            let current = || async {
                (cached.get(dial).await).inspect_err(|_| client.routes.invalidate(&map))
            };
            let mut subscriber = current().await?;
            let is_left_behind = subscriber.is_left_behind(client, master).await;
            if is_left_behind.inspect_err(|_| client.routes.invalidate(&map))? {
                // The old subscriber's waiters then look again.
                subscriber.connection.abort();
                cached.discard(&subscriber);
                subscriber = current().await?;
            }
            let listener = subscriber.wakeups.listen(channel.as_bytes());
            subscriber.channels.lock().insert(channel.clone());
            let subscribed = subscriber
                .connection
                .query(redis::cmd("SUBSCRIBE").arg(&channel))
                .await;
            let subscribed = subscribed.map_err(|cause| classify(&subscriber.address, &cause));
            if subscribed.is_err() {
                cached.discard(&subscriber);
                client.routes.invalidate(&map);
            }
            subscribed.map(|()| (subscriber, listener))
        };
        let (subscriber, listener) = self.reconnection.retry(attempt).await?;
        Ok(async move {
            tokio::select! {
                () = listener.woken() => true,
                () = subscriber.connection.lost() => false,
                () = tokio::time::sleep(RECHECK_INTERVAL) => false,
            }
        })
    }

    /// Gives a timeout what is known of its cause.
    pub(crate) fn explain(&self, error: Error) -> Error {
        // An outage of this handle's own replaces the guess.
        self.reconnection.explain(match self.refusal.recent() {
            Some(refusal) if error.kind() == ErrorKind::Timeout => error.with_source(refusal),
            _ => error,
        })
    }

    pub(crate) fn disconnect(&self) {
        self.subscribers.lock().clear();
    }
}

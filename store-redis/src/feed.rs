//! The one connection on which all of a handle's waiters hear of new keys.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::RedisResult;
use store_core::backend::Wakeups;
use store_core::internal::Redial;
use store_core::{Endpoint, Result};

use crate::client::Client;
use crate::failure::classify;
use crate::link::Link;
use crate::routes::Atlas;

const HEARTBEAT: Duration = Duration::from_secs(2);
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(4);
/// A cluster passes announcements between its nodes with no guarantee, and a flush makes none.
const SAFETY_NET: Duration = Duration::from_secs(30);

struct Feed {
    address: Endpoint,
    link: Link,
    wakeups: Wakeups,
    channels: Mutex<HashSet<String>>,
}

impl Feed {
    async fn dial(atlas: Arc<Atlas>, address: Endpoint) -> Result<Arc<Self>> {
        let wakeups = Wakeups::default();
        let feed = Arc::new(Self {
            link: atlas.dial_master(&address, wakeups.clone()).await?,
            address,
            wakeups,
            channels: Mutex::default(),
        });
        tokio::spawn(Self::beat(Arc::downgrade(&feed)));
        Ok(feed)
    }

    async fn beat(feed: Weak<Self>) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let Some(feed) = feed.upgrade() else { return };
            let tended = tokio::time::timeout(HEARTBEAT_PATIENCE, feed.tend()).await;
            if !matches!(tended, Ok(Ok(()))) {
                feed.link.give_up();
                return;
            }
        }
    }

    /// Leaves the channels that nobody listens to, and checks that the server is there.
    async fn tend(&self) -> RedisResult<()> {
        let is_idle = |channel: &String| !self.wakeups.has_listener(channel.as_bytes());
        let idle: Vec<_> = self.channels.lock().extract_if(is_idle).collect();
        let leaving = idle.iter().map(|channel| async move {
            self.link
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
        self.link.query(&redis::cmd("PING")).await
    }
}

/// It connects at the first wait.
#[derive(Default)]
pub(crate) struct Subscriptions(Redial<Feed>);

impl Subscriptions {
    /// Subscribes, and gives a future that ends when it is time to look again.
    pub(crate) async fn listen(
        &self,
        client: &Client,
        channel: String,
    ) -> Result<impl Future<Output = ()> + use<>> {
        let attempt = || async {
            let map = client.routes.map().await?;
            // Every node of a cluster hears every announcement, so any will do.
            let master = map.master(fastrand::u8(client.layout().shards()));
            let dial = || Feed::dial(Arc::clone(&client.routes.atlas), master.clone());
            let feed = (self.0.get(dial).await).inspect_err(|_| client.routes.doubt(&map))?;
            let listener = feed.wakeups.listen(channel.as_bytes());
            feed.channels.lock().insert(channel.clone());
            let subscribed = feed.link.query(redis::cmd("SUBSCRIBE").arg(&channel)).await;
            let subscribed = subscribed.map_err(|cause| classify(&feed.address, &cause));
            if subscribed.is_err() {
                self.0.discard(&feed);
                client.routes.doubt(&map);
            }
            subscribed.map(|()| (feed, listener))
        };
        let (feed, listener) = client.reconnection.persist(attempt).await?;
        Ok(async move {
            tokio::select! {
                () = listener.woken() => {}
                () = feed.link.lost() => {}
                () = tokio::time::sleep(SAFETY_NET) => {}
            }
        })
    }

    pub(crate) fn hang_up(&self) {
        self.0.clear();
    }
}

//! A handle's place in the line of the takers that wait for a queue. `takers.lua` has the server's side.

use std::sync::Arc;
use std::time::Duration;

use redis::{FromRedisValue, Value};
use store_core::Result;
use store_core::backend::{Deadline, Wake, nonce};

use crate::client::Client;
use crate::layout::Kind;
use crate::subscriptions::Subscriptions;

/// How long a taker that was woken has, before one on standby looks.
const STANDBY: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Taker {
    client: Arc<Client>,
    queue: String,
    /// The channel on which the taker is woken, which is also its name in the line.
    channel: String,
}

impl Taker {
    async fn ask<T: FromRedisValue>(&self, operation: &str) -> Result<T> {
        let (shard, names) = self.client.layout().queue(&self.queue);
        let arguments = [self.channel.as_bytes()];
        self.client.ask(shard, operation, names, &arguments).await
    }
}

/// Dropping the place leaves the line, and passes a wake-up on.
struct PlaceInLine(Option<Taker>);

impl PlaceInLine {
    /// The script has taken the taker out of the line, and a pop has followed.
    fn used(mut self) {
        self.0.take();
    }
}

impl Drop for PlaceInLine {
    fn drop(&mut self) {
        // If the request does not get through, a taker on standby steps in.
        if let (Some(taker), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(
                Deadline::grace().run(async move { taker.ask::<Value>("leave_line").await }),
            );
        }
    }
}

/// Ends when the queue probably has an item. One item ends about one wait.
pub(crate) async fn until_item(
    client: &Arc<Client>,
    subscriptions: &Subscriptions,
    queue: &str,
) -> Result<Wake> {
    let layout = client.layout();
    let shard = layout.shard_of(queue);
    let taker = Taker {
        client: Arc::clone(client),
        queue: queue.to_owned(),
        channel: layout.name(shard, Kind::Takers, &nonce()),
    };
    let place = PlaceInLine(Some(taker.clone()));
    loop {
        let (woken, on_standby) = tokio::try_join!(
            subscriptions.listen(client, taker.channel.clone(), Some(shard)),
            subscriptions.listen(client, format!("{}:standby", taker.channel), Some(shard)),
        )?;
        let (length, is_in_line): (u64, bool) = taker.ask("join_line").await?;
        let pause = async {
            if !is_in_line {
                tokio::time::sleep(POLL_INTERVAL).await;
            } else if on_standby.await {
                tokio::time::sleep(STANDBY).await;
            }
        };
        let is_woken = length > 0
            || tokio::select! {
                biased;
                is_woken = woken => is_woken,
                () = pause => false,
            };
        if is_woken {
            return Ok(Wake::exclusive(move || place.used()));
        }
    }
}

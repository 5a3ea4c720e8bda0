//! Keeps a job's keys from expiring while any of its handles is open.

use std::time::Duration;

use redis::Value;
use store_core::{Error, ErrorKind, Result};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::Client;
use crate::layout::Kind;
use crate::scan::scan;

const KEYS_PER_RENEWAL: usize = 1000;

/// Renews a job's keys until it is dropped.
pub(crate) struct Renewer {
    _stop: DropGuard,
}

impl Renewer {
    /// The renewer has its own thread and connections, so a rank that computes for long loses nothing.
    pub(crate) fn start(handle: &Client, ttl: Duration) -> Result<Self> {
        let client = handle.with_own_connections();
        let stop = CancellationToken::new();
        let renewer = Self {
            _stop: stop.clone().drop_guard(),
        };
        let renewing = async move {
            loop {
                tokio::time::sleep(ttl / 8).await;
                match renew(&client, ttl).await {
                    Ok(()) => {}
                    // The handle's own calls report the reset.
                    Err(error) if error.kind() == ErrorKind::StoreReset => return,
                    Err(error) => tracing::warn!("cannot renew the ttl: {error}"),
                }
            }
        };
        let work = move || match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
        {
            Ok(runtime) => _ = runtime.block_on(stop.run_until_cancelled(renewing)),
            Err(cause) => tracing::warn!("cannot renew the ttl: {cause}"),
        };
        let thread = std::thread::Builder::new().name("rankstore-ttl".into());
        thread.spawn(work).map_err(|cause| {
            Error::new(ErrorKind::Io, "cannot start a thread to renew the ttl").with_source(cause)
        })?;
        Ok(renewer)
    }
}

/// Renews the whole job, unless one of its handles did so within a quarter of the ttl.
pub(crate) async fn renew(client: &Client, ttl: Duration) -> Result<()> {
    let layout = client.layout();
    let turn = layout.name(
        0,
        Kind::Turn,
        &format!("{}:{}", ttl.as_millis(), layout.job()),
    );
    let length = (ttl / 4).as_millis().to_string();
    if !(client.ask::<bool>(0, "take_turn", vec![turn], &[length.as_bytes()])).await? {
        return Ok(());
    }
    // Each shard's epoch comes first, so that it is the first to go and no loss is silent.
    let mut shards = Vec::from_iter(layout.shards().map(|shard| layout.records(shard).to_vec()));
    for name in scan(client, &[Kind::Key, Kind::Queue], layout.job()).await? {
        let shard = layout.split(&name).map(|(shard, _)| usize::from(shard));
        if let Some(names) = shard.and_then(|shard| shards.get_mut(shard)) {
            names.push(name);
        }
    }
    let renewals = layout
        .shards()
        .zip(shards)
        .map(|(shard, names)| async move {
            for batch in names.chunks(KEYS_PER_RENEWAL) {
                client
                    .ask::<Value>(shard, "renew", batch.to_vec(), &[])
                    .await?;
            }
            Ok(())
        });
    futures_util::future::try_join_all(renewals).await.map(drop)
}

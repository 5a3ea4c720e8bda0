//! Finds the namespace's keys with `SCAN`, which never holds a server up for long.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::try_join_all;
use store_core::{Endpoint, Result};

use crate::client::Client;
use crate::discovery::ShardMap;
use crate::failure::classify;
use crate::layout::{Kind, Shard};

const KEYS_PER_STEP: u32 = 1000;

/// The full names of the keys of these kinds that start with `prefix`.
pub(crate) async fn scan(
    client: &Client,
    kinds: &[Kind],
    prefix: &str,
) -> Result<BTreeSet<String>> {
    let pattern = client.layout().pattern(kinds, prefix);
    let attempt = || async {
        let map = client.routes.map().await?;
        let mut masters = HashMap::<&Endpoint, Vec<Shard>>::new();
        for shard in client.layout().shards() {
            masters.entry(map.master(shard)).or_default().push(shard);
        }
        let scans = masters.values().map(|shards| {
            let scanning = scan_master(client, &map, shards, &pattern);
            client.routes.on_master(&map, shards[0], scanning)
        });
        Ok(try_join_all(scans).await?.into_iter().flatten().collect())
    };
    client.reconnection.retry(attempt).await
}

async fn scan_master(
    client: &Client,
    map: &Arc<ShardMap>,
    shards: &[Shard],
    pattern: &str,
) -> Result<Vec<String>> {
    let master = map.master(shards[0]);
    let connection = client.routes.connection(master).await?;
    let (mut found, mut cursor) = (Vec::new(), 0);
    loop {
        let mut step = redis::cmd("SCAN");
        step.arg(cursor).arg("MATCH").arg(pattern);
        let reply = connection.query(step.arg("COUNT").arg(KEYS_PER_STEP));
        let (next, names): (u64, Vec<Vec<u8>>) = reply.await.map_err(|cause| {
            if cause.code().is_none() {
                client.routes.discard(master, &connection);
            }
            classify(master, &cause)
        })?;
        found.extend(names.into_iter().flat_map(String::from_utf8));
        cursor = next;
        if cursor == 0 {
            break;
        }
    }
    // Had a shard left meanwhile, or begun to, keys would be missing. A script that names an
    // absent key is refused in both cases.
    let checks = shards.iter().map(|&shard| async move {
        let absent = vec![client.layout().name(shard, Kind::Epoch, "absent")];
        let check = client.invocation(shard, "exists", None, absent, &[]);
        let reply = check.send_to(&client.routes, master, false).await?;
        reply.map_err(|cause| classify(master, &cause))
    });
    try_join_all(checks).await?;
    Ok(found)
}

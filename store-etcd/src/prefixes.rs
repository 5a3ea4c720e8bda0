//! Lists and deletes what is under a prefix.

use store_core::backend::written_in_parts;
use store_core::{Bytes, Error, Result};

use crate::client::Client;
use crate::failure::is_full;
use crate::messages::{Delete, KeyValue, Operation, Range, successor};

const KEYS_PER_PAGE: i64 = 10_000;
/// For each page etcd visits all the keys that are left, so a long listing gets larger pages.
const MOST_PAGES: i64 = 16;
/// etcd makes no other change while it deletes a range.
const KEYS_PER_DELETION: usize = 1000;

/// All that is in `range`, sorted, and a revision at or before the reads.
pub(crate) async fn read_in_pages(client: &Client, range: Range) -> Result<(i64, Vec<KeyValue>)> {
    let mut page = Range {
        limit: KEYS_PER_PAGE,
        ..range
    };
    let (mut entries, mut earliest) = (Vec::new(), i64::MAX);
    loop {
        let (revision, found) = client.read_one(page.clone()).await?;
        earliest = earliest.min(revision);
        page.limit = page.limit.max(found.count / MOST_PAGES);
        entries.extend(found.kvs);
        match entries.last() {
            Some(last) if found.more => page.key = successor(&last.key),
            _ => return Ok((earliest, entries)),
        }
    }
}

/// The stored names that start with `prefix`, sorted.
pub(crate) async fn names_under(client: &Client, prefix: Bytes) -> Result<Vec<Bytes>> {
    let range = Range {
        keys_only: true,
        ..Range::under(prefix)
    };
    let (_, entries) = read_in_pages(client, range).await?;
    Ok(entries.into_iter().map(|entry| entry.key).collect())
}

/// The items of the queues under `prefix`. They sort by the length of the queue's name first, so
/// this steps from each length that is in use to the next.
async fn items_under(client: &Client, prefix: &str) -> Result<Vec<Vec<Bytes>>> {
    let mut rest = Range {
        keys_only: true,
        limit: 1,
        ..Range::under(client.layout.items())
    };
    let mut runs = Vec::new();
    while let Some(item) = client.read_one(rest.clone()).await?.1.kvs.pop() {
        let Some(len) = client.layout.queue_name_len(&item.key) else {
            rest.key = successor(&item.key);
            continue;
        };
        // A longer prefix would match what follows the name.
        if len >= prefix.len() {
            runs.push(names_under(client, client.layout.queues(len, prefix)).await?);
        }
        rest.key = Range::under(client.layout.queues(len, "")).range_end;
    }
    Ok(runs)
}

pub(crate) async fn delete_prefix(client: &Client, prefix: &str) -> Result<u64> {
    let keys = names_under(client, client.layout.key(prefix)).await?;
    let items = items_under(client, prefix).await?;
    let (mut deleted, mut requests) = (0, 0);
    let deleting = async {
        for range in ranges(&keys) {
            requests += 1;
            deleted += delete_range(client, range).await?;
        }
        for range in Vec::from_iter(items.iter().flat_map(|run| ranges(run))) {
            requests += 1;
            delete_range(client, range).await?;
        }
        Ok(())
    };
    let outcome = deleting.await;
    written_in_parts(requests, outcome).map(|()| deleted)
}

/// Gives the number of keys that it deleted.
async fn delete_range(client: &Client, range: Range) -> Result<u64> {
    let delete = Delete::of(range.clone());
    let revision = match client
        .write(&[Operation::delete_range(delete.clone())])
        .await
    {
        Err(error) if is_full(&error) && !error.outcome_unknown() => {
            return Ok(client.delete_once(delete).await?.deleted.unsigned_abs());
        }
        revision => revision?,
    };
    // A reply has the number too, but may be lost, and a receipt has only the revision.
    let just_before = Range {
        revision: revision.saturating_sub(1),
        count_only: true,
        ..range
    };
    let counted = client.read_one(just_before).await;
    let (_, found) = counted.map_err(Error::with_unknown_outcome)?;
    Ok(found.count.unsigned_abs())
}

/// Short ranges that cover the sorted `names`.
fn ranges(names: &[Bytes]) -> Vec<Range> {
    let covering = |names: &[Bytes]| {
        Some(Range {
            range_end: successor(names.last()?),
            ..Range::of(names.first()?.clone())
        })
    };
    names
        .chunks(KEYS_PER_DELETION)
        .filter_map(covering)
        .collect()
}

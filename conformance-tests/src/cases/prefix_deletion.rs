use std::sync::Arc;

use store_core::{PrefixStore, Result};

use super::prelude::*;
use super::values::ODD_KEYS;
use super::waits::dropped_after;
use crate::Deviation;

cases! { "prefix_deletion":
    the_prefix_is_taken_literally: Literal needs PrefixDeletion,
    an_empty_prefix_takes_only_the_callers_keys: Capabilities needs PrefixDeletion,
    waits_outlast_it: Wait needs PrefixDeletion,
    racers_count_each_key_once: Linearizable needs PrefixDeletion,
    it_goes_past_10_000_keys: Capabilities needs PrefixDeletion,
    queues_go_too_and_are_not_counted: Capabilities needs PrefixDeletion + Queues,
    the_item_of_a_dropped_pop_goes_too: Queue needs PrefixDeletion + Queues,
}

/// Adding one to a prefix's last character, or putting the highest after it, goes wrong on these.
const HIGH_KEYS: [&str; 6] = [
    "\u{7f}",
    "\u{d7ff}",
    "\u{ffff}",
    "\u{10ffff}",
    "\u{10ffff}a",
    "a\u{10ffff}\u{10ffff}",
];

async fn set_all(store: &Handle, keys: &[impl AsRef<str>]) -> Result<()> {
    let pairs = Vec::from_iter(keys.iter().map(|key| (key.as_ref(), &b""[..])));
    store.multi_set(&pairs).await
}

async fn the_prefix_is_taken_literally(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    let deletion = need::<dyn PrefixDeletion>(&store)?;
    let keys = [&ODD_KEYS[..], &HIGH_KEYS].concat();
    set_all(&peer, &keys).await?;
    for prefix in keys.iter().chain(&["none"]) {
        let (gone, kept): (Vec<&str>, Vec<&str>) =
            keys.iter().partition(|key| key.starts_with(prefix));
        let deleted = deletion.delete_prefix(prefix).await?;
        ensure_eq!(deleted, gone.len() as u64, "the number under {prefix:?}");
        ensure!(peer.check(&kept).await?, "a key outside {prefix:?} went");
        for key in &gone {
            ensure_eq!(peer.try_get(key).await?, None, "{key:?} under {prefix:?}");
        }
        set_all(&peer, &gone).await?;
    }
    Ok(())
}

async fn an_empty_prefix_takes_only_the_callers_keys(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    let deletion = need::<dyn PrefixDeletion>(&store)?;
    let outside = ["job", "job0", "job2/k", "k"];
    set_all(&peer, &[&outside[..], &["job/", "job/k"]].concat()).await?;
    let job: Handle = Arc::new(PrefixStore::new("job", Arc::clone(&store)));
    ensure_eq!(
        need::<dyn PrefixDeletion>(&job)?.delete_prefix("").await?,
        2
    );
    ensure!(
        peer.check(&outside).await?,
        "a key of another namespace went"
    );
    ensure_eq!(deletion.delete_prefix("").await?, 4);
    ensure_eq!(deletion.delete_prefix("").await?, 0);
    // A store that had lost its own records would now seem reset, or damaged.
    for (handle, sum) in [store.clone(), peer, cx.open().await?].iter().zip(1..) {
        ensure_eq!(handle.add("k", 1).await?, sum);
    }
    cx.nothing_changed_outside_the_prefix().await
}

async fn waits_outlast_it(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    let deletion = need::<dyn PrefixDeletion>(&store)?;
    peer.set("job/old", b"").await?;
    let mut reading = Box::pin(store.get("job/new"));
    stays_pending(&mut reading).await?;
    let mut popping = store.as_queues().map(|queues| queues.queue_pop("job/q"));
    if let Some(popping) = &mut popping {
        stays_pending(popping).await?;
    }
    ensure_eq!(deletion.delete_prefix("job/").await?, 1);
    peer.set("job/new", b"v").await?;
    ensure_eq!(reading.await?, "v");
    if let Some(popping) = popping {
        need::<dyn Queues>(&peer)?
            .queue_push("job/q", b"item")
            .await?;
        ensure_eq!(popping.await?, "item");
    }
    Ok(())
}

async fn racers_count_each_key_once(cx: &Context) -> Verdict {
    let handles = cx.handles(4).await?;
    need::<dyn PrefixDeletion>(&handles[0])?;
    let racer = |_, store: Handle| async move {
        Ok(need::<dyn PrefixDeletion>(&store)?
            .delete_prefix("k")
            .await?)
    };
    for _ in 0..5 {
        set_all(&handles[0], &numbered("k", 50)).await?;
        let deleted: u64 = race(&handles, racer).await?.into_iter().sum();
        ensure_eq!(deleted, 50, "the sum of the racers' numbers");
    }
    Ok(())
}

async fn it_goes_past_10_000_keys(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let deletion = need::<dyn PrefixDeletion>(&store)?;
    set_all(&store, &numbered("k", 10_050)).await?;
    ensure_eq!(deletion.delete_prefix("k").await?, 10_050);
    ensure_eq!(deletion.delete_prefix("k").await?, 0);
    Ok(())
}

async fn queues_go_too_and_are_not_counted(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    let (queues, deletion) = (
        need::<dyn Queues>(&peer)?,
        need::<dyn PrefixDeletion>(&store)?,
    );
    let are_kept = cx.deviates(Deviation::PrefixDeletionKeepsQueues);
    let names = [
        "a",
        "a/",
        "a/b",
        "a/long name",
        "ab",
        "A",
        "*",
        "%",
        "\u{10ffff}a",
        "b",
    ];
    for name in names.repeat(2) {
        queues.queue_push(name, b"old").await?;
    }
    let mut lens = names.map(|name| (name, 2));
    for prefix in ["?", "_", "*", "%", "a/0", "a/", "\u{10ffff}", "a", ""] {
        let deleted = deletion.delete_prefix(prefix).await?;
        ensure_eq!(deleted, 0, "the number of keys under {prefix:?}");
        for (name, len) in &mut lens {
            if name.starts_with(prefix) && !are_kept {
                *len = 0;
            }
            let left = queues.queue_len(name).await?;
            ensure_eq!(left, *len, "the items of {name:?} after {prefix:?}");
        }
    }
    queues.queue_push("a", b"new").await?;
    let front = if are_kept { "old" } else { "new" };
    ensure_eq!(queues.queue_try_pop("a").await?, some(front));
    Ok(())
}

async fn the_item_of_a_dropped_pop_goes_too(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let (queues, deletion) = (
        need::<dyn Queues>(&store)?,
        need::<dyn PrefixDeletion>(&store)?,
    );
    let are_kept = cx.deviates(Deviation::PrefixDeletionKeepsQueues);
    for polls in 0..6 {
        queues.queue_push("q", b"item").await?;
        let popped = dropped_after(polls, queues.queue_try_pop("q")).await;
        // Where queues are kept, it stays unless it had already left the store.
        let may_be_left = popped.transpose()?.is_none() && are_kept;
        deletion.delete_prefix("q").await?;
        let next = queues.queue_try_pop("q").await?;
        ensure!(
            next.is_none() || may_be_left,
            "the item came after {polls} polls"
        );
    }
    Ok(())
}

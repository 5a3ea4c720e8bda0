use std::pin::Pin;

use futures_util::FutureExt;
use futures_util::future::{maybe_done, poll_immediate};

use super::deadlines::times_out;
use super::prelude::*;
use super::values::ODD_KEYS;
use super::waits::dropped_after;
use crate::context::joined;

cases! { "queues":
    items_come_out_in_order: Queue needs Queues,
    queues_are_not_keys: Queue needs Queues,
    a_pop_waits_for_a_push: Queue needs Queues,
    a_pop_times_out_and_takes_nothing_later: Queue needs Queues,
    each_item_goes_to_one_taker: Queue needs Queues,
    a_dropped_pop_passes_its_wake_up_on: Queue needs Queues,
    a_pop_that_is_no_longer_polled_holds_up_no_other: Sharing needs Queues,
    a_dropped_pop_loses_no_item: Queue needs Queues,
    the_item_of_a_dropped_pop_reaches_other_handles: Queue needs Queues,
    a_later_pop_never_gets_an_earlier_ones_item: Queue needs Queues,
    closing_returns_an_item_in_flight: Queue needs Queues,
    closing_beside_a_waiting_pop_loses_no_item: Close needs Queues,
    a_name_used_both_ways_still_meets_deadlines: Deadline needs Queues,
    queue_names_are_taken_literally: Literal needs Queues,
    a_push_between_any_two_polls_wakes: Queue needs Queues,
}

fn queues(store: &Handle) -> Verdict<&dyn Queues> {
    need(store)
}

async fn items_come_out_in_order(cx: &Context) -> Verdict {
    let (pusher, taker) = cx.pair().await?;
    let (pusher, taker) = (queues(&pusher)?, queues(&taker)?);
    ensure_eq!(taker.queue_try_pop("q").await?, None);
    let items = ["b", "", "a", "a", "\0"];
    for item in items {
        pusher.queue_push("q", item.as_bytes()).await?;
    }
    ensure_eq!(taker.queue_len("other").await?, 0);
    for (taken, item) in (0..).zip(items) {
        ensure_eq!(taker.queue_len("q").await?, 5 - taken);
        ensure_eq!(taker.queue_pop_for("q", Duration::ZERO).await?, item);
    }
    ensure_eq!(pusher.queue_try_pop("q").await?, None);
    Ok(())
}

async fn queues_are_not_keys(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    queues(&store)?.queue_push("q", b"item").await?;
    if let Some(counting) = store.as_key_counting() {
        ensure_eq!(counting.num_keys().await?, 0);
    }
    if let Some(listing) = store.as_key_listing() {
        ensure_eq!(listing.list_keys("").await?, [""; 0]);
    }
    ensure_eq!(queues(&store)?.queue_try_pop("q").await?, some("item"));
    Ok(())
}

async fn a_pop_waits_for_a_push(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    for (pusher, queue) in [(&peer, "q"), (&store, "q"), (&peer, "r")] {
        let mut popping = queues(&store)?.queue_pop(queue);
        stays_pending(&mut popping).await?;
        queues(pusher)?.queue_push(queue, b"item").await?;
        ensure_eq!(popping.await?, "item");
    }
    // Having waited on a queue must not let a push end a wait for a key.
    let mut waiting = store.wait_for(&["k"], FOREVER);
    stays_pending(&mut waiting).await?;
    queues(&peer)?.queue_push("r", b"item").await?;
    stays_pending(&mut waiting).await?;
    ensure_eq!(queues(&peer)?.queue_try_pop("r").await?, some("item"));
    Ok(())
}

async fn a_pop_times_out_and_takes_nothing_later(cx: &Context) -> Verdict {
    let (peer, store) = cx.pair().await?;
    for timeout in [Duration::ZERO, Duration::from_millis(100)] {
        let error = times_out(timeout, queues(&store)?.queue_pop_for("q", timeout)).await?;
        ensure_eq!(error.missing_keys(), ["q"]);
    }
    queues(&peer)?.queue_push("q", b"item").await?;
    ensure_eq!(queues(&peer)?.queue_pop("q").await?, "item");
    Ok(())
}

async fn each_item_goes_to_one_taker(cx: &Context) -> Verdict {
    // Two pushers, and six takers that share three handles.
    let handles = cx.handles(5).await?;
    let racers = [&handles[..], &handles[2..]].concat();
    let racer = |n: usize, store: Handle| async move {
        let mut taken = Vec::new();
        if n < 2 {
            for serial in 0..90 {
                queues(&store)?.queue_push("q", &[n as u8, serial]).await?;
            }
            return Ok(taken);
        }
        for _ in 0..30 {
            taken.push(queues(&store)?.queue_pop("q").await?);
        }
        for pusher in 0..2 {
            let from_one = taken.iter().filter(|item| item.first() == Some(&pusher));
            ensure!(from_one.is_sorted(), "items were taken out of order");
        }
        Ok(taken)
    };
    let mut taken = race(&racers, racer).await?.concat();
    taken.sort_unstable();
    taken.dedup();
    ensure_eq!(taken.len(), 180, "distinct items taken");
    ensure_eq!(queues(&handles[0])?.queue_len("q").await?, 0);
    Ok(())
}

async fn a_dropped_pop_passes_its_wake_up_on(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    for second_taker in [&peer, &store] {
        let mut first = queues(&store)?.queue_pop("q");
        stays_pending(&mut first).await?;
        let mut second = queues(second_taker)?.queue_pop("q");
        stays_pending(&mut second).await?;
        queues(&peer)?.queue_push("q", b"item").await?;
        drop(first);
        ensure_eq!(second.await?, "item");
    }
    Ok(())
}

async fn a_pop_that_is_no_longer_polled_holds_up_no_other(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let store = queues(&store)?;
    let (mut neglected, mut second) = (store.queue_pop("q"), store.queue_pop("q"));
    stays_pending(&mut neglected).await?;
    stays_pending(&mut second).await?;
    store.queue_push("q", b"item").await?;
    store.queue_push("q", b"item").await?;
    ensure_eq!(second.await?, "item");
    ensure_eq!(neglected.await?, "item");
    Ok(())
}

async fn a_dropped_pop_loses_no_item(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let store = queues(&store)?;
    for polls in 0..30 {
        store.queue_push("q", b"first").await?;
        store.queue_push("q", b"second").await?;
        let popping = match polls % 2 {
            0 => dropped_after(polls / 2, store.queue_pop("q"))
                .await
                .map(|item| item.map(Some)),
            _ => dropped_after(polls / 2, store.queue_try_pop("q")).await,
        };
        let first = match popping {
            Some(item) => item?,
            None => store.queue_try_pop("q").await?,
        };
        ensure_eq!(first, some("first"), "after {} polls", polls / 2);
        ensure_eq!(store.queue_try_pop("q").await?, some("second"));
    }
    Ok(())
}

async fn the_item_of_a_dropped_pop_reaches_other_handles(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let (store, peer) = (queues(&store)?, queues(&peer)?);
    let mut left = Vec::new();
    for (round, queue) in numbered("q", 12).into_iter().enumerate() {
        peer.queue_push(&queue, b"item").await?;
        let polls = 1 + round / 2;
        let ended = match round % 2 {
            0 => (dropped_after(polls, store.queue_pop(&queue)).await).map(|item| item.map(Some)),
            _ => dropped_after(polls, store.queue_try_pop(&queue)).await,
        };
        if ended.transpose()?.is_none() {
            // Once this is answered, so is the dropped pop.
            store.queue_len(&queue).await?;
            left.push(queue);
        }
    }
    for queue in &left {
        ensure_eq!(peer.queue_pop(queue).await?, "item");
        ensure_eq!(store.queue_try_pop(queue).await?, None);
    }
    Ok(())
}

async fn a_later_pop_never_gets_an_earlier_ones_item(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let (store, peer) = (queues(&store)?, queues(&peer)?);
    for _ in 0..10 {
        for item in ["1", "2", "3"] {
            peer.queue_push("q", item.as_bytes()).await?;
        }
        let mut slow = maybe_done(store.queue_try_pop("q"));
        poll_immediate(&mut slow).await;
        peer.queue_len("q").await?;
        let earlier = peer.queue_try_pop("q").await?;
        let (later, ()) = tokio::join!(biased; store.queue_try_pop("q"), &mut slow);
        let later = later?;
        ensure!(earlier < later, "{later:?} came out after {earlier:?}");
    }
    Ok(())
}

async fn closing_returns_an_item_in_flight(cx: &Context) -> Verdict {
    let peer = cx.open().await?;
    let peer = queues(&peer)?;
    for polls in 1..8 {
        let store = cx.open().await?;
        peer.queue_push("q", b"item").await?;
        let popped = dropped_after(polls, queues(&store)?.queue_pop("q")).await;
        cx.close_backend(&store).await?;
        let left = peer.queue_try_pop("q").await?;
        ensure_eq!(
            Vec::from_iter(popped.transpose()?.into_iter().chain(left)),
            ["item"]
        );
    }
    Ok(())
}

async fn closing_beside_a_waiting_pop_loses_no_item(cx: &Context) -> Verdict {
    let peer = cx.open().await?;
    let peer = queues(&peer)?;
    let mut delivered = Vec::new();
    for (round, queue) in numbered("q", 16).into_iter().enumerate() {
        let store = cx.open().await?;
        let (taker, name) = (store.clone(), queue.clone());
        let mut popping = Box::pin(async move {
            match queues(&taker)?.queue_pop(&name).await {
                Err(error) if error.kind() == ErrorKind::Closed => Verdict::Ok(0),
                popped => Ok(popped.map(|_| 1)?),
            }
        });
        stays_pending(&mut popping).await?;
        // In a task the pop races the closing. Otherwise it gets some steps on, and the rest afterwards.
        let mut popping = maybe_done(match round % 2 {
            0 => tokio::spawn(popping).map(joined).left_future(),
            _ => popping.right_future(),
        });
        peer.queue_push(&queue, b"item").await?;
        for _ in 0..round / 2 % 4 {
            peer.queue_len(&queue).await?;
            // A store in memory answers at once, which gives the handle's own tasks no turn.
            tokio::task::yield_now().await;
            poll_immediate(&mut popping).await;
        }
        cx.close_backend(&store).await?;
        (&mut popping).await;
        let taken = Pin::new(&mut popping).take_output().transpose()?;
        delivered.push((queue, taken.unwrap_or(0)));
    }
    // Counted last, so that a pop which went out after the closing has had its effect.
    for (queue, taken) in delivered {
        let left = peer.queue_len(&queue).await?;
        ensure_eq!(
            taken + left,
            1,
            "items delivered from {queue} or left there"
        );
    }
    Ok(())
}

async fn a_name_used_both_ways_still_meets_deadlines(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    queues(&store)?.queue_push("queue", b"item").await?;
    store.set("key", b"value").await?;
    let timeout = Duration::from_millis(100);
    // Any result will do, as long as there is one.
    let _ = store.get_for("queue", timeout).await;
    let _ = queues(&store)?.queue_pop_for("key", timeout).await;
    ensure_eq!(queues(&store)?.queue_try_pop("queue").await?, some("item"));
    Ok(())
}

async fn queue_names_are_taken_literally(cx: &Context) -> Verdict {
    let (pusher, taker) = cx.pair().await?;
    let (pusher, taker) = (queues(&pusher)?, queues(&taker)?);
    // Short of 4 KiB, to leave room for prefixes.
    let long = numbered(&"q".repeat(3900), 2);
    let names = Vec::from_iter(ODD_KEYS.into_iter().chain(long.iter().map(String::as_str)));
    let items = numbered("", names.len());
    for (name, item) in names.iter().zip(&items) {
        pusher.queue_push(name, item.as_bytes()).await?;
        pusher.queue_push(name, item.as_bytes()).await?;
    }
    // Backwards, so that two names with one queue give each other's items.
    for (name, item) in names.iter().zip(&items).rev() {
        ensure_eq!(taker.queue_len(name).await?, 2, "queue_len of {name:?}");
        ensure_eq!(
            taker.queue_try_pop(name).await?,
            some(item),
            "queue_try_pop of {name:?}"
        );
        ensure_eq!(taker.queue_pop(name).await?, item, "queue_pop of {name:?}");
        ensure_eq!(taker.queue_len(name).await?, 0, "queue_len of {name:?}");
    }
    Ok(())
}

async fn a_push_between_any_two_polls_wakes(cx: &Context) -> Verdict {
    let (pusher, taker) = cx.pair().await?;
    for (polls, queue) in (1..).zip(numbered("q", 6)) {
        let mut popping = queues(&taker)?.queue_pop(&queue);
        let early = dropped_after(polls, &mut popping).await;
        ensure!(early.is_none(), "a pop ended early: {early:?}");
        queues(&pusher)?.queue_push(&queue, b"item").await?;
        ensure_eq!(popping.await?, "item");
    }
    Ok(())
}

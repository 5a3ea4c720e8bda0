use std::pin::pin;

use futures_util::future::{try_join, try_join_all};

use super::prelude::*;

cases! { "waits":
    a_reader_may_come_first_to_an_empty_store: Wait,
    every_kind_of_write_wakes: Wait,
    a_wait_needs_all_its_keys: Wait,
    a_key_may_be_listed_twice: Wait,
    a_waiting_task_holds_up_no_other: Sharing,
    one_write_wakes_every_waiter: Wait,
    many_tasks_wait_for_different_keys: Wait,
    no_wake_up_is_lost_in_a_race: Wait,
    a_dropped_wait_disturbs_no_other: Sharing,
    a_call_may_be_dropped_at_any_point: Sharing,
    a_call_that_is_set_aside_holds_up_no_other: Sharing,
    a_write_between_any_two_polls_wakes: Wait,
}

async fn a_reader_may_come_first_to_an_empty_store(cx: &Context) -> Verdict {
    let reader = cx.open().await?;
    let mut reading = pin!(reader.get("k"));
    stays_pending(&mut reading).await?;
    cx.open().await?.set("k", b"v").await?;
    ensure_eq!(reading.await?, "v");
    Ok(())
}

async fn every_kind_of_write_wakes(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    for key in ["set", "empty", "add", "compare_set", "multi_set", "append"] {
        let keys = [key];
        let mut waiting = waiter.wait_for(&keys, FOREVER);
        stays_pending(&mut waiting).await?;
        match (key, writer.as_appending()) {
            ("empty", _) => writer.set(key, b"").await?,
            ("add", _) => drop(writer.add(key, 0).await?),
            ("compare_set", _) => drop(writer.compare_set(key, b"", b"v").await?),
            ("multi_set", _) => writer.multi_set(&[("k", b""), (key, b"v")]).await?,
            ("append", Some(writer)) => writer.append(key, b"").await?,
            _ => writer.set(key, b"v").await?,
        }
        waiting.await?;
    }
    Ok(())
}

async fn a_wait_needs_all_its_keys(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    let keys = ["a", "b", "c"];
    let mut both = pin!(async {
        let reading = waiter.multi_get(&keys);
        tokio::select! { ended = waiter.wait(&keys) => ended, read = reading => read.map(drop) }
    });
    for key in ["c", "c", "ab", "a", "b"] {
        stays_pending(&mut both).await?;
        writer.set(key, b"v").await?;
    }
    Ok(both.await?)
}

async fn a_key_may_be_listed_twice(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    writer.set("a", b"1").await?;
    let mut waiting = waiter.wait_for(&["a", "b", "b"], FOREVER);
    stays_pending(&mut waiting).await?;
    writer.set("b", b"2").await?;
    Ok(waiting.await?)
}

// Both calls are in one task, so this also hangs if the wait blocks its thread.
async fn a_waiting_task_holds_up_no_other(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let mut reading = pin!(store.get("k"));
    stays_pending(&mut reading).await?;
    let (value, ()) = tokio::try_join!(reading, store.set("k", b"v"))?;
    ensure_eq!(value, "v");
    Ok(())
}

async fn one_write_wakes_every_waiter(cx: &Context) -> Verdict {
    let handles = cx.handles(4).await?;
    let mut reading = try_join_all((0..200).map(|n| handles[n % 4].get("k")));
    stays_pending(&mut reading).await?;
    handles[0].set("k", b"v").await?;
    ensure_eq!(reading.await?, vec!["v"; 200]);
    Ok(())
}

async fn many_tasks_wait_for_different_keys(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    let keys = numbered("k", 100);
    let mut reading = try_join_all(keys.iter().map(|key| waiter.get(key)));
    stays_pending(&mut reading).await?;
    for key in keys.iter().rev() {
        writer.set(key, key.as_bytes()).await?;
    }
    ensure_eq!(reading.await?, keys);
    Ok(())
}

// Each wait starts just as its key is set, which is when a look followed by a subscription fails.
async fn no_wake_up_is_lost_in_a_race(cx: &Context) -> Verdict {
    let racer = |n: usize, store: Handle| async move {
        for round in 0..100 {
            store.set(&format!("{round}/{n}"), b"").await?;
            store.wait(&numbered(&format!("{round}/"), 3)).await?;
        }
        Ok(())
    };
    race(&cx.handles(3).await?, racer).await.map(drop)
}

async fn a_dropped_wait_disturbs_no_other(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    let mut dropped = waiter.wait_for(&["k"], FOREVER);
    let mut kept = waiter.wait_for(&["k"], FOREVER);
    stays_pending(&mut dropped).await?;
    stays_pending(&mut kept).await?;
    drop(dropped);
    let mut later = waiter.wait_for(&["other"], FOREVER);
    stays_pending(&mut later).await?;
    writer.set("k", b"v").await?;
    kept.await?;
    stays_pending(&mut later).await
}

/// Runs `call`, but drops it after it has been polled `polls` times.
pub(super) async fn dropped_after<F: Future>(polls: usize, call: F) -> Option<F::Output> {
    let mut call = pin!(call);
    for _ in 0..polls {
        if let Some(output) = futures_util::FutureExt::now_or_never(&mut call) {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}

async fn a_call_may_be_dropped_at_any_point(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let large = vec![7; 200_000];
    store.set("k", b"mine").await?;
    let mut finished = 0;
    for polls in 0..40 {
        dropped_after(polls, store.get("never")).await;
        dropped_after(polls, store.set("large", &large)).await;
        dropped_after(polls, store.try_get("large")).await;
        if let Some(added) = dropped_after(polls, store.add("n", 1)).await {
            finished += added.map(|_| 1)?;
        }
        ensure_eq!(store.get("k").await?, "mine");
    }
    let sum = store.add("n", 0).await?;
    ensure!((finished..40).contains(&sum), "39 adds made {sum}");
    Ok(())
}

async fn a_call_that_is_set_aside_holds_up_no_other(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let large = vec![7; 200_000];
    store.set("large", &large).await?;
    for polls in 1..8 {
        let mut reading = pin!(store.try_get("large"));
        let early = dropped_after(polls, &mut reading).await;
        ensure_eq!(store.add("n", 1).await?, polls as i64);
        let value = match early {
            Some(value) => value,
            None => reading.await,
        };
        ensure!(
            value?.is_some_and(|value| value == large),
            "the read that was set aside went wrong"
        );
    }
    Ok(())
}

async fn a_write_between_any_two_polls_wakes(cx: &Context) -> Verdict {
    let (writer, waiter) = cx.pair().await?;
    for (polls, key) in (1..).zip(numbered("k", 6)) {
        let keys = [&key];
        let mut both = pin!(try_join(waiter.wait(&keys), waiter.get(&key)));
        let early = dropped_after(polls, &mut both).await;
        ensure!(early.is_none(), "a wait ended early: {early:?}");
        writer.set(&key, b"v").await?;
        both.await?;
    }
    Ok(())
}

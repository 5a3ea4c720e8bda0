//! More calls than a pool has connections, left unfinished. None may keep what later calls need.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, poll_immediate};
use store_core::Result;

use super::calls::every_call;
use super::prelude::*;

cases! { "pools":
    calls_that_are_not_polled_hold_nothing_up: Sharing,
    dropped_calls_leave_nothing_taken: Sharing,
}

/// More than a pool of 64.
const CALLS: usize = 72;

type Calls<'a> = Vec<BoxFuture<'a, Result<()>>>;

/// The call at `index` of [`every_call`], once for each name.
fn calls_of<'a>(store: &'a Handle, index: usize, names: &'a [String]) -> Calls<'a> {
    let call = |name: &'a String| every_call(store, name, name).swap_remove(index).future;
    names.iter().map(call).collect()
}

/// Polls each call once, and keeps those that have not ended.
async fn advance(calls: &mut Calls<'_>) -> Verdict {
    let mut pending = Vec::new();
    for mut call in calls.drain(..) {
        // Otherwise the task's budget would stop the later ones before their first step.
        match tokio::task::coop::unconstrained(poll_immediate(&mut call)).await {
            Some(outcome) => outcome?,
            None => pending.push(call),
        }
    }
    *calls = pending;
    Ok(())
}

/// Waits that have to wait, and the call at `index` of [`every_call`], which may have a pool of its own.
async fn still_works(store: &Handle, index: usize, step: usize) -> Verdict {
    let name = &format!("after {index}.{step}");
    let queue = format!("{name}/queue");
    let keys = [name];
    let mut waits = vec![
        store.wait(&keys).boxed(),
        store.get(name).map(|read| read.map(drop)).boxed(),
    ];
    if let Some(queues) = store.as_queues() {
        waits.push(queues.queue_pop(&queue).map(|item| item.map(drop)).boxed());
    }
    let writing = async {
        store.try_get(name).await?;
        store.set(name, b"").await?;
        match store.as_queues() {
            Some(queues) => queues.queue_push(&queue, b"").await,
            None => Ok(()),
        }
    };
    let (waited, written) = tokio::join!(biased; join_all(waits), writing);
    written?;
    waited.into_iter().collect::<Result<()>>()?;
    let (key, queue) = (format!("{name}/key"), format!("{name}/other queue"));
    let call = every_call(store, &key, &queue).swap_remove(index);
    if !call.waits() {
        call.future.await?;
    }
    Ok(())
}

async fn calls_that_are_not_polled_hold_nothing_up(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for index in 0..every_call(&store, "k", "q").len() {
        let names = numbered(&format!("{index}/"), CALLS);
        let mut calls = calls_of(&store, index, &names);
        // They are set aside at their first step, and again further on.
        for step in 0..2 {
            advance(&mut calls).await?;
            still_works(&store, index, step).await?;
        }
    }
    Ok(())
}

async fn dropped_calls_leave_nothing_taken(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for (index, call) in every_call(&store, "k", "q").into_iter().enumerate() {
        let names = numbered(&format!("{index}/"), CALLS);
        let mut calls = calls_of(&store, index, &names);
        match call.waits() {
            true => stays_pending(&mut join_all(calls)).await?,
            false => advance(&mut calls).await.map(|()| drop(calls))?,
        }
        still_works(&store, index, 0).await?;
    }
    Ok(())
}

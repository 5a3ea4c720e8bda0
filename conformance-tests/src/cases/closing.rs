use super::calls::every_call;
use super::deadlines::OVERRUN;
use super::prelude::*;
use super::waits::dropped_after;

cases! { "closing":
    later_calls_fail_as_closed: Close,
    pending_calls_fail_as_closed: Close,
    a_write_that_closing_cuts_short_tells_the_truth: Close,
    other_handles_go_on: Close,
    closing_gives_up_on_a_stalled_store: Close needs Stall,
}

async fn later_calls_fail_as_closed(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    store.close().await?;
    for call in every_call(&store, "k", "q") {
        let kind = call.future.await.map_err(|error| error.kind());
        ensure_eq!(kind, Err(ErrorKind::Closed), "{}", call.method);
    }
    store.close().await?;
    ensure_eq!(peer.try_get("k").await?, None);
    Ok(())
}

async fn pending_calls_fail_as_closed(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let mut pending = every_call(&store, "k", "q");
    pending.retain(|call| call.waits());
    for call in &mut pending {
        stays_pending(&mut call.future).await?;
    }
    store.close().await?;
    for call in pending {
        fails_as(ErrorKind::Closed, call.future.await)?;
    }
    Ok(())
}

async fn a_write_that_closing_cuts_short_tells_the_truth(cx: &Context) -> Verdict {
    let peer = cx.open().await?;
    let mut outcomes = Vec::new();
    for polls in 0..4 {
        let store = cx.open().await?;
        let names = numbered(&format!("{polls}/"), every_call(&store, "k", "q").len());
        let mut writes = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let mut call = every_call(&store, name, name).swap_remove(index);
            if call.writes && !call.method.starts_with("delete_") {
                let early = dropped_after(polls, &mut call.future).await;
                writes.push((name.clone(), call, early));
            }
        }
        cx.close_backend(&store).await?;
        for (name, call, early) in writes {
            let outcome = match early {
                Some(outcome) => outcome,
                None => call.future.await,
            };
            outcomes.push((name, call.method, outcome));
        }
    }
    for (name, method, outcome) in outcomes {
        // Each of these writes leaves one byte, 1, or one item.
        let applied = match peer.as_queues().filter(|_| method == "queue_push") {
            Some(queues) => "1".repeat(queues.queue_len(&name).await? as usize).into(),
            None => peer.try_get(&name).await?.unwrap_or_default(),
        };
        let is_truthful = match &outcome {
            Ok(()) => applied == "1",
            Err(error) if error.kind() != ErrorKind::Closed => false,
            Err(error) => applied.is_empty() || (error.outcome_unknown() && applied == "1"),
        };
        ensure!(
            is_truthful,
            "{method} gave {outcome:?}, and left {applied:?}"
        );
    }
    Ok(())
}

async fn other_handles_go_on(cx: &Context) -> Verdict {
    let (survivor, closed) = cx.pair().await?;
    let dropped = cx.open_unshared().await?;
    let mut waiting = survivor.wait_for(&["k"], FOREVER);
    stays_pending(&mut waiting).await?;
    closed.set("a", b"1").await?;
    dropped.set("b", b"2").await?;
    cx.close_backend(&closed).await?;
    drop(dropped);
    ensure_eq!(survivor.multi_get(&["a", "b"]).await?, ["1", "2"]);
    cx.open().await?.set("k", b"v").await?;
    Ok(waiting.await?)
}

async fn closing_gives_up_on_a_stalled_store(cx: &Context) -> Verdict {
    const LIMIT: Duration = Duration::from_secs(5).saturating_add(OVERRUN);
    const HOUR: Duration = Duration::from_secs(3600);
    let faults = cx.faults()?;
    let store = cx.open_backend(HOUR).await?;
    store.set("k", b"v").await?;
    let _lease = match store.as_leasing() {
        Some(leasing) => leasing.acquire_lease("l", b"", HOUR).await?,
        None => None,
    };
    cx.hooked(faults.stall().await)?;
    if let Some(queues) = store.as_queues() {
        let popped = queues.queue_pop_for("q", Duration::ZERO).await;
        fails_as(ErrorKind::Timeout, popped)?;
    }
    let closed = tokio::time::timeout(LIMIT, store.close()).await;
    faults.resume().await?;
    ensure!(closed.is_ok(), "close() took more than {LIMIT:?}");
    Ok(())
}

use super::calls::every_call;
use super::prelude::*;

cases! { "closing":
    later_calls_fail_as_closed,
    pending_calls_fail_as_closed,
    other_handles_go_on,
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
    pending.retain(|call| matches!(call.method, "wait" | "get" | "multi_get" | "queue_pop"));
    for call in &mut pending {
        stays_pending(&mut call.future).await?;
    }
    store.close().await?;
    for call in pending {
        fails_as(ErrorKind::Closed, call.future.await)?;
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

//! Each kind of write, with its reply lost. A backend that blindly sends it again applies it twice.

use std::pin::pin;

use store_core::Result;

use super::prelude::*;
use crate::context::optional_hook;

cases! { "faults":
    a_write_whose_reply_is_lost_is_not_repeated: AtMostOnce needs CutReplies,
    a_push_or_pop_whose_reply_is_lost_is_not_repeated: AtMostOnce needs Queues + CutReplies,
    a_dropped_pop_whose_reply_is_lost_leaves_its_item_or_an_error: AtMostOnce needs Queues + CutReplies,
    a_prefix_deletion_whose_reply_is_lost_gives_no_wrong_number: AtMostOnce needs PrefixDeletion + CutReplies,
}

/// Where to cut. The steps are long, since all that matters is which reply is lost.
fn cut_points() -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), |len| Some(len + 4 + len / 2))
}

/// The result, unless a cut took it.
fn unless_lost<T>(outcome: Result<T>) -> Verdict<Option<T>> {
    match outcome {
        Err(error) if error.outcome_unknown() || error.kind() == ErrorKind::ConnectionLost => {
            Ok(None)
        }
        outcome => Ok(Some(outcome?)),
    }
}

/// Runs `call`, and cuts after `len` bytes of replies. The call is then set aside for `meanwhile`,
/// whose result is `None` if the call ended before the cut.
async fn cut_during<T, U>(
    cx: &Context,
    len: usize,
    call: impl Future<Output = Result<T>>,
    meanwhile: impl Future<Output = Verdict<U>>,
) -> Verdict<(Option<T>, Option<U>)> {
    let mut call = pin!(call);
    tokio::select! {
        biased;
        cut = cx.faults()?.cut_replies_after(len) => optional_hook(cut)?,
        outcome = &mut call => return Ok((unless_lost(outcome)?, None)),
    }
    let meanwhile = meanwhile.await?;
    Ok((unless_lost(call.await)?, Some(meanwhile)))
}

/// Changes `key` from `1`, and says whether the result is that of doing so once.
async fn write(store: &Handle, method: &str, key: &str) -> Result<bool> {
    Ok(match method {
        "set" => store.set(key, b"2").await.map(|()| true)?,
        "multi_set" => store.multi_set(&[(key, b"2")]).await.map(|()| true)?,
        "compare_set" => store.compare_set(key, b"1", b"2").await.map(|_| true)?,
        "add" => store.add(key, 1).await? == 2,
        "append" => {
            (store.capability::<dyn Appending>()?.append(key, b"2").await).map(|()| true)?
        }
        _ => {
            store
                .capability::<dyn KeyDeletion>()?
                .delete_key(key)
                .await?
        }
    })
}

// Most writes look the same when they are repeated, unless a peer undoes them in between.
async fn a_write_whose_reply_is_lost_is_not_repeated(cx: &Context) -> Verdict {
    cx.faults()?;
    let (store, peer) = cx.pair().await?;
    let mut methods = vec![
        ("set", some("2")),
        ("multi_set", some("2")),
        ("compare_set", some("2")),
        ("add", some("2")),
    ];
    methods.extend(store.as_appending().map(|_| ("append", some("12"))));
    methods.extend(store.as_key_deletion().map(|_| ("delete_key", None)));
    for (method, written) in methods {
        for len in cut_points() {
            let key = format!("{method}/{len}");
            // The read restores the connection, so that the cut falls on the write.
            store.try_get(&key).await?;
            if unless_lost(peer.set(&key, b"1").await)?.is_none() {
                continue;
            }
            let undoing = async {
                let is_applied = peer.try_get(&key).await? == written;
                Ok(is_applied && unless_lost(peer.set(&key, b"1").await)?.is_some())
            };
            let (is_right, was_undone) =
                cut_during(cx, len, write(&store, method, &key), undoing).await?;
            let value = peer.try_get(&key).await?;
            let is_once = value == some("1") || (value == written && was_undone != Some(true));
            ensure!(
                is_once && is_right != Some(false),
                "{method} was applied twice after a cut at byte {len}, and left {value:?}"
            );
            if was_undone.is_none() {
                break;
            }
        }
    }
    Ok(())
}

async fn a_push_or_pop_whose_reply_is_lost_is_not_repeated(cx: &Context) -> Verdict {
    cx.faults()?;
    let (store, peer) = cx.pair().await?;
    let (store, peer) = (need::<dyn Queues>(&store)?, need::<dyn Queues>(&peer)?);
    for method in ["queue_push", "queue_try_pop", "queue_pop"] {
        for len in cut_points() {
            let queue = format!("{method}/{len}");
            store.queue_len(&queue).await?;
            let filling = async {
                peer.queue_push(&queue, b"first").await?;
                peer.queue_push(&queue, b"second").await
            };
            if unless_lost(filling.await)?.is_none() {
                continue;
            }
            let call = async {
                match method {
                    "queue_push" => store.queue_push(&queue, b"third").await,
                    "queue_try_pop" => store.queue_try_pop(&queue).await.map(drop),
                    _ => store.queue_pop(&queue).await.map(drop),
                }
            };
            let (_, cut) = cut_during(cx, len, call, async { Ok(()) }).await?;
            let left = peer.queue_len(&queue).await?;
            ensure!(
                left.abs_diff(2) <= 1,
                "{method} was applied twice after a cut at byte {len}: 2 items became {left}"
            );
            if cut.is_none() {
                break;
            }
        }
    }
    Ok(())
}

async fn a_dropped_pop_whose_reply_is_lost_leaves_its_item_or_an_error(cx: &Context) -> Verdict {
    cx.faults()?;
    let store = cx.open().await?;
    let store = need::<dyn Queues>(&store)?;
    for len in cut_points() {
        let queue = len.to_string();
        if unless_lost(store.queue_push(&queue, b"item").await)?.is_none() {
            continue;
        }
        tokio::select! {
            biased;
            cut = cx.faults()?.cut_replies_after(len) => optional_hook(cut)?,
            popped = store.queue_try_pop(&queue) => return unless_lost(popped).map(drop),
        }
        let next = unless_lost(store.queue_try_pop(&queue).await)?;
        ensure!(
            next != Some(None),
            "the item was lost in silence after a cut at byte {len}"
        );
    }
    Ok(())
}

async fn a_prefix_deletion_whose_reply_is_lost_gives_no_wrong_number(cx: &Context) -> Verdict {
    cx.faults()?;
    let store = cx.open().await?;
    let deletion = need::<dyn PrefixDeletion>(&store)?;
    for len in cut_points() {
        let prefix = format!("{len}/");
        let keys = ["a", "b"].map(|name| format!("{prefix}{name}"));
        // The read restores the connection.
        store.try_get(&prefix).await?;
        if unless_lost(store.multi_set(&[(&keys[0], b""), (&keys[1], b"")]).await)?.is_none() {
            continue;
        }
        let deleting = deletion.delete_prefix(&prefix);
        let (deleted, cut) = cut_during(cx, len, deleting, async { Ok(()) }).await?;
        if let Some(deleted) = deleted {
            ensure_eq!(deleted, 2, "the number after a cut at byte {len}");
            for key in &keys {
                ensure_eq!(store.try_get(key).await?, None);
            }
        }
        if cut.is_none() {
            break;
        }
    }
    Ok(())
}

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures_util::future::join_all;
use parking_lot::Mutex;
use store_core::Result;
use store_core::backend::add_to_counter;

use super::calls::every_call;
use super::deadlines::{OVERRUN, times_out};
use super::leases::{LONG_TTL, hold};
use super::prelude::*;
use super::waits::dropped_after;
use crate::context::optional_hook;
use crate::progress::Call;

cases! { "faults":
    reads_and_waits_outlast_a_cut: AtMostOnce needs CutConnections,
    a_waiting_pop_outlasts_a_cut: AtMostOnce needs Queues + CutConnections,
    a_silent_connection_is_replaced: AtMostOnce needs SilenceConnections,
    no_write_is_applied_twice: AtMostOnce needs CutConnections,
    opening_outlasts_a_cut_inside_any_reply: AtMostOnce needs CutReplies,
    calls_outlast_a_cut_inside_any_reply: AtMostOnce needs CutReplies,
    an_add_that_was_applied_is_never_called_refused: AtMostOnce needs CutReplies,
    a_stalled_store_meets_every_deadline_and_recovers: Deadline needs Stall,
    a_store_that_came_back_empty_is_a_lasting_error: AtMostOnce needs RestartEmpty,
    lease_tokens_grow_past_a_store_that_came_back_empty: Lease needs Leasing + RestartEmpty,
}

async fn reads_and_waits_outlast_a_cut(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let store = cx.open().await?;
    store.set("old", b"kept").await?;
    for key in numbered("k", 3) {
        let mut reading = Box::pin(store.get(&key));
        stays_pending(&mut reading).await?;
        cx.hooked(faults.cut_connections().await)?;
        // Set before the waiter can have subscribed again.
        cx.open().await?.set(&key, b"v").await?;
        ensure_eq!(reading.await?, "v");
        cx.hooked(faults.cut_connections().await)?;
        ensure_eq!(store.try_get("old").await?, some("kept"));
    }
    Ok(store.set("old", b"writable").await?)
}

async fn a_waiting_pop_outlasts_a_cut(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let store = cx.open().await?;
    let queues = need::<dyn Queues>(&store)?;
    let mut popping = queues.queue_pop("q");
    stays_pending(&mut popping).await?;
    // Once this is answered, so is the pop's first try, which a cut could leave in doubt.
    queues.queue_len("q").await?;
    cx.hooked(faults.cut_connections().await)?;
    stays_pending(&mut popping).await?;
    let pusher = cx.open().await?;
    need::<dyn Queues>(&pusher)?
        .queue_push("q", b"item")
        .await?;
    ensure_eq!(popping.await?, "item");
    Ok(())
}

async fn a_silent_connection_is_replaced(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let (reader, waiter) = cx.pair().await?;
    reader.set("old", b"kept").await?;
    let mut waiting = waiter.wait_for(&["k"], FOREVER);
    stays_pending(&mut waiting).await?;
    optional_hook(faults.silence_connections().await)?;
    cx.open().await?.set("k", b"v").await?;
    let (read, ()) = tokio::try_join!(reader.try_get("old"), waiting)?;
    ensure_eq!(read, some("kept"));
    ensure_eq!(reader.add("n", 1).await?, 1);
    Ok(())
}

/// How many writes were acknowledged, and how many more may have been applied.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    acknowledged: u64,
    unknown: u64,
}

impl Tally {
    fn count<T>(&mut self, outcome: Result<T>) -> Verdict {
        match outcome {
            Ok(_) => self.acknowledged += 1,
            Err(error) if error.outcome_unknown() => self.unknown += 1,
            Err(error) if error.kind() == ErrorKind::ConnectionLost => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn allows(self, applied: u64, what: &str) -> Verdict {
        let possible = self.acknowledged..=self.acknowledged + self.unknown;
        ensure!(
            possible.contains(&applied),
            "{applied} {what} after {self:?}"
        );
        Ok(())
    }
}

async fn no_write_is_applied_twice(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let observer = cx.open().await?;
    let handles = cx.handles(2).await?;
    let is_over = Arc::new(AtomicBool::new(false));
    let writer = |n: usize, store: Handle| {
        let is_over = Arc::clone(&is_over);
        async move {
            let name = format!("w{n}");
            let mut tally = Tally::default();
            while !is_over.load(Ordering::Relaxed) {
                match (n % 3, store.as_appending(), store.as_queues()) {
                    (1, Some(store), _) => tally.count(store.append(&name, b".").await)?,
                    (2, _, Some(store)) => tally.count(store.queue_push(&name, b".").await)?,
                    _ => tally.count(store.add(&name, 1).await)?,
                }
            }
            let applied = match (n % 3, store.as_appending(), store.as_queues()) {
                (1, Some(_), _) => store.try_get(&name).await?.unwrap_or_default().len() as u64,
                (2, _, Some(store)) => store.queue_len(&name).await?,
                // A read, since a write could still meet the last cut.
                _ => {
                    add_to_counter(&name, store.try_get(&name).await?.as_deref(), 0)?.unsigned_abs()
                }
            };
            tally.allows(applied, &format!("writes to {name}"))
        }
    };
    let cutting = async {
        for _ in 0..20 {
            // Each cut comes once the writers are going again.
            let before = observer.try_get("w0").await?;
            while observer.try_get("w0").await? == before {}
            cx.hooked(faults.cut_connections().await)?;
        }
        is_over.store(true, Ordering::Relaxed);
        Verdict::Ok(())
    };
    let writers: Vec<_> = handles.iter().cycle().take(12).cloned().collect();
    tokio::try_join!(race(&writers, writer), cutting).map(drop)
}

/// Runs `exchange` again and again, cut ever later in its replies, until it ends before the cut. After
/// each cut it is set aside while `meanwhile` runs.
async fn cut_ever_later<Exchange, Meanwhile>(
    cx: &Context,
    exchange: impl Fn() -> Exchange,
    meanwhile: impl Fn() -> Meanwhile,
) -> Verdict
where
    Exchange: Future<Output = Verdict>,
    Meanwhile: Future<Output = Verdict>,
{
    let faults = cx.faults()?;
    let mut len = 0;
    loop {
        let mut exchanging = pin!(exchange());
        let mut cutting = faults.cut_replies_after(len);
        tokio::select! {
            biased;
            cut = &mut cutting => {
                optional_hook(cut)?;
                meanwhile().await?;
                exchanging.await?;
            }
            verdict = &mut exchanging => {
                verdict?;
                // The cut and the recovery may both have come between two polls.
                let Some(cut) = futures_util::future::poll_immediate(cutting).await else {
                    ensure!(len > 0, "the hook cut nothing");
                    return Ok(());
                };
                optional_hook(cut)?;
            }
        }
        // Byte by byte at first, then in strides, since a TLS handshake has thousands.
        len += 1 + len / 128;
    }
}

async fn opening_outlasts_a_cut_inside_any_reply(cx: &Context) -> Verdict {
    let first = cx.open().await?;
    first.set("k", b"kept").await?;
    let opening = || async {
        let store = cx.open_unshared().await?;
        ensure_eq!(store.try_get("k").await?, some("kept"));
        Ok(())
    };
    cut_ever_later(cx, opening, || ready(Ok(()))).await
}

async fn calls_outlast_a_cut_inside_any_reply(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    store.set("k", b"kept").await?;
    let tally = Mutex::new(Tally::default());
    let calls = || async {
        match store.add("n", 1).await {
            Err(error) if error.kind() != ErrorKind::ConnectionLost => return Err(error.into()),
            added => tally.lock().count(added)?,
        }
        ensure_eq!(store.try_get("missing").await?, None);
        ensure_eq!(store.multi_get(&["k", "k"]).await?, ["kept", "kept"]);
        ensure!(store.check(&["k"]).await?, "a key went missing");
        if let Some(store) = store.as_key_listing() {
            ensure_eq!(store.list_keys("k").await?, ["k"]);
        }
        Ok(())
    };
    cut_ever_later(cx, calls, || ready(Ok(()))).await?;
    let applied = add_to_counter("n", store.try_get("n").await?.as_deref(), 0)?;
    tally.into_inner().allows(applied.unsigned_abs(), "adds")
}

async fn an_add_that_was_applied_is_never_called_refused(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let round = AtomicUsize::new(0);
    let key = || format!("n{}", round.load(Ordering::Relaxed));
    let adding = || async {
        round.fetch_add(1, Ordering::Relaxed);
        match store.add(&key(), 1).await {
            Ok(sum) => ensure_eq!(sum, 1),
            Err(error) => ensure!(
                error.outcome_unknown() || error.kind() == ErrorKind::ConnectionLost,
                "an add to a new key failed for certain: {error:?}"
            ),
        }
        Ok(())
    };
    // It writes only if the add was applied.
    let overwriting = || async { Ok(peer.compare_set(&key(), b"1", b"text").await.map(drop)?) };
    cut_ever_later(cx, adding, overwriting).await
}

async fn ends_in_time(what: &str, timeout: Duration, call: impl Future) -> Verdict {
    let limit = timeout + OVERRUN;
    let has_ended = tokio::time::timeout(limit, call).await.is_ok();
    ensure!(
        has_ended,
        "{what} hung for {limit:?} on a stalled store, with a timeout of {timeout:?}"
    );
    Ok(())
}

async fn a_stalled_store_meets_every_deadline_and_recovers(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let timeout = Duration::from_secs(2);
    let store = cx.open_with(timeout).await?;
    store.set("mine", b"kept").await?;
    let (idle, busy) = (
        cx.open_backend(timeout).await?,
        cx.open_backend(timeout).await?,
    );
    cx.hooked(faults.stall().await)?;
    let calls = every_call(&store, "k", "q")
        .into_iter()
        .map(|call| async move {
            let error = times_out(timeout, call.future).await?;
            let is_honest = !call.writes || error.outcome_unknown();
            ensure!(is_honest, "{} may yet be applied: {error}", call.method);
            Verdict::Ok(())
        });
    for call in every_call(&busy, "busy key", "busy queue") {
        dropped_after(2, call.future).await;
    }
    // Any result will do: an opening may put off connecting, and a closing need not say goodbye.
    let (verdicts, opened, closed_idle, closed_busy) = tokio::join!(
        join_all(calls),
        ends_in_time("opening", timeout, cx.open_backend(timeout)),
        ends_in_time("close() of an idle handle", timeout, idle.close()),
        ends_in_time("close() of a busy handle", timeout, busy.close()),
    );
    faults.resume().await?;
    (verdicts
        .into_iter()
        .chain([opened, closed_idle, closed_busy]))
    .collect::<Verdict>()?;
    ensure_eq!(store.get("mine").await?, "kept");
    ensure_eq!(store.add("n", 5).await?, 5);
    Ok(())
}

async fn a_store_that_came_back_empty_is_a_lasting_error(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let (waiter, idle) = cx.pair().await?;
    idle.set("k", b"v").await?;
    let mut waiting = waiter.wait_for(&["never"], FOREVER);
    stays_pending(&mut waiting).await?;
    let restarting = cx.progress.begin(Call::setup("restart_empty"));
    cx.hooked(faults.restart_empty().await)?;
    drop(restarting);
    fails_as(ErrorKind::StoreReset, waiting.await)?;

    let newcomer = cx.open().await?;
    newcomer.set("new", b"life").await?;
    fails_as(ErrorKind::StoreReset, idle.try_get("k").await)?;
    for call in every_call(&idle, "k", "q") {
        let kind = call.future.await.map_err(|error| error.kind());
        ensure_eq!(kind, Err(ErrorKind::StoreReset), "{}", call.method);
    }
    ensure_eq!(newcomer.try_get("k").await?, None);
    Ok(())
}

// What a lease protects outlives the store, and refuses a token below the highest that it has seen.
async fn lease_tokens_grow_past_a_store_that_came_back_empty(cx: &Context) -> Verdict {
    let faults = cx.faults()?;
    let (store, mut before) = (cx.open().await?, 0);
    for _ in 0..10 {
        let lease = hold(&store, "l", LONG_TTL).await?;
        before = lease.token();
        lease.release().await?;
    }
    cx.close_all().await?;
    let restarting = cx.progress.begin(Call::setup("restart_empty"));
    cx.hooked(faults.restart_empty().await)?;
    drop(restarting);
    let after = hold(&cx.open().await?, "l", LONG_TTL).await?.token();
    ensure!(
        after > before,
        "the token was {before} before the restart, and {after} after it"
    );
    Ok(())
}

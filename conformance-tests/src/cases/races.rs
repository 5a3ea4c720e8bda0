//! Races with a window of microseconds, which show only in many tries on threads that really overlap.
//!
//! Each runs for a set time, so a fast store makes thousands of tries and a slow one is not kept long.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{poll_immediate, try_join_all};
use tokio::task::yield_now;

use super::prelude::*;
use crate::context::joined;

cases! { "races":
    adds_are_atomic: Add,
    compare_sets_are_atomic: CompareSet,
    appends_are_atomic: Linearizable needs Appending,
    deletions_are_atomic: Linearizable needs KeyDeletion,
    pushes_and_pops_are_atomic: Queue needs Queues,
    an_overwritten_key_is_never_missing: Linearizable,
    a_write_wakes_a_wait_that_is_just_beginning: Wait,
    a_push_wakes_a_pop_that_is_just_beginning: Queue needs Queues,
    every_handle_gets_its_turn_on_a_contended_key: Linearizable,
}

const DURATION: Duration = Duration::from_millis(200);
const RACERS: usize = 6;
/// Even the slowest store makes this many tries, and the fastest leaves no more keys than that.
const TRIES: std::ops::Range<usize> = 24..50_000;
/// Tries move on to a new key, since creating one is often other code than changing it.
const TRIES_PER_KEY: usize = 4;

/// What the racers share.
struct Race {
    started: Instant,
    tries: AtomicUsize,
    is_abandoned: AtomicBool,
}

impl Race {
    /// A number that no other try has, until the race is over.
    async fn next_try(&self) -> Option<usize> {
        yield_now().await;
        let tries = self.tries.load(SeqCst);
        let is_on = tries < TRIES.start || (tries < TRIES.end && self.started.elapsed() < DURATION);
        (is_on && !self.is_abandoned.load(SeqCst)).then(|| self.tries.fetch_add(1, SeqCst))
    }
}

/// Threads cannot be cancelled, so this tells them when the case has ended.
struct Abandon(Arc<Race>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, SeqCst);
    }
}

/// Runs a racer for each handle, on a thread of its own: a runtime would take quick tasks in turn.
async fn race_on_threads<T, Fut>(
    handles: &[Handle],
    racer: impl Fn(usize, Handle, Arc<Race>) -> Fut,
) -> Verdict<Vec<T>>
where
    T: Send + 'static,
    Fut: Future<Output = Verdict<T>> + Send + 'static,
{
    let race = Abandon(Arc::new(Race {
        started: Instant::now(),
        tries: AtomicUsize::new(0),
        is_abandoned: AtomicBool::new(false),
    }));
    let threads = handles.iter().enumerate().map(|(n, store)| {
        let racing = racer(n, Arc::clone(store), Arc::clone(&race.0));
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(racing)).map(joined)
    });
    try_join_all(Vec::from_iter(threads)).await
}

fn key_of(try_number: usize) -> String {
    format!("k{}", try_number / TRIES_PER_KEY)
}

/// Fails if two racers got a result that only one may get.
fn each_once<T: Ord + std::fmt::Debug>(results: Vec<Vec<T>>, what: &str) -> Verdict {
    let mut seen = BTreeSet::new();
    for result in results.iter().flatten() {
        ensure!(seen.insert(result), "two {what}: {result:?}");
    }
    Ok(())
}

async fn adds_are_atomic(cx: &Context) -> Verdict {
    let racer = |_, store: Handle, race: Arc<Race>| async move {
        let mut sums = Vec::new();
        while let Some(key) = race.next_try().await.map(key_of) {
            let sum = store.add(&key, 1).await?;
            sums.push((key, sum));
        }
        Ok(sums)
    };
    let sums = race_on_threads(&cx.handles(RACERS).await?, racer).await?;
    each_once(sums, "adds returned one sum")
}

async fn compare_sets_are_atomic(cx: &Context) -> Verdict {
    let racer = |_, store: Handle, race: Arc<Race>| async move {
        let mut replaced = Vec::new();
        while let Some(number) = race.next_try().await {
            let (key, own) = (key_of(number), number.to_string());
            let mut seen = Bytes::new();
            for _ in 0..TRIES_PER_KEY {
                let after = store.compare_set(&key, &seen, own.as_bytes()).await?;
                if after == some(&own) {
                    replaced.push((key, seen));
                    break;
                }
                seen = after.unwrap_or_default();
            }
        }
        Ok(replaced)
    };
    let replaced = race_on_threads(&cx.handles(RACERS).await?, racer).await?;
    each_once(replaced, "calls replaced one value")
}

async fn appends_are_atomic(cx: &Context) -> Verdict {
    let racer = |_, store: Handle, race: Arc<Race>| async move {
        let appending = need::<dyn Appending>(&store)?;
        let mut keys = Vec::new();
        while let Some(key) = race.next_try().await.map(key_of) {
            appending.append(&key, b".").await?;
            keys.push(key);
        }
        Ok(keys)
    };
    let handles = cx.handles(RACERS).await?;
    let mut appends = BTreeMap::<String, usize>::new();
    for key in race_on_threads(&handles, racer).await?.concat() {
        *appends.entry(key).or_default() += 1;
    }
    let values = handles[0]
        .multi_get(&Vec::from_iter(appends.keys()))
        .await?;
    for ((key, count), value) in appends.iter().zip(values) {
        ensure_eq!(value.len(), *count, "the appends that landed on {key}");
    }
    Ok(())
}

async fn deletions_are_atomic(cx: &Context) -> Verdict {
    let racer = |_, store: Handle, race: Arc<Race>| async move {
        let deletion = need::<dyn KeyDeletion>(&store)?;
        let mut balance = 0_i64;
        while race.next_try().await.is_some() {
            // Only the add that creates the key returns 1.
            balance += i64::from(store.add("k", 1).await? == 1);
            balance -= i64::from(deletion.delete_key("k").await?);
        }
        Ok(balance)
    };
    let balances = race_on_threads(&cx.handles(RACERS).await?, racer).await?;
    ensure_eq!(balances.iter().sum::<i64>(), 0, "creations less deletions");
    Ok(())
}

async fn pushes_and_pops_are_atomic(cx: &Context) -> Verdict {
    let racer = |_, store: Handle, race: Arc<Race>| async move {
        let queues = need::<dyn Queues>(&store)?;
        let mut taken = Vec::new();
        while let Some(number) = race.next_try().await {
            queues
                .queue_push("q", number.to_string().as_bytes())
                .await?;
            let at_once = match number % 2 {
                0 => queues.queue_try_pop("q").await?,
                _ => None,
            };
            taken.push(match at_once {
                Some(item) => item,
                None => queues.queue_pop("q").await?,
            });
        }
        Ok(taken)
    };
    let taken = race_on_threads(&cx.handles(RACERS).await?, racer).await?;
    each_once(taken, "pops took one item")
}

/// Overwrites the key by the method of that name.
async fn overwrite(store: &Handle, key: &str) -> Verdict {
    match (key, store.as_appending()) {
        ("multi_set", _) => store.multi_set(&[(key, b"1")]).await?,
        ("compare_set", _) => drop(store.compare_set(key, b"1", b"1").await?),
        ("add", _) => drop(store.add(key, 1).await?),
        ("append", Some(store)) => store.append(key, b"1").await?,
        _ => store.set(key, b"1").await?,
    }
    Ok(())
}

async fn stays_present(store: &Handle, key: &str, look: usize) -> Verdict {
    let is_present = match look % 2 {
        0 => store.check(&[key]).await?,
        _ => store.try_get(key).await?.is_some(),
    };
    ensure!(is_present, "a key was missing during {key}");
    Ok(())
}

/// A read comes between any two polls of a write, and then races it.
async fn an_overwritten_key_is_never_missing(cx: &Context) -> Verdict {
    let handles = cx.handles(2).await?;
    for key in ["set", "multi_set", "compare_set", "add", "append"] {
        handles[0].set(key, b"1").await?;
        let (mut writing, mut polls) = (Box::pin(overwrite(&handles[0], key)), 0);
        loop {
            if let Some(written) = poll_immediate(&mut writing).await {
                break written?;
            }
            stays_present(&handles[1], key, polls).await?;
            yield_now().await;
            polls += 1;
        }
        let racer = |n: usize, store: Handle, race: Arc<Race>| async move {
            while let Some(number) = race.next_try().await {
                match n {
                    0 => overwrite(&store, key).await?,
                    _ => stays_present(&store, key, number).await?,
                }
            }
            Ok(())
        };
        race_on_threads(&handles, racer).await?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Waiter {
    Wait,
    Get,
    Pop,
}

impl Waiter {
    async fn wait(self, store: &Handle, name: &str) -> Verdict {
        match self {
            Self::Wait => store.wait(&[name]).await?,
            Self::Get => drop(store.get(name).await?),
            Self::Pop => drop(need::<dyn Queues>(store)?.queue_pop(name).await?),
        }
        Ok(())
    }

    async fn write(self, store: &Handle, name: &str) -> Verdict {
        match self {
            Self::Pop => need::<dyn Queues>(store)?.queue_push(name, b"").await?,
            Self::Wait | Self::Get => store.set(name, b"").await?,
        }
        Ok(())
    }
}

/// A write comes between any two of a wait's first polls. Then one racer writes to name after name, at
/// uneven intervals, and the other follows it. No later write can make up for a wake-up that was lost.
async fn follow_a_writer(cx: &Context, waiter: Waiter) -> Verdict {
    let handles = cx.handles(2).await?;
    for polls in 1..=8 {
        let name = format!("{waiter:?} after {polls}");
        let mut waiting = Box::pin(waiter.wait(&handles[1], &name));
        for _ in 0..polls {
            if let Some(ended) = poll_immediate(&mut waiting).await {
                return ended.and(Err(Stop::failed("a wait ended early".into())));
            }
        }
        waiter.write(&handles[0], &name).await?;
        waiting.await?;
    }
    // It ends both racers, since a follower that is far behind races with nothing.
    let is_over = Arc::new(AtomicBool::new(false));
    let racer = |n: usize, store: Handle, race: Arc<Race>| {
        let is_over = Arc::clone(&is_over);
        async move {
            let (mut rng, mut step) = (fastrand::Rng::with_seed(1), 0);
            while !is_over.load(SeqCst) {
                let name = format!("{waiter:?}/{step}");
                if n == 0 {
                    is_over.store(race.next_try().await.is_none(), SeqCst);
                    // Too short for a timer.
                    let until = Instant::now() + Duration::from_micros(rng.u64(..100));
                    while Instant::now() < until {}
                    waiter.write(&store, &name).await?;
                } else {
                    waiter.wait(&store, &name).await?;
                }
                step += 1;
            }
            Ok(())
        }
    };
    race_on_threads(&handles, racer).await.map(drop)
}

async fn a_write_wakes_a_wait_that_is_just_beginning(cx: &Context) -> Verdict {
    follow_a_writer(cx, Waiter::Wait).await?;
    follow_a_writer(cx, Waiter::Get).await
}

async fn a_push_wakes_a_pop_that_is_just_beginning(cx: &Context) -> Verdict {
    follow_a_writer(cx, Waiter::Pop).await
}

async fn every_handle_gets_its_turn_on_a_contended_key(cx: &Context) -> Verdict {
    const TURNS: usize = 5;
    let served = Arc::new(AtomicUsize::new(0));
    // Nobody lets up until all have had their turns, so one that is starved hangs.
    let racer = |_, store: Handle, race: Arc<Race>| {
        let served = Arc::clone(&served);
        async move {
            let mut turns = 0;
            while served.load(SeqCst) < RACERS && !race.is_abandoned.load(SeqCst) {
                store.add("n", 1).await?;
                turns += 1;
                served.fetch_add(usize::from(turns == TURNS), SeqCst);
            }
            Ok(turns)
        }
    };
    let handles = cx.handles(RACERS).await?;
    let turns: usize = race_on_threads(&handles, racer).await?.iter().sum();
    ensure_eq!(handles[0].get("n").await?, turns.to_string());
    Ok(())
}

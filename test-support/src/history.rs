//! Concurrent histories of random calls, judged by the Porcupine checker.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use fastrand::Rng;
use futures_util::future::join_all;
use porcupine_rs::{CheckResult, Model, Operation};
use store_core::{Bytes, ErrorKind, Result, Store};

use crate::PATIENCE;

const TASKS: usize = 6;
const CALLS_OF_A_TASK: usize = 12;

/// What some tasks called, when, and with which replies.
pub struct History(Vec<Operation<Specification>>);

impl History {
    /// How many calls are made.
    pub const CALLS: usize = TASKS * CALLS_OF_A_TASK;

    /// Runs the calls that `seed` chooses.
    pub async fn record(handles: &[Arc<dyn Store>], seed: u64) -> Self {
        Self::record_with(handles, seed, perform).await
    }

    /// The same, with a replacement for [`perform`].
    pub async fn record_with<Performing>(
        handles: &[Arc<dyn Store>],
        seed: u64,
        perform: impl Fn(Arc<dyn Store>, u64, Call) -> Performing + Clone + Send + 'static,
    ) -> Self
    where
        Performing: Future<Output = Result<i64>> + Send,
    {
        Self(record(handles, seed, perform).await)
    }

    /// How many calls got a reply.
    pub fn answered(&self) -> usize {
        self.0.iter().filter(|done| done.op.1.is_some()).count()
    }

    /// Whether some order of the calls, within their times, explains every reply.
    pub fn is_linearizable(&self) -> bool {
        let verdict = porcupine_rs::check_operations_timeout(&self.0, PATIENCE);
        assert_ne!(
            verdict,
            CheckResult::Unknown,
            "the checker gave up on {self:?}"
        );
        verdict == CheckResult::Ok
    }
}

impl std::fmt::Debug for History {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let calls = self
            .0
            .iter()
            .map(|done| (done.call_time, done.return_time, done.op));
        f.debug_list().entries(calls).finish()
    }
}

/// Values are numbers, so that every call makes sense on any of them.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Call {
    Get,
    Set(i64),
    Add(i64),
    /// An expected 0 stands for a missing key.
    CompareSet(i64, i64),
    Delete,
    Push(i64),
    Pop,
}

/// One key and one queue.
#[derive(Clone)]
struct Specification;

impl Model for Specification {
    type State = (i64, Vec<i64>);
    /// With the reply, unless the outcome is unknown. A reply of 0 stands for none.
    type Op = (Call, Option<i64>);
    type Metadata = ();

    fn partition_operations(history: &[Operation<Self>]) -> Vec<Vec<Operation<Self>>> {
        let is_on_queue = |done: &Operation<Self>| matches!(done.op.0, Call::Push(_) | Call::Pop);
        <[_; 2]>::from(history.iter().cloned().partition::<Vec<_>, _>(is_on_queue)).into()
    }

    fn init() -> Self::State {
        (0, Vec::new())
    }

    fn step(state: &Self::State, &(call, reply): &Self::Op) -> (bool, Self::State) {
        let (value, mut queue) = state.clone();
        let (value, due) = match call {
            Call::Get => (value, value),
            Call::Set(new) => (new, 0),
            Call::Add(delta) => (value + delta, value + delta),
            Call::CompareSet(expected, new) if expected == value => (new, new),
            Call::CompareSet(..) => (value, value),
            Call::Delete => (0, (value != 0).into()),
            Call::Push(item) => {
                queue.push(item);
                (value, 0)
            }
            Call::Pop if queue.is_empty() => (value, 0),
            Call::Pop => (value, queue.remove(0)),
        };
        (reply.is_none_or(|reply| reply == due), (value, queue))
    }
}

/// Makes one call, on the key and the queue of `seed`.
pub async fn perform(store: Arc<dyn Store>, seed: u64, call: Call) -> Result<i64> {
    let (key, queue) = (format!("key {seed}"), format!("queue {seed}"));
    let text = |number: i64| {
        if number == 0 {
            Vec::new()
        } else {
            number.to_string().into_bytes()
        }
    };
    let number = |value: Option<Bytes>| {
        value.map_or(0, |value| str::from_utf8(&value).unwrap().parse().unwrap())
    };
    Ok(match call {
        Call::Get => number(store.try_get(&key).await?),
        Call::Set(new) => store.set(&key, &text(new)).await.map(|()| 0)?,
        Call::Add(delta) => store.add(&key, delta).await?,
        Call::CompareSet(expected, new) => {
            number(store.compare_set(&key, &text(expected), &text(new)).await?)
        }
        Call::Delete => store
            .as_key_deletion()
            .unwrap()
            .delete_key(&key)
            .await?
            .into(),
        Call::Push(item) => store
            .as_queues()
            .unwrap()
            .queue_push(&queue, &text(item))
            .await
            .map(|()| 0)?,
        Call::Pop => number(store.as_queues().unwrap().queue_try_pop(&queue).await?),
    })
}

async fn record<Performing>(
    handles: &[Arc<dyn Store>],
    seed: u64,
    perform: impl Fn(Arc<dyn Store>, u64, Call) -> Performing + Clone + Send + 'static,
) -> Vec<Operation<Specification>>
where
    Performing: Future<Output = Result<i64>> + Send,
{
    let clock = Arc::new(AtomicI64::new(0));
    let tasks = handles
        .iter()
        .cycle()
        .take(TASKS)
        .zip(0..)
        .map(|(store, task)| {
            let (store, clock, perform) = (Arc::clone(store), Arc::clone(&clock), perform.clone());
            tokio::spawn(async move {
                let (mut rng, mut last_seen, mut history) =
                    (Rng::with_seed(seed * 100 + task), 0, Vec::new());
                for _ in 0..CALLS_OF_A_TASK {
                    let fresh = rng.i64(1..1 << 40);
                    let call = match rng.u8(..if store.as_queues().is_some() { 11 } else { 8 }) {
                        0 | 1 => Call::Get,
                        2 => Call::Set(fresh),
                        3 | 4 => Call::Add(fresh),
                        5 | 6 => Call::CompareSet(last_seen, fresh),
                        7 => Call::Delete,
                        8 => Call::Push(fresh),
                        _ => Call::Pop,
                    };
                    let call_time = clock.fetch_add(1, Ordering::SeqCst);
                    let (reply, return_time) = match perform(Arc::clone(&store), seed, call).await {
                        Ok(reply) => (Some(reply), clock.fetch_add(1, Ordering::SeqCst)),
                        // It may be applied at any later time, or after all that was seen, as good as never.
                        Err(error) if error.outcome_unknown() => (None, i64::MAX),
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::ConnectionLost | ErrorKind::StoreReset
                            ) =>
                        {
                            continue;
                        }
                        Err(error) => panic!("{call:?}: {error}"),
                    };
                    if matches!(call, Call::Get | Call::Add(_) | Call::CompareSet(..)) {
                        last_seen = reply.unwrap_or(0);
                    }
                    history.push(Operation {
                        client_id: Some(task as u32),
                        call_time,
                        return_time,
                        op: (call, reply),
                        metadata: None,
                    });
                }
                history
            })
        });
    join_all(tasks)
        .await
        .into_iter()
        .flat_map(|history| history.unwrap())
        .collect()
}

//! Merges requests. None joins a batch that has left, so none gets an answer that is older than itself.

use std::hash::Hash;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::gathering::Gathering;

type Callers<In, Out> = Vec<(In, oneshot::Sender<Result<Out>>)>;

struct State<Key, In, Out> {
    waiting: HashMap<Key, Callers<In, Out>>,
    in_flight: usize,
    gathering: Gathering,
}

pub(super) struct Batcher<Key, In, Out> {
    state: Arc<Mutex<State<Key, In, Out>>>,
    order: Order,
}

/// When the next batch of a key leaves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// Once the last is answered, which merges the most. It suits requests for one and the same thing.
    InTurn,
    /// At once, so that no batch holds up another.
    Overlapping,
}

impl<Key, In, Out> Batcher<Key, In, Out>
where
    Key: Clone + Eq + Hash + Send + 'static,
    In: Send + 'static,
    Out: Send + 'static,
{
    pub(super) fn new(gathering: Gathering, order: Order) -> Self {
        let state = State {
            waiting: HashMap::new(),
            in_flight: 0,
            gathering,
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            order,
        }
    }

    /// `send` gives an outcome for each input. It runs to its end, whoever stops waiting.
    pub(super) async fn submit<Sending>(
        &self,
        key: Key,
        input: In,
        send: impl Fn(Key, Vec<In>) -> Sending + Send + 'static,
    ) -> Result<Out>
    where
        Sending: Future<Output = Vec<Result<Out>>> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        {
            let waiting = &mut self.state.lock().waiting;
            if !waiting.contains_key(&key) {
                tokio::spawn(Self::send_all(
                    Arc::clone(&self.state),
                    self.order,
                    key.clone(),
                    send,
                ));
            }
            waiting.entry(key).or_default().push((input, reply));
        }
        replied.await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Closed, "the server is stopping").with_unknown_outcome())
        })
    }

    async fn send_all<Sending>(
        state: Arc<Mutex<State<Key, In, Out>>>,
        order: Order,
        key: Key,
        send: impl Fn(Key, Vec<In>) -> Sending,
    ) where
        Sending: Future<Output = Vec<Result<Out>>>,
    {
        loop {
            let (began, gathering) = (Instant::now(), state.lock().gathering);
            match gathering.end(began) {
                Some(end) => tokio::time::sleep_until(end).await,
                None => tokio::task::yield_now().await,
            }
            let batch = match order {
                Order::InTurn => state.lock().waiting.get_mut(&key).map(std::mem::take),
                Order::Overlapping => state.lock().waiting.remove(&key),
            };
            let (inputs, replies): (Vec<_>, Vec<_>) = batch.into_iter().flatten().unzip();
            state.lock().in_flight += 1;
            let outcomes = send(key.clone(), inputs).await;
            let (mut state, sent) = (state.lock(), replies.len());
            for (reply, outcome) in replies.into_iter().zip(outcomes) {
                let _ = reply.send(outcome);
            }
            let more = state.waiting.get(&key).map_or(0, Vec::len);
            state.in_flight -= 1;
            let overlaps = order == Order::Overlapping && state.in_flight > 0;
            (state.gathering).note_answer(began, Instant::now(), sent + more > 1 || overlaps);
            if order == Order::Overlapping {
                return;
            }
            if more == 0 {
                state.waiting.remove(&key);
                return;
            }
        }
    }
}

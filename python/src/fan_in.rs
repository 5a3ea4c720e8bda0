use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rankstore::{Bytes, Contributions, Delivery, Result};
use tokio::sync::oneshot;

use crate::arguments::{Pairs, Timeout, Value, wrong_type};
use crate::call::Reply;
use crate::errors::{OrRaise, invalid};
use crate::session::Session;
use crate::store::StoreArgument;

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct RoundResult(rankstore::RoundResult);

#[pymethods]
impl RoundResult {
    #[getter]
    fn value(&self) -> Bytes {
        self.0.value.clone()
    }

    #[getter]
    fn senders(&self) -> Vec<String> {
        self.0.senders.clone()
    }
}

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct FanIn {
    rounds: Arc<rankstore::FanIn>,
    session: Arc<Session>,
}

#[pymethods]
impl FanIn {
    #[new]
    #[pyo3(signature = (store, name, fan_in, timeout=None, rounds_kept=None))]
    fn new(
        py: Python<'_>,
        store: StoreArgument<'_>,
        name: &str,
        fan_in: u32,
        timeout: Option<Timeout>,
        rounds_kept: Option<usize>,
    ) -> PyResult<Self> {
        let session = store.connector.session(py)?;
        let mut rounds =
            rankstore::FanIn::new(Arc::clone(&session.store), name, fan_in).or_raise(py)?;
        if let Some(Timeout(timeout)) = timeout {
            rounds = rounds.with_timeout(timeout);
        }
        if let Some(kept) = rounds_kept {
            rounds = rounds.with_rounds_kept(kept);
        }
        let rounds = Arc::new(rounds);
        Ok(Self { rounds, session })
    }

    fn set_fan_in(&self, py: Python<'_>, fan_in: u32) -> Reply {
        let rounds = Arc::clone(&self.rounds);
        (self.session.runner).perform(py, async move { rounds.set_fan_in(fan_in).await })
    }

    fn open_round(&self, py: Python<'_>) -> Reply {
        let rounds = Arc::clone(&self.rounds);
        (self.session.runner).call(py, async move { rounds.open_round().await })
    }

    fn send(&self, py: Python<'_>, round: u64, sender: String, values: Pairs) -> Reply {
        let rounds = Arc::clone(&self.rounds);
        self.session.runner.call(py, async move {
            Ok(rounds.send(round, &sender, &values.borrowed()).await? == Delivery::Sent)
        })
    }

    fn recv(&self, py: Python<'_>, round: u64) -> Reply {
        let rounds = Arc::clone(&self.rounds);
        (self.session.runner).call(py, async move { rounds.recv(round).await.map(RoundResult) })
    }

    /// `combine` is called between two runs of the engine, so it may use the store itself.
    fn serve(&self, py: Python<'_>, round: u64, combine: &Bound<'_, PyAny>) -> Reply {
        let outcome = collect_round(py, self, round)?;
        match outcome.cast_bound::<Collected>(py).map(Bound::get) {
            Ok(_) if !combine.is_callable() => {
                Err(wrong_type("combine must be a function", combine))
            }
            Ok(round) => round.publish(py, combine.call1((&round.values,))?.extract()?),
            Err(_) => Ok(outcome),
        }
    }
}

#[derive(IntoPyObject)]
enum Collecting {
    WasServed(RoundResult),
    Collected(Collected),
}

/// The first half of `serve`.
#[pyfunction]
pub(crate) fn collect_round(py: Python<'_>, fan_in: &FanIn, round: u64) -> Reply {
    let ((ask, asked), (answer, answered)) = (oneshot::channel(), oneshot::channel());
    let (rounds, session) = (Arc::clone(&fan_in.rounds), Arc::clone(&fan_in.session));
    let combine = move |values| async move {
        let _ = ask.send(values);
        Ok(answered.await.unwrap_or_default())
    };
    let serving = async move { rounds.serve_async(round, combine).await.map(RoundResult) };
    fan_in.session.runner.call(py, async move {
        match select(serving.boxed(), asked).await {
            Either::Left((result, _)) => result.map(Collecting::WasServed),
            Either::Right((Err(_), serving)) => serving.await.map(Collecting::WasServed),
            Either::Right((Ok(values), serving)) => {
                let rest = Mutex::new(Some((answer, serving)));
                Ok(Collecting::Collected(Collected {
                    values,
                    rest,
                    session,
                }))
            }
        }
    })
}

type Serving = BoxFuture<'static, Result<RoundResult>>;

/// A round that has all its values, and no result yet.
#[pyclass(frozen, module = "rankstore._native")]
pub(crate) struct Collected {
    #[pyo3(get)]
    values: Contributions,
    rest: Mutex<Option<(oneshot::Sender<Vec<u8>>, Serving)>>,
    session: Arc<Session>,
}

#[pymethods]
impl Collected {
    fn publish(&self, py: Python<'_>, value: Value) -> Reply {
        let rest = self.rest.lock().take();
        let (answer, serving) = rest.ok_or_else(|| invalid(py, "the round has its result"))?;
        let _ = answer.send(value.0);
        self.session.runner.call(py, serving)
    }
}

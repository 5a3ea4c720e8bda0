use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankstore::{Contributions, Delivery};
use tokio::sync::oneshot;

use crate::arguments::{Pairs, PyValue, Timeout, Value};
use crate::errors::OrRaise;
use crate::store::{Session, Store};

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct RoundResult(rankstore::RoundResult);

#[pymethods]
impl RoundResult {
    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> PyValue<'py> {
        PyBytes::new(py, &self.0.value)
    }

    #[getter]
    fn senders(&self) -> Vec<String> {
        self.0.senders.clone()
    }
}

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct FanIn {
    rounds: rankstore::FanIn,
    session: Arc<Session>,
}

#[pymethods]
impl FanIn {
    #[new]
    #[pyo3(signature = (store, name, fan_in, timeout=None, rounds_kept=None))]
    fn new(
        py: Python<'_>,
        store: &Store,
        name: &str,
        fan_in: u32,
        timeout: Option<Timeout>,
        rounds_kept: Option<usize>,
    ) -> PyResult<Self> {
        let session = store.session(py)?;
        let mut rounds =
            rankstore::FanIn::new(Arc::clone(&session.store), name, fan_in).or_raise(py)?;
        if let Some(Timeout(timeout)) = timeout {
            rounds = rounds.with_timeout(timeout);
        }
        if let Some(kept) = rounds_kept {
            rounds = rounds.with_rounds_kept(kept);
        }
        Ok(Self { rounds, session })
    }

    fn set_fan_in(&self, py: Python<'_>, fan_in: u32) -> PyResult<()> {
        self.session.engine.run(py, self.rounds.set_fan_in(fan_in))
    }

    fn send(&self, py: Python<'_>, round: u64, sender: &str, values: Pairs) -> PyResult<bool> {
        let values = values.borrowed();
        let delivery = self
            .session
            .engine
            .run(py, self.rounds.send(round, sender, &values))?;
        Ok(delivery == Delivery::Sent)
    }

    fn recv(&self, py: Python<'_>, round: u64) -> PyResult<RoundResult> {
        self.session
            .engine
            .run(py, self.rounds.recv(round))
            .map(RoundResult)
    }

    /// `combine` is called between two runs of the engine, so it may use the store itself.
    fn serve(
        &self,
        py: Python<'_>,
        round: u64,
        combine: &Bound<'_, PyAny>,
    ) -> PyResult<RoundResult> {
        let ((ask, asked), (answer, answered)) = (oneshot::channel(), oneshot::channel());
        let mut serving = pin!(self.rounds.serve_async(round, async |all| {
            let _ = ask.send(all);
            Ok(answered.await.unwrap_or_default())
        }));
        let collecting = async {
            match select(serving.as_mut(), asked).await {
                Either::Left((result, _)) => result.map(Either::Left),
                Either::Right((Ok(all), _)) => Ok(Either::Right(all)),
                Either::Right((Err(_), serving)) => serving.await.map(Either::Left),
            }
        };
        match self.session.engine.run(py, collecting)? {
            Either::Left(result) => Ok(RoundResult(result)),
            Either::Right(all) => {
                let combined: Value = combine.call1((as_dicts(py, all),))?.extract()?;
                let _ = answer.send(combined.to_vec());
                self.session.engine.run(py, serving).map(RoundResult)
            }
        }
    }
}

fn as_dicts(py: Python<'_>, all: Contributions) -> BTreeMap<String, BTreeMap<String, PyValue<'_>>> {
    let senders = all.into_iter().map(|(sender, values)| {
        let values = values
            .into_iter()
            .map(|(name, value)| (name, PyBytes::new(py, &value)));
        (sender, values.collect())
    });
    senders.collect()
}

use std::sync::Arc;

use pyo3::prelude::*;
use rankstore::{Member, Result};

use crate::arguments::{Timeout, Value, in_range};
use crate::call::Reply;
use crate::errors::{OrRaise, invalid};
use crate::exclusive::Exclusive;
use crate::session::Session;
use crate::store::StoreArgument;

pub(crate) fn member(
    py: Python<'_>,
    rank: Option<i64>,
    world_size: Option<i64>,
) -> PyResult<Member> {
    let number =
        |what, given: Option<i64>| given.map(|given| in_range(py, what, given)).transpose();
    Member::or_env(number("rank", rank)?, number("world size", world_size)?).or_raise(py)
}

#[pyclass(frozen, module = "rankstore")]
pub(crate) struct Group {
    group: Exclusive<rankstore::Group>,
    session: Arc<Session>,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    world_size: u32,
    #[pyo3(get)]
    id: String,
    text: String,
}

/// The constructor, as a function that can give a `Call`.
#[pyfunction]
pub(crate) fn join_group(
    py: Python<'_>,
    store: StoreArgument<'_>,
    name: String,
    rank: Option<i64>,
    world_size: Option<i64>,
    timeout: Option<Timeout>,
) -> Reply {
    let mut member = member(py, rank, world_size)?;
    if let Some(Timeout(timeout)) = timeout {
        member = member.with_timeout(timeout);
    }
    store.call_in_session(py, move |session| Group::join(session, member, name))
}

impl Group {
    async fn join(session: Arc<Session>, member: Member, name: String) -> Result<Self> {
        let group = member.join(Arc::clone(&session.store), &name).await?;
        Ok(Self {
            session,
            rank: group.rank(),
            world_size: group.world_size(),
            id: group.id().to_owned(),
            text: format!("<rankstore.{group:?}>"),
            group: Exclusive::new(group),
        })
    }
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (store, name, rank=None, world_size=None, timeout=None))]
    fn new(
        py: Python<'_>,
        store: StoreArgument<'_>,
        name: String,
        rank: Option<i64>,
        world_size: Option<i64>,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<Self>> {
        Ok(join_group(py, store, name, rank, world_size, timeout)?.extract(py)?)
    }

    fn set_timeout(&self, timeout: Timeout) -> PyResult<()> {
        self.group.claim()?.set_timeout(timeout.0);
        Ok(())
    }

    fn barrier(&self, py: Python<'_>) -> Reply {
        let mut group = self.group.claim()?;
        (self.session.runner).perform(py, async move { group.barrier().await })
    }

    #[pyo3(signature = (value=None, root=0))]
    fn broadcast(&self, py: Python<'_>, value: Option<Value>, root: u32) -> Reply {
        if value.is_none() && self.rank == root {
            let message = format!("rank {root} is the root, and must give a value");
            return Err(invalid(py, message));
        }
        let (mut group, value) = (self.group.claim()?, value.unwrap_or_default());
        (self.session.runner).call(py, async move { group.broadcast(root, &value.0).await })
    }

    #[pyo3(signature = (value, root=0))]
    fn gather(&self, py: Python<'_>, value: Value, root: u32) -> Reply {
        let mut group = self.group.claim()?;
        (self.session.runner).call(py, async move { group.gather(root, &value.0).await })
    }

    fn all_gather(&self, py: Python<'_>, value: Value) -> Reply {
        let mut group = self.group.claim()?;
        (self.session.runner).call(py, async move { group.all_gather(&value.0).await })
    }

    fn close(&self, py: Python<'_>) -> Reply {
        let mut group = self.group.claim()?;
        (self.session.runner).perform(py, async move { group.close().await })
    }

    fn __repr__(&self) -> &str {
        &self.text
    }
}

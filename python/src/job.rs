//! What the torchrun handler needs beyond the public classes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankstore::backend::Deadline;
use rankstore::{PrefixStore, Result};
use store_coord::supervised::Outcome;
use store_core::text::escaped;
use store_job::{JobSettings, Offer, Secret, StallLimits, WorkerEnd, dial_tcp};

use crate::arguments::Timeout;
use crate::attempt::Attempt;
use crate::errors::{OrRaise, invalid};
use crate::membership::{Generation, Membership, SharedMembership};
use crate::probes::{LocalWorkers, Probes};
use crate::session::Session;
use crate::store::Store;

#[pyclass(module = "rankstore._native")]
pub(crate) struct Job {
    job: store_job::Job,
    member: Arc<SharedMembership>,
    session: Arc<Session>,
}

#[pyclass(frozen, get_all, module = "rankstore._native")]
pub(crate) struct JobStatus {
    is_running: bool,
    is_full: bool,
    max_nodes: u32,
    is_orderly: bool,
    silence: Option<String>,
    is_closed: bool,
    failure: Option<String>,
    launch: Option<String>,
    has_taken_part: bool,
    came_late: bool,
    seconds_out_of_touch: f64,
    is_drained: bool,
}

#[pyclass(frozen, get_all, module = "rankstore._native")]
pub(crate) struct Verdicts {
    last_cause: Option<String>,
    max_restarts: Option<u32>,
    is_bad_host: bool,
    store_host: Option<String>,
}

#[derive(FromPyObject)]
struct Servers {
    hosts: Vec<String>,
    addresses: Vec<String>,
    port: u16,
    is_guarded: bool,
    line: Option<u16>,
    id: String,
    secret: String,
}

#[derive(FromPyObject)]
struct End {
    rank: Option<u32>,
    exit_code: Option<i32>,
    signal: Option<String>,
    exceptions: Vec<String>,
    is_stopped: bool,
    has_left_group: bool,
    place: Option<String>,
    age: f64,
}

fn finite(Timeout(timeout): Timeout) -> Option<Duration> {
    (timeout != Duration::MAX).then_some(timeout)
}

/// Gives `None` after `timeout`.
async fn within<T>(
    Timeout(timeout): Timeout,
    call: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    Deadline::after(timeout).run(call).await.transpose()
}

#[pymethods]
impl Job {
    #[new]
    #[pyo3(signature = (store, membership, *, is_repeatable, node_rank, launch, grace, memory, max_restarts, hosts_store, has_guard, stall_warning, stall_restart))]
    #[allow(clippy::too_many_arguments)] // The arguments are Python's keywords.
    fn new(
        py: Python<'_>,
        store: &Store,
        membership: &Membership,
        is_repeatable: bool,
        node_rank: u32,
        launch: String,
        grace: Timeout,
        memory: Timeout,
        max_restarts: Option<u32>,
        hosts_store: bool,
        has_guard: bool,
        stall_warning: Timeout,
        stall_restart: Timeout,
    ) -> PyResult<Self> {
        let url = store.connector.visitor_url().or_raise(py)?;
        let inner = membership.member.membership.claim()?.take();
        let inner = inner.ok_or_else(|| invalid(py, "this membership belongs to a job"))?;
        let reopen = move || {
            let url = url.clone();
            Box::pin(async move { rankstore::registry().open_url(url).await }) as _
        };
        let settings = JobSettings {
            is_repeatable,
            node_rank,
            launch,
            grace: grace.0,
            memory: memory.0,
            max_restarts,
            hosts_store,
            has_guard,
            stall_limits: StallLimits {
                warning: finite(stall_warning),
                restart: finite(stall_restart),
            },
        };
        let job = store_job::Job::new(inner, settings, Arc::new(reopen), dial_tcp());
        Ok(Self {
            job: job.or_raise(py)?,
            member: Arc::clone(&membership.member),
            session: Arc::clone(&membership.member.session),
        })
    }

    fn join(&mut self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Generation>> {
        let engine = self.session.runner.engine;
        let generation = engine.run(py, within(timeout, self.job.join()))?;
        Ok(generation.map(|generation| Generation {
            generation,
            member: Arc::clone(&self.member),
        }))
    }

    fn begin(
        &mut self,
        py: Python<'_>,
        generation: &Generation,
        offer: Option<Servers>,
    ) -> PyResult<Attempt> {
        let engine = self.session.runner.engine;
        let offer = offer.map(|servers| Offer {
            hosts: servers.hosts,
            addresses: servers.addresses,
            port: servers.port,
            is_guarded: servers.is_guarded,
            line: servers.line,
            id: servers.id,
            secret: Secret(servers.secret),
            ..Offer::default()
        });
        let attempt = engine.run(py, self.job.begin(&generation.generation, offer))?;
        Ok(Attempt { attempt, engine })
    }

    fn progress(&self, py: Python<'_>) -> PyResult<String> {
        let engine = self.session.runner.engine;
        engine.run(py, async { Ok(escaped(&self.job.progress().await)) })
    }

    fn status(&self) -> JobStatus {
        let status = self.job.status();
        JobStatus {
            is_running: status.is_running,
            is_full: status.is_running && status.size >= status.sizes.1 && status.silence.is_none(),
            max_nodes: status.sizes.1,
            is_orderly: status.is_orderly,
            silence: status.silence.map(|(_, cause)| escaped(&cause)),
            is_closed: status.outcome.is_some(),
            failure: match status.outcome {
                Some(Outcome::Failed(cause)) => Some(escaped(&cause)),
                _ => None,
            },
            launch: status.tag,
            has_taken_part: status.has_taken_part,
            came_late: status.came_late,
            seconds_out_of_touch: status.out_of_touch.as_secs_f64(),
            is_drained: status.is_barred,
        }
    }

    fn verdicts(&self) -> Verdicts {
        let verdicts = self.job.verdicts();
        Verdicts {
            last_cause: (verdicts.last_cause)
                .map(|(attempt, cause)| escaped(&format!("attempt {attempt} has ended: {cause}"))),
            max_restarts: verdicts.max_restarts,
            is_bad_host: verdicts.is_bad_host,
            store_host: verdicts.store_host.as_deref().map(escaped),
        }
    }

    fn abort(&self, reason: &str) {
        self.job.abort(reason);
    }

    fn report(&mut self, ends: Vec<End>) -> Option<String> {
        let ends = ends.into_iter().map(|end| WorkerEnd {
            rank: end.rank,
            exit_code: end.exit_code,
            signal: end.signal,
            exceptions: end.exceptions,
            is_stopped: end.is_stopped,
            has_left_group: end.has_left_group,
            place: end.place,
            age: Duration::try_from_secs_f64(end.age).unwrap_or_default(),
        });
        let cause = self.job.report(&Vec::from_iter(ends))?;
        Some(escaped(&cause.to_string()))
    }

    fn store(&self, prefix: &str) -> Store {
        self.member
            .view(Arc::new(PrefixStore::new(prefix, self.job.store())))
    }

    fn set_ranks(&mut self, first: u32, last: u32) {
        self.job.set_ranks(first, last);
    }

    fn watch(
        &mut self,
        py: Python<'_>,
        probes: Option<Py<Probes>>,
        pids: BTreeMap<u32, i32>,
        port: u16,
        world_size: u32,
    ) -> PyResult<()> {
        let _context = self.session.runner.engine.enter(py)?;
        self.job
            .watch(Arc::new(LocalWorkers { probes, pids, port }), world_size);
        Ok(())
    }

    fn give_notice(&self, reason: &str) {
        self.job.give_notice(reason);
    }

    fn finish(&mut self, py: Python<'_>, timeout: Timeout) -> PyResult<bool> {
        let finishing = async { Ok(Deadline::after(timeout.0).run(self.job.finish()).await) };
        Ok(self.session.runner.engine.run(py, finishing)?.is_some())
    }

    fn leave(&mut self, py: Python<'_>, reason: &str, fails_job: bool) -> PyResult<()> {
        let engine = self.session.runner.engine;
        engine.run(py, self.job.leave(reason, fails_job))
    }
}

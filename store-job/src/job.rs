//! One agent's part in a job.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use store_coord::supervised::{MemberStatus, Monitor, Profile, Reopen, Supervised};
use store_coord::{Generation, Membership};
use store_core::{Endpoint, Result, Store};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::attempt::Attempt;
use crate::beacon::Beacons;
use crate::cause::Cause;
use crate::dial::{Dial, Offer};
use crate::failure::{Failure, WorkerEnd};
use crate::hang::deadlock::Deadlock;
use crate::hang::exchange::Exchange;
use crate::hang::judge::Judge;
use crate::hang::watch::Watch;
use crate::hang::{StallLimits, Workers};
use crate::journal::Journal;
use crate::line::{Count, Line, Promise};
use crate::meeting::meet;
use crate::policy::{JobPolicy, NAMESPACE};
use crate::render::mention_drained;
use crate::report::{Note, workers_prefix};
use crate::run::{Run, Statement};
use crate::voice::Voice;

/// What an agent's command line says, beyond its membership.
#[derive(Clone, Debug, Default)]
pub struct JobSettings {
    /// Whether the job may run again after it has succeeded. If not, it is refused.
    pub is_repeatable: bool,
    /// The lower comes first among the nodes.
    pub node_rank: u32,
    /// Stands for the command. The job's record keeps node 0's.
    pub launch: String,
    /// The time that workers get to end by themselves, once a node that gave notice has gone.
    pub grace: Duration,
    /// For how long an agent that has fallen silent is reckoned with. After that it counts as a newcomer.
    pub memory: Duration,
    /// How many failures of workers the job outlasts. `None` leaves the counting to each agent.
    pub max_restarts: Option<u32>,
    /// Whether this agent hosts the job's store.
    pub hosts_store: bool,
    /// Whether this agent's workers end with its process, so that its ranks are free as soon as that has.
    pub has_guard: bool,
    /// They count if this agent is node 0.
    pub stall_limits: StallLimits,
}

/// What all agents of a job have decided so far.
#[derive(Clone, Debug)]
pub struct Verdicts {
    /// The number and the cause of the latest attempt that has one.
    pub last_cause: Option<(u64, Cause)>,
    /// The greatest of the agents' `max_restarts`, which is the one that counts.
    pub max_restarts: Option<u32>,
    /// Whether this agent's host gets a seat only as a last resort.
    pub is_bad_host: bool,
    /// The node whose agent hosts the store.
    pub store_host: Option<String>,
}

/// One agent's part in a job.
pub struct Job {
    member: Supervised,
    monitor: Monitor,
    dial: Dial,
    grace: Duration,
    promise: Promise,
    attempt: Option<Arc<Attempt>>,
    voice: Voice,
    stall_limits: StallLimits,
    /// What looks for hangs among the last attempt's workers.
    watching: JoinSet<()>,
    /// What makes this agent's promises: on its last attempt's line, and while it waits, on the running one's.
    promising: JoinSet<()>,
    is_waiting: bool,
    /// What this agent says in each attempt, before anything has happened in it.
    statement: Statement,
    journal: Journal,
    /// What keeps the journal, from the first join on.
    keeping: JoinSet<()>,
    beacons: Option<Beacons>,
}

impl Job {
    /// `membership` is named by the job's id.
    pub fn new(
        membership: Membership,
        settings: JobSettings,
        reopen: Reopen,
        dial: Dial,
    ) -> Result<Self> {
        let JobSettings {
            is_repeatable,
            memory,
            grace,
            ..
        } = settings;
        let profile = Profile {
            order: settings.node_rank,
            tag: settings.launch,
        };
        let policy = Arc::new(JobPolicy {
            is_repeatable,
            memory,
        });
        let member = Supervised::new(membership, NAMESPACE, policy, profile, reopen)?;
        let statement = Statement {
            max_restarts: settings.max_restarts,
            hosts_store: settings.hosts_store,
            ..Statement::default()
        };
        let monitor = member.monitor();
        Ok(Self {
            voice: Voice::new(member.speaker(), statement.clone()),
            statement,
            stall_limits: settings.stall_limits,
            watching: JoinSet::new(),
            journal: Journal::new(id_of(&monitor), monitor.clone()),
            keeping: JoinSet::new(),
            monitor,
            member,
            dial,
            grace,
            promise: Promise::default(),
            attempt: None,
            promising: JoinSet::new(),
            is_waiting: false,
            beacons: settings.has_guard.then(Beacons::default),
        })
    }

    /// Waits for an attempt with this node in it, with no deadline. Its last workers must have ended.
    ///
    /// Cancel safety: the node stays in line.
    pub async fn join(&mut self) -> Result<Generation> {
        if self.keeping.is_empty() {
            self.keeping.spawn(self.journal.clone().keep());
        }
        if !std::mem::replace(&mut self.is_waiting, true) {
            if let Some(attempt) = self.attempt.clone() {
                tokio::spawn(attempt.say(&[Count::Stopped]));
            }
            let (monitor, dial) = (self.monitor.clone(), Arc::clone(&self.dial));
            (self.promising).spawn(attend_as_outsider(monitor, dial, self.promise.clone()));
        }
        self.watching.shutdown().await;
        let joined = self.member.join().await;
        if joined.is_ok() {
            self.voice = Voice::new(self.member.speaker(), self.statement.clone());
        }
        // The cause is logged before whatever follows from it.
        self.journal.catch_up();
        joined
    }

    /// Meets the other nodes of the `generation` that [`join`](Self::join) gave. Node 0 makes the `offer`. Workers
    /// may start once this has succeeded.
    ///
    /// It fails as `InvalidArgument` if the job cannot work as it was launched. After any other failure, join again.
    pub async fn begin(
        &mut self,
        generation: &Generation,
        offer: Option<Offer>,
    ) -> Result<Arc<Attempt>> {
        self.promising.shutdown().await;
        (self.is_waiting, self.attempt) = (false, None);
        let stall_limits = self.stall_limits;
        let offer = offer.map(|offer| Offer {
            stall_limits,
            ..offer
        });
        // The others wait for this node, so its promise holds them all back.
        self.promise.kept().await;
        let (meeting, store) = meet(generation, offer.clone(), &self.dial).await?;
        if generation.rank() == 0 {
            let server = Endpoint::new(&*meeting.host, meeting.port).to_string();
            (self.voice).note(|note| (note.server, note.offer) = (Some(server), offer));
        }
        if meeting.stall_limits != stall_limits {
            tracing::warn!(
                "node 0 has another stall_warning, stall_restart or probe, and its limits count"
            );
        }
        if let Some((beacons, id)) = self.beacons.as_mut().zip(self.monitor.id()) {
            (beacons.begin(generation, &meeting, id, self.member.speaker())).await;
        }
        let line = store.map(|store| Line {
            store,
            ttl: self.monitor.ttl(),
            promise: self.promise.clone(),
            outsider: None,
        });
        let attempt = Attempt::new(generation, meeting, self.monitor.clone(), line, self.grace);
        let attempt = Arc::clone(self.attempt.insert(Arc::new(attempt)));
        self.promising.spawn(Arc::clone(&attempt).attend());
        Ok(attempt)
    }

    /// What a join is waiting for, for people to read.
    pub async fn progress(&self) -> String {
        let kept_out = self.monitor.news().unwrap_or_default().kept_out;
        self.member.progress().await + &mention_drained(&kept_out)
    }

    /// What this agent knows now. It asks the store nothing.
    pub fn status(&self) -> MemberStatus {
        self.monitor.status()
    }

    /// It asks the store nothing.
    pub fn verdicts(&self) -> Verdicts {
        let run = Run::from_state(&self.monitor.news().unwrap_or_default().state);
        let own = run
            .entries()
            .filter(|entry| Some(entry.launched) == run.launched);
        let is_bad_host = run.hosts.bad().any(|host| host == self.monitor.label());
        Verdicts {
            last_cause: own
                .filter_map(|entry| Some((entry.attempt, entry.cause?)))
                .last(),
            max_restarts: run.max_restarts,
            is_bad_host,
            store_host: run.store_host.clone(),
        }
    }

    /// Ends the attempt for a `reason` that is no worker's failure. Join again afterwards.
    pub fn abort(&self, reason: &str) {
        self.member.speaker().abort(reason);
    }

    /// Tells the others how this node's workers were, just before it stopped them. If one had failed, this ends the
    /// attempt, and gives the first that had.
    pub fn report(&mut self, ends: &[WorkerEnd]) -> Option<Cause> {
        let attempt = self.attempt.as_ref()?;
        let failures = Failure::among(ends, self.monitor.label(), attempt.elapsed());
        let first = failures
            .iter()
            .find(|failure| failure.evidence.is_failure());
        let cause = first.map(|failure| failure.cause.clone());
        (self.voice).state(|statement| {
            (statement.attempt, statement.failures) = (attempt.number(), failures)
        });
        cause.inspect(|cause| self.voice.abort(&cause.to_string()))
    }

    /// The handle that this agent uses now.
    pub fn store(&self) -> Arc<dyn Store> {
        self.monitor.store()
    }

    /// Says which ranks this node's workers have, for the report.
    pub fn set_ranks(&mut self, first: u32, last: u32) {
        self.voice.note(|note| note.ranks = Some((first, last)));
    }

    /// Looks for hangs among the attempt's `workers` on this node, and answers questions about them, until the next
    /// join. Call it within the runtime.
    pub fn watch(&mut self, workers: Arc<dyn Workers>, world_size: u32) {
        let Some(attempt) = self.attempt.clone() else {
            return;
        };
        // Its keys in the job's store go with those of its workers.
        let prefix = workers_prefix(id_of(&self.monitor)) + &attempt.meeting().id;
        let exchange = match &attempt.line {
            Some(line) => Exchange::on_line(Arc::clone(&line.store)),
            None => Exchange::in_store(self.store(), &prefix),
        };
        if attempt.node == 0 {
            let judge = Judge {
                exchange: exchange.clone(),
                limits: attempt.meeting().stall_limits,
                attempt: attempt.number(),
                nodes: attempt.size,
                world_size,
                monitor: self.monitor.clone(),
                voice: self.voice.clone(),
                journal: self.journal.clone(),
            };
            self.watching.spawn(judge.run());
        }
        if let Some(watch) = Watch::new(
            exchange,
            attempt.node,
            self.monitor.label(),
            world_size,
            workers,
        ) {
            let deadlock = Deadlock::new(self.monitor.clone(), &prefix);
            self.watching.spawn(watch.run(attempt, deadlock));
        }
    }

    /// Ends the attempt for a `reason` that follows the node's name, while this node's workers still run. The other
    /// nodes leave theirs the grace, and the next attempt waits until this node has left.
    pub fn give_notice(&self, reason: &str) {
        self.member.give_notice(reason);
    }

    /// Says that this node's workers are done, and ends when the job has.
    ///
    /// Cancel safety: call it again, or leave.
    pub async fn finish(&mut self) {
        // A node that counts as gone must not count in a round too.
        self.promising.shutdown().await;
        if let Some(attempt) = self.attempt.clone() {
            tokio::spawn(attempt.say(&[Count::Stopped, Count::Finished, Count::Gone]));
        }
        self.member.finish().await;
    }

    /// Ends the attempt for a `reason` that follows the node's name, and with `fails_job` also the job. After
    /// [`finish`](Self::finish), a node that does not fail the job just leaves. Its workers must have ended.
    pub async fn leave(&mut self, reason: &str, fails_job: bool) -> Result<()> {
        self.promising.shutdown().await;
        self.watching.shutdown().await;
        let telling = async {
            if let Some(attempt) = self.attempt.clone() {
                attempt.say(&[Count::Stopped, Count::Gone]).await;
            }
        };
        let (left, ()) = tokio::join!(self.member.leave(reason, fails_job), telling);
        self.keeping.shutdown().await;
        self.journal.close().await;
        left
    }
}

fn id_of(monitor: &Monitor) -> &str {
    monitor.name().strip_prefix(NAMESPACE).unwrap_or_default()
}

/// A spare makes promises too, if there are enough like it to replace the whole attempt.
async fn attend_as_outsider(monitor: Monitor, dial: Dial, promise: Promise) {
    let ttl = monitor.ttl();
    loop {
        sleep(4 * Line::tick(ttl)).await;
        let (status, outsider) = (monitor.status(), monitor.id().map(str::to_owned));
        let is_listed = outsider
            .as_ref()
            .is_some_and(|id| status.outsiders.contains(id));
        if !is_listed || status.outsiders.len() as u32 + status.unlisted < status.sizes.0 {
            continue;
        }
        let attending = async {
            let offer = Note::deserialize(monitor.first_note().await.ok()?)
                .ok()?
                .offer?;
            let (_, dialled) = offer.reach(&dial, Duration::MAX).await.ok()?;
            let line = Line {
                store: dialled.store,
                ttl,
                promise: promise.clone(),
                outsider,
            };
            Some(line.attend(None).await)
        };
        let superseded = async {
            while monitor.status().generation == status.generation {
                sleep(4 * Line::tick(ttl)).await;
            }
        };
        tokio::select! {
            _ = attending => {}
            () = superseded => {}
        }
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Job({:?})", self.member)
    }
}

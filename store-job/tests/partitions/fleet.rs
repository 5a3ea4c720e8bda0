//! Agents whose workers are a flag, on a network in which any pair can be cut.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use store_coord::supervised::Reopen;
use store_coord::{Generation, Membership};
use store_core::{Error, ErrorKind, Store};
use store_job::{Attempt, Dial, Dialled, Job, JobSettings, Offer, WorkerEnd};
use test_support::world::{Health, Link, World};
use tokio::time::{Instant, sleep};

pub const TTL: Duration = Duration::from_secs(4);
/// What the store is called as one end of a link. Agents count from 1.
pub const STORE: usize = 0;

/// The two ends of a link, the lower first.
pub type Pair = (usize, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workers {
    pub attempt: u64,
    pub rank: u32,
    pub size: u32,
    pub are_paused: bool,
}

/// What a test has an agent's workers do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Crash,
    Signal,
}

#[derive(Default)]
pub struct State {
    pub workers: BTreeMap<usize, Workers>,
    pub mishaps: BTreeMap<usize, Mishap>,
    pub pauses: usize,
    /// Each attempt and agent whose workers have crashed.
    pub crashes: BTreeSet<(u64, String)>,
    /// How long workers take to stop. Without it that is random, and sometimes more than `rejoin`.
    pub time_to_stop: Option<Duration>,
    /// Each time that workers of two attempts ran at once.
    pub overlaps: Vec<String>,
    faults: BTreeMap<Pair, Health>,
    links: Vec<(Pair, Arc<Link>)>,
    /// By port: the agent that hosts the line, and its server.
    lines: Vec<(usize, Arc<World>)>,
}

pub struct Fleet {
    pub state: Mutex<State>,
    pub store: Arc<World>,
    sizes: RangeInclusive<u32>,
    rng: Mutex<Rng>,
}

impl Fleet {
    /// Even seeds have leases.
    pub fn new(seed: u64, sizes: RangeInclusive<u32>, agents: usize) -> Arc<Self> {
        let fleet = Arc::new(Self {
            state: Mutex::default(),
            store: World::new(seed, seed.is_multiple_of(2)),
            sizes,
            rng: Mutex::new(Rng::with_seed(seed)),
        });
        (1..=agents).for_each(|agent| fleet.start(agent));
        fleet
    }

    pub fn start(self: &Arc<Self>, agent: usize) {
        tokio::spawn(Arc::clone(self).run_agent(agent));
    }

    /// Gives these pairs the `fault`, and mends all others.
    pub fn partition(&self, pairs: impl IntoIterator<Item = Pair>, fault: Health) {
        let state = &mut *self.state.lock();
        state.faults = pairs.into_iter().map(|pair| (pair, fault)).collect();
        for (pair, link) in &state.links {
            link.health
                .send_replace(state.faults.get(pair).copied().unwrap_or(Health::Up));
        }
    }

    pub fn mend(&self) {
        self.partition([], Health::Up);
    }

    /// The attempt whose workers all run, if there is one and there are no others.
    pub fn whole(&self) -> Option<u64> {
        let workers = Vec::from_iter(self.state.lock().workers.values().copied());
        let first = workers.first()?;
        let running = workers
            .iter()
            .filter(|own| own.attempt == first.attempt && !own.are_paused);
        let ranks = BTreeSet::from_iter(running.map(|own| own.rank));
        (ranks.len() == workers.len() && ranks.len() == first.size as usize)
            .then_some(first.attempt)
    }

    pub async fn until_whole(&self, within: Duration) -> u64 {
        let started = Instant::now();
        loop {
            if let Some(attempt) = self.whole() {
                return attempt;
            }
            assert!(
                started.elapsed() < within,
                "{:?}",
                self.state.lock().workers
            );
            sleep(Duration::from_millis(20)).await;
        }
    }

    fn connect(&self, world: &Arc<World>, one: usize, other: usize) -> Arc<dyn Store> {
        let ((store, link), pair) = (world.connect(), (one.min(other), one.max(other)));
        let state = &mut *self.state.lock();
        link.health
            .send_replace(state.faults.get(&pair).copied().unwrap_or(Health::Up));
        state.links.push((pair, link));
        store
    }

    fn job(self: &Arc<Self>, agent: usize) -> Job {
        let (fleet, store) = (Arc::clone(self), self.connect(&self.store, agent, STORE));
        let reopen: Reopen = Arc::new(move || {
            let store = fleet.connect(&fleet.store, agent, STORE);
            async move { store.check(&["any"]).await.map(|_| store) }.boxed()
        });
        let fleet = Arc::clone(self);
        let dial: Dial = Arc::new(move |_, port, _| {
            let line = fleet.state.lock().lines.get(usize::from(port)).cloned();
            let dialled = line.map(|(host, world)| Dialled {
                store: fleet.connect(&world, agent, host),
                address: (Ipv4Addr::LOCALHOST, port).into(),
            });
            async { dialled.ok_or_else(|| Error::new(ErrorKind::Unreachable, "refused")) }.boxed()
        });
        let membership = Membership::new(store, "job", self.sizes.clone()).unwrap();
        let membership = (membership.with_label(format!("n{agent}")))
            .with_ttl(TTL)
            .with_settle(TTL / 4)
            .with_rejoin(3 * TTL);
        let settings = JobSettings {
            grace: TTL,
            memory: Duration::from_secs(600),
            ..JobSettings::default()
        };
        Job::new(membership, settings, reopen, dial).unwrap()
    }

    fn offer(&self, agent: usize) -> Offer {
        let (line, lines) = (
            World::new(self.rng.lock().u64(..), false),
            &mut self.state.lock().lines,
        );
        lines.push((agent, line));
        Offer {
            hosts: vec!["host".into()],
            port: 1,
            line: Some(lines.len() as u16 - 1),
            id: "id".into(),
            ..Offer::default()
        }
    }

    async fn run_agent(self: Arc<Self>, agent: usize) {
        let mut job = self.job(agent);
        loop {
            let generation = job.join().await.unwrap();
            let offer = (generation.rank() == 0).then(|| self.offer(agent));
            let Ok(attempt) = job.begin(&generation, offer).await else {
                continue;
            };
            let mishap = loop {
                let mishap = self.state.lock().mishaps.remove(&agent);
                if mishap.is_some() || attempt.should_restart() {
                    break mishap;
                }
                self.look(agent, &generation, &attempt).await;
            };
            if mishap == Some(Mishap::Signal) {
                job.give_notice("was stopped");
            }
            if mishap == Some(Mishap::Crash) {
                (self.state.lock().crashes).insert((generation.number(), format!("n{agent}")));
                job.report(&[WorkerEnd::default()]);
            }
            let longest = [1, 1, 1, 2000, 16_000][self.rng.lock().usize(..5)];
            let random = Duration::from_millis(self.rng.lock().u64(..longest));
            let stopped = Instant::now() + self.state.lock().time_to_stop.unwrap_or(random);
            while Instant::now() < stopped {
                self.look(agent, &generation, &attempt).await;
            }
            self.state.lock().workers.remove(&agent);
            if mishap == Some(Mishap::Signal) {
                return drop(job.leave("was stopped", false).await);
            }
        }
    }

    async fn look(&self, agent: usize, generation: &Generation, attempt: &Attempt) {
        let own = Workers {
            attempt: generation.number(),
            rank: generation.rank(),
            size: generation.size(),
            are_paused: attempt.hold().is_some(),
        };
        {
            let state = &mut *self.state.lock();
            let before = state.workers.insert(agent, own);
            state.pauses += usize::from(own.are_paused && before != Some(own));
            let is_rival = |other: &Workers| other.attempt != own.attempt && !other.are_paused;
            if !own.are_paused && state.workers.values().any(is_rival) {
                state.overlaps.push(format!("{:?}", state.workers));
            }
        }
        sleep(attempt.look_interval()).await;
    }
}

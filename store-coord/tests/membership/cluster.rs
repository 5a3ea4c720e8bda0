//! Members that join again whenever their generation ends, and what they have seen.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_coord::{Generation, Membership};
use store_core::Error;
use tokio::time::{Instant, sleep};

use test_support::world::{Health, Link, World};

pub const TTL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Seen {
    /// By number and rank: the label, and the size that it was told.
    pub seats: BTreeMap<(u64, u32), Vec<(String, u32)>>,
    pub current: BTreeMap<String, Generation>,
    pub endings: Vec<Error>,
}

pub struct Cluster {
    pub world: Arc<World>,
    pub seen: Arc<Mutex<Seen>>,
    pub links: BTreeMap<String, Arc<Link>>,
    sizes: RangeInclusive<u32>,
    started: usize,
}

impl Cluster {
    pub fn new(seed: u64, sizes: RangeInclusive<u32>) -> Self {
        let world = World::new(seed, seed.is_multiple_of(2));
        Self {
            world,
            seen: Arc::default(),
            links: BTreeMap::new(),
            sizes,
            started: 0,
        }
    }

    pub fn membership(&mut self) -> (String, Membership) {
        let ((store, link), label) = (self.world.connect(), format!("m{}", self.started));
        self.started += 1;
        self.links.insert(label.clone(), link);
        let membership = Membership::new(store, "set", self.sizes.clone()).unwrap();
        (label.clone(), membership.with_ttl(TTL).with_label(label))
    }

    pub fn start(&mut self, count: usize) {
        for _ in 0..count {
            let ((label, membership), seen) = (self.membership(), Arc::clone(&self.seen));
            let mut membership = membership.with_timeout(Duration::MAX);
            tokio::spawn(async move {
                loop {
                    let generation = membership.join().await.unwrap();
                    let seat = (generation.number(), generation.rank());
                    seen.lock()
                        .seats
                        .entry(seat)
                        .or_default()
                        .push((label.clone(), generation.size()));
                    seen.lock()
                        .current
                        .insert(label.clone(), generation.clone());
                    let cause = generation.ended().await;
                    seen.lock().current.remove(&label);
                    seen.lock().endings.push(cause);
                }
            });
        }
    }

    pub fn kill(&mut self, label: &str) {
        self.links
            .remove(label)
            .unwrap()
            .process
            .send_replace(Health::Stalled);
    }

    /// The number and the labels of a generation that all its members are alive and in.
    pub fn whole(&self) -> Option<(u64, Vec<String>)> {
        let seen = self.seen.lock();
        let living = Vec::from_iter(
            seen.current
                .iter()
                .filter(|(label, _)| self.links.contains_key(*label)),
        );
        let (_, first) = living.first()?;
        let ranks = living
            .iter()
            .filter(|(_, generation)| generation.number() == first.number());
        let ranks = BTreeMap::from_iter(
            ranks.map(|(label, generation)| (generation.rank(), (*label).clone())),
        );
        (ranks.len() == living.len() && ranks.len() == first.size() as usize)
            .then(|| (first.number(), ranks.into_values().collect()))
    }

    pub async fn until_whole(&self, within: Duration) -> (u64, Vec<String>) {
        let started = Instant::now();
        loop {
            if let Some(whole) = self.whole() {
                return whole;
            }
            assert!(
                started.elapsed() < within,
                "no generation formed: {:?}",
                self.seen.lock().current
            );
            sleep(Duration::from_millis(20)).await;
        }
    }
}

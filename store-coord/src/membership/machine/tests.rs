//! Machines on a simulated store and clock, with no runtime. A seed decides everything.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use store_core::StoreInfo;

use super::*;
use crate::parts::Look;

const TTL: Duration = Duration::from_secs(3);

/// What a member's driver is doing.
enum Doing {
    /// The store carries the request out at that time.
    Sending(Request, Instant),
    /// The response arrives at that time.
    Receiving(Result<Response>, Instant),
    /// It waits until that time, or for one of the keys that it has not seen yet.
    Waiting(Instant, Vec<String>),
    Stopped(Result<()>),
}

/// A machine, with an application that joins again whenever its generation ends.
struct Member {
    label: String,
    machine: Machine,
    doing: Doing,
    wishes: Wishes,
    seen_keys: BTreeSet<String>,
    /// Its number, rank and size.
    generation: Option<(u64, u32, u32)>,
    /// While it is frozen, it does nothing, and its lease runs out.
    frozen: Option<(Instant, Instant)>,
}

struct World {
    rng: Rng,
    /// That of each generation.
    size: u32,
    /// How many requests the store has carried out.
    requests: usize,
    now: Instant,
    keys: BTreeMap<String, Bytes>,
    /// Until then, each request fails.
    outage_until: Instant,
    members: Vec<Member>,
    /// The labels that have had each rank of each generation, with the size that they were told.
    seats: BTreeMap<(u64, u32), Vec<(String, u32)>>,
    causes: Vec<String>,
}

impl World {
    fn new(seed: u64, members: usize) -> Self {
        Self::of_size(seed, members, 3)
    }

    fn of_size(seed: u64, members: usize, size: u32) -> Self {
        let now = Instant::now();
        let mut world = Self {
            rng: Rng::with_seed(seed),
            size,
            requests: 0,
            now,
            keys: BTreeMap::new(),
            outage_until: now,
            members: Vec::new(),
            seats: BTreeMap::new(),
            causes: Vec::new(),
        };
        (0..members).for_each(|_| world.start());
        world
    }

    fn start(&mut self) {
        let random = self.rng.u64(..);
        self.start_with(random);
    }

    fn start_with(&mut self, random: u64) {
        let label = format!("m{}", self.members.len());
        let settings = Settings {
            ttl: TTL,
            has_leases: true,
            can_delete_prefixes: true,
            ..Settings::new(
                "set",
                (self.size, self.size),
                label.clone(),
                StoreInfo::new("test://"),
            )
        };
        self.members.push(Member {
            label,
            machine: Machine::new(settings, random, self.now),
            doing: Doing::Waiting(self.now, Vec::new()),
            wishes: Wishes::default(),
            seen_keys: BTreeSet::new(),
            generation: None,
            frozen: None,
        });
        self.wish(self.members.len() - 1, |wishes| wishes.join_after = Some(0));
    }

    fn wish(&mut self, index: usize, change: impl FnOnce(&mut Wishes)) {
        let member = &mut self.members[index];
        change(&mut member.wishes);
        member.machine.wish(member.wishes.clone(), self.now);
        if matches!(member.doing, Doing::Waiting(..)) || member.wishes.departure.is_some() {
            member.doing = Doing::Waiting(self.now, Vec::new());
        }
    }

    fn freeze(&mut self, index: usize, time: Duration) {
        let since = self.members[index]
            .frozen
            .filter(|(_, until)| *until > self.now);
        self.members[index].frozen =
            Some((since.map_or(self.now, |(since, _)| since), self.now + time));
    }

    fn kill(&mut self, index: usize) {
        self.freeze(index, Duration::from_secs(1_000_000));
        self.members[index].generation = None;
    }

    fn has_lease(&self, id: &str) -> bool {
        let mut holders = self
            .members
            .iter()
            .filter(|member| member.machine.id() == id);
        holders.any(|member| {
            let has_run_out = |(since, until)| (since + TTL * 2 / 3..until).contains(&self.now);
            member.machine.gives_signs_of_life() && !member.frozen.is_some_and(has_run_out)
        })
    }

    fn carry_out(&mut self, request: Request) -> Result<Response> {
        if self.now < self.outage_until {
            return Err(Error::new(ErrorKind::Unreachable, "an outage"));
        }
        self.requests += 1;
        let mut response = Response::default();
        match request {
            Request::Get(keys) => response
                .values
                .extend(keys.iter().map(|key| self.keys.get(key).cloned())),
            Request::Set(pairs) => self
                .keys
                .extend(pairs.into_iter().map(|(key, value)| (key, value.into()))),
            Request::Add(key, delta) => {
                let count = self.keys.get(&key).map(|count| &count[..]);
                response.sum = store_core::backend::add_to_counter(&key, count, delta)?;
                self.keys.insert(key, response.sum.to_string().into());
            }
            Request::CompareSet {
                key,
                expected,
                desired,
            } => {
                if self.keys.get(&key).cloned().unwrap_or_default() == expected {
                    self.keys.insert(key.clone(), desired.into());
                }
                response.values.push(self.keys.get(&key).cloned());
            }
            Request::Look(ids) => {
                let sign = |id: String| (id.clone(), self.has_lease(&id).then(Bytes::new));
                response.look = Some(Look {
                    began: self.now,
                    ended: self.now,
                    own_lapse: None,
                    are_leases: true,
                    signs: ids.into_iter().map(sign).collect(),
                });
            }
            Request::Forget(_) => {}
            Request::DeletePrefix(prefix) => self.keys.retain(|key, _| !key.starts_with(&prefix)),
        }
        Ok(response)
    }

    /// When a member next has something to do.
    fn due(&self, member: &Member) -> Option<Instant> {
        let has_come =
            |key: &String| self.keys.contains_key(key) && !member.seen_keys.contains(key);
        let due = match &member.doing {
            Doing::Waiting(_, keys) if keys.iter().any(has_come) => self.now,
            Doing::Sending(_, due) | Doing::Receiving(_, due) | Doing::Waiting(due, _) => *due,
            Doing::Stopped(_) => return None,
        };
        Some(
            member
                .frozen
                .map_or(due, |(_, until)| due.max(until))
                .max(self.now),
        )
    }

    fn step(&mut self, index: usize) {
        let (now, later) = (
            self.now,
            self.now + Duration::from_millis(self.rng.u64(1..10)),
        );
        match std::mem::replace(&mut self.members[index].doing, Doing::Stopped(Ok(()))) {
            Doing::Sending(request, _) => {
                self.members[index].doing = Doing::Receiving(self.carry_out(request), later);
                return;
            }
            Doing::Receiving(response, _) => self.members[index].machine.respond(response, now),
            Doing::Waiting(_, keys) => {
                let member = &mut self.members[index];
                for key in keys.into_iter().filter(|key| self.keys.contains_key(key)) {
                    if member.seen_keys.insert(key) {
                        member.machine.wake(now);
                    }
                }
            }
            Doing::Stopped(_) => unreachable!(),
        }
        self.take_events(index);
        self.members[index].doing = match self.members[index].machine.next_action(now) {
            Action::Call { request, .. } => Doing::Sending(request, later),
            Action::Wait { until, keys } => {
                assert!(until > now, "a machine that waits for no time would spin");
                Doing::Waiting(until, keys)
            }
            Action::Stop(result) => Doing::Stopped(result),
        };
    }

    fn take_events(&mut self, index: usize) {
        for event in self.members[index].machine.take_events() {
            let member = &mut self.members[index];
            match event {
                Event::Seated { formed, rank } => {
                    member.generation = Some((formed.number, rank, formed.size));
                    let holders = self.seats.entry((formed.number, rank)).or_default();
                    holders.push((member.label.clone(), formed.size));
                    self.wish(index, |wishes| wishes.join_after = None);
                }
                Event::Unseated(cause) => {
                    self.causes.push(cause.to_string());
                    if let Some((number, ..)) = member.generation.take()
                        && member.wishes.departure.is_none()
                    {
                        self.wish(index, |wishes| wishes.join_after = Some(number));
                    }
                }
                Event::Record | Event::Silence { .. } | Event::Formed { .. } => {}
            }
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        let next = |world: &Self| {
            let members = world.members.iter().enumerate();
            members
                .filter_map(|(index, member)| Some((world.due(member)?, index)))
                .min()
        };
        while let Some((due, index)) = next(self).filter(|(due, _)| *due <= end) {
            self.now = due;
            self.step(index);
        }
        self.now = end;
    }

    /// Often within a step or two of the protocol, and sometimes past a `ttl`.
    fn a_while(&mut self) -> Duration {
        let longest = [30, 300, 3000, 10_000][self.rng.usize(..4)];
        Duration::from_millis(self.rng.u64(..longest))
    }

    /// The number and the labels of the generation that runs, if all who are in one are in that, and it is full.
    fn whole(&self) -> Option<(u64, String)> {
        let seated = self
            .members
            .iter()
            .filter_map(|member| Some((member.generation?, &*member.label)));
        let (places, labels): (Vec<_>, Vec<_>) = BTreeMap::from_iter(seated).into_iter().unzip();
        let (number, ..) = *places.first()?;
        let full = (0..self.size).map(|rank| (number, rank, self.size));
        places
            .into_iter()
            .eq(full)
            .then(|| (number, labels.join(" ")))
    }

    fn states(&self) -> String {
        let name = |member: &Member| match member.machine.state {
            State::Entering => "Entering",
            State::Waiting => "Waiting",
            State::Seated => "Seated",
            State::Departing(_) => "Departing",
            State::Tidying { .. } => "Tidying",
            State::Stopped(_) => "Stopped",
        };
        Vec::from_iter(self.members.iter().map(name)).join(" ")
    }

    /// Three members in their first generation, and a spare.
    fn running(seed: u64) -> Self {
        let mut world = Self::new(seed, 3);
        world.run_for(TTL);
        world.start();
        world.run_for(TTL);
        assert_eq!(world.whole(), Some((1, "m0 m1 m2".into())), "seed {seed}");
        world
    }
}

#[test]
fn each_thing_that_befalls_a_member_leads_to_its_state_and_its_cause() {
    fn depart(world: &mut World, departure: Departure) {
        world.wish(1, |wishes| wishes.departure = Some(departure));
    }
    type Row = (fn(&mut World), &'static str, Option<&'static str>);
    #[rustfmt::skip]
    let table: [Row; 8] = [
        (|_| {},                                                      "Seated Seated Seated Waiting",   None),
        (|world| world.outage_until = world.now + 2 * TTL,            "Seated Seated Seated Waiting",   None),
        (|world| world.keys.clear(),                                  "Seated Seated Seated Waiting",   None),
        (|world| world.freeze(1, 3 * TTL),                            "Seated Waiting Seated Seated",   Some("rank 1 (m1) has been silent for 3s")),
        (|world| world.wish(1, |to| to.abort = Some((1, "x".into()))), "Seated Seated Seated Waiting",   Some("rank 1 (m1) aborted it: x")),
        (|world| world.wish(1, |to| to.join_after = Some(1)),         "Seated Seated Seated Waiting",   Some("rank 1 (m1) joined again")),
        (|world| depart(world, Departure::Quit("quit".into())),       "Seated Stopped Seated Seated",   Some("rank 1 (m1) quit")),
        (|world| depart(world, Departure::Fail("failed".into())),     "Stopped Stopped Stopped Stopped", Some("rank 1 (m1) failed")),
    ];
    for (row, (befall, states, cause)) in table.into_iter().enumerate() {
        for seed in 0..10 {
            let mut world = World::running(seed);
            befall(&mut world);
            world.run_for(5 * TTL);
            let cause = cause.map(|cause| format!("generation 1 has ended: {cause}"));
            let found = (world.states(), world.causes.first().cloned());
            assert_eq!(found, (states.into(), cause), "row {row}, seed {seed}");
        }
    }
}

#[test]
fn a_departure_that_the_store_never_hears_of_is_given_up_after_a_ttl() {
    let mut world = World::running(0);
    world.outage_until = world.now + 10 * TTL;
    world.wish(1, |wishes| wishes.departure = Some(Departure::Leave));
    world.run_for(TTL * 9 / 10);
    assert_eq!(world.states(), "Seated Departing Seated Waiting");
    world.run_for(TTL / 2);
    let Doing::Stopped(Err(error)) = &world.members[1].doing else {
        panic!("{}", world.states());
    };
    assert_eq!(error.kind(), ErrorKind::Timeout);
}

#[test]
fn a_member_that_was_left_behind_deletes_its_late_write_whenever_it_leaves() {
    for pause in 0..60 {
        let mut world = World::running(pause);
        let own = world.members[1].machine.own_seat.as_ref().unwrap();
        let late_key = format!("{}/late", own.list.store());
        world.freeze(1, 3 * TTL);
        world.run_for(3 * TTL);
        world.keys.insert(late_key.clone(), Bytes::new());
        world.run_for(Duration::from_millis(pause));
        world.wish(1, |wishes| wishes.departure = Some(Departure::Leave));
        world.run_for(TTL);
        assert!(!world.keys.contains_key(&late_key), "after {pause} ms");
    }
}

#[test]
fn most_of_a_large_membership_look_rarely_and_yet_replace_a_watcher_that_dies_with_all_deputies() {
    const SIZE: u32 = 3 * DEPUTIES as u32;
    for (do_deputies_die, time_to_replace) in [(false, TTL * 3 / 2), (true, 4 * TTL)] {
        let mut world = World::of_size(0, SIZE as usize, SIZE);
        world.run_for(2 * TTL);
        let before = world.requests;
        world.run_for(TTL);
        // A deputy makes eight requests in this time, and any other five.
        assert!(world.requests - before < 7 * SIZE as usize);
        for index in 0..SIZE as usize {
            let machine = &world.members[index].machine;
            if machine.watcher.is_some() || (do_deputies_die && machine.watches_closely()) {
                world.kill(index);
                // It is no deputy, or it would do the work of those that have died.
                world.start_with(u64::MAX / 2 + (index as u64) * 1000);
            }
        }
        world.run_for(time_to_replace);
        assert_eq!(world.whole().map(|(number, _)| number), Some(2));
    }
}

#[test]
fn under_any_faults_lists_agree_no_healthy_member_is_blamed_and_a_generation_forms() {
    let mut blamed = 0;
    for seed in 0..500 {
        let (mut world, mut troubled) = (World::new(seed, 4), BTreeSet::new());
        let mut living = Vec::from_iter(0..4);
        for _ in 0..world.rng.u32(1..8) {
            let (pause, time, chosen) = (world.a_while(), world.a_while(), world.rng.usize(..4));
            world.run_for(pause);
            let index = living[chosen];
            match world.rng.u8(..4) {
                0 => {
                    world.kill(index);
                    living[chosen] = world.members.len();
                    world.start();
                    troubled.insert(format!("m{index}"));
                }
                1 => {
                    world.freeze(index, time);
                    troubled.insert(format!("m{index}"));
                }
                2 => world.outage_until = world.now + time,
                _ => {
                    let number = world.members[index].generation.map(|(number, ..)| number);
                    world.wish(index, |wishes| {
                        wishes.abort = number.zip(Some("a test".into()))
                    });
                }
            }
        }
        world.run_for(Duration::from_secs(10) + 6 * TTL);
        let formed = world.whole();
        world.run_for(2 * TTL);
        assert!(
            formed.is_some() && world.whole() == formed,
            "seed {seed}: {}",
            world.states()
        );
        for (seat, holders) in &world.seats {
            assert_eq!(
                holders.len(),
                1,
                "seed {seed}: {seat:?} went to {holders:?}"
            );
        }
        let parts = world.causes.iter().flat_map(|cause| cause.split(';'));
        for part in parts.filter(|part| part.contains("silent")) {
            for label in part
                .split('(')
                .skip(1)
                .filter_map(|rest| rest.split(')').next())
            {
                assert!(troubled.contains(label), "seed {seed}: {part}");
                blamed += 1;
            }
        }
    }
    assert!(blamed > 100, "only {blamed} members were written off");
}

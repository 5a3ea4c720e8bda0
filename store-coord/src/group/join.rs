//! Joining, which must tell live ranks from what dead ones left.
//!
//! Ranks take seats in the group's current *generation*, and wait for its verdict, which is decided
//! once, by `compare_set`. Any rank may end a generation by naming its successor, and everyone who is
//! alive moves there. When rank 0 sees every seat taken, it does that to make the *final* generation.
//! Only ranks that are alive now can fill that one, so when it is full the group has formed, and its
//! id is new.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_core::backend::Deadline;
use store_core::internal::{borrowed, nonce};
use store_core::{Bytes, Error, ErrorKind, Result, Store, StoreExt};

use super::meeting::{Litter, Meeting};
use super::rank::{FIRST_CHECK, Rank};
use crate::records::{first_wins, from_json, log_untidy, read_json, tidy, to_json};

/// The longest that a roll call comes before the deadline.
const ROLL_CALL_LEAD: Duration = Duration::from_secs(5);
/// Finding and deleting the keys of earlier runs holds rank 0 up no longer than these.
const LISTING_TIME: Duration = Duration::from_secs(1);
const SWEEPING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Purpose {
    Gathering,
    /// Empties the seats of the dead, so that a timeout can name them.
    RollCall,
    Final,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Generation {
    id: String,
    purpose: Purpose,
    /// The rank that made it, and that rank's world size.
    maker: (u32, u32),
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Next(Generation),
    Formed,
    Disagreement(String),
}

/// A generation, as this rank knows it.
#[derive(Clone)]
struct Visit {
    generation: Generation,
    /// Whether it was made after this rank began to join, and so by a live rank.
    is_fresh: bool,
}

struct Joining<'a> {
    rank: &'a Rank,
    litter: &'a Litter,
    deadline: Deadline,
    /// The generation last entered, and whether this very process holds its seat there.
    seated: Option<(Generation, bool)>,
    own_final: Option<String>,
    has_answered_roll_call: bool,
    other_world_size: Option<u32>,
    /// What rank 0 deletes once the group has formed.
    leftovers: Vec<String>,
}

/// Gives the id of the generation that formed.
pub(super) async fn join(rank: &Rank) -> Result<String> {
    let deadline = Deadline::for_call(rank.timeout);
    let mut joining = Joining {
        rank,
        litter: &Litter::default(),
        deadline,
        seated: None,
        own_final: None,
        has_answered_roll_call: false,
        other_world_size: None,
        leftovers: Vec::new(),
    };
    let id = match deadline.run(joining.run()).await {
        Some(id) => id?,
        None => joining.give_up().await?,
    };
    (Deadline::after(SWEEPING_TIME).run(tidy(&*rank.store, &joining.leftovers))).await;
    Ok(id)
}

pub(super) fn generation_stem(rank: &Rank, id: &str) -> String {
    format!("{}g/{id}/", rank.stem)
}

impl<'a> Joining<'a> {
    fn store(&self) -> &'a dyn Store {
        &*self.rank.store
    }

    fn current_key(&self) -> String {
        format!("{}current", self.rank.stem)
    }

    fn meeting(&self, generation: &Generation) -> Meeting<'a> {
        Meeting {
            rank: self.rank,
            stem: generation_stem(self.rank, &generation.id),
            litter: self.litter,
        }
    }

    fn verdict_key(&self, generation: &Generation) -> String {
        self.meeting(generation).key("verdict")
    }

    fn new_generation(&self, purpose: Purpose) -> Generation {
        Generation {
            id: nonce()[..16].to_owned(),
            purpose,
            maker: (self.rank.member.rank, self.rank.member.world_size),
        }
    }

    async fn run(&mut self) -> Result<String> {
        self.rank.claim().await?;
        let mut visit = self.find_open().await?;
        loop {
            let verdict = self.attend(&visit).await?;
            visit = match verdict {
                Some(Verdict::Next(generation)) => {
                    self.has_answered_roll_call |= generation.purpose == Purpose::RollCall;
                    Visit {
                        generation,
                        is_fresh: true,
                    }
                }
                Some(Verdict::Formed) if self.holds_seat(&visit.generation) => {
                    return Ok(visit.generation.id);
                }
                Some(Verdict::Disagreement(how)) => return Err(self.disagreement(&how)),
                Some(Verdict::Formed) | None => self.find_open().await?,
            };
            self.rank.check_claim().await?;
        }
    }

    fn holds_seat(&self, generation: &Generation) -> bool {
        (self.seated.as_ref()).is_some_and(|(seated, holds)| seated == generation && *holds)
    }

    fn disagreement(&self, how: &str) -> Error {
        let message = format!(
            "the ranks of the group {:?} disagree on the world size: {how}",
            self.rank.name
        );
        Error::new(ErrorKind::Disagreement, message)
    }

    /// The generation that has no verdict yet. If the last one is over, this starts another.
    async fn find_open(&mut self) -> Result<Visit> {
        let (store, key) = (self.store(), self.current_key());
        let (mut current, mut is_fresh) = (store.try_get(&key).await?.unwrap_or_default(), false);
        loop {
            let mut successor = None;
            if !current.is_empty() {
                let generation: Generation = from_json(&current)?;
                if generation.maker.1 != self.rank.member.world_size {
                    self.other_world_size = Some(generation.maker.1);
                }
                match read_json(store, &self.verdict_key(&generation)).await? {
                    None => {
                        return Ok(Visit {
                            generation,
                            is_fresh,
                        });
                    }
                    Some(Verdict::Next(next)) => successor = Some(next),
                    Some(Verdict::Disagreement(how)) if is_fresh => {
                        return Err(self.disagreement(&how));
                    }
                    Some(_) => {}
                }
            }
            is_fresh |= successor.is_none();
            let successor = successor.unwrap_or_else(|| self.new_generation(Purpose::Gathering));
            let swapped = store
                .compare_set(&key, &current, &to_json(&successor))
                .await?;
            current = swapped.unwrap_or_default();
        }
    }

    /// Proposes a verdict, and gives the one that stands.
    async fn decide(&self, generation: &Generation, proposal: Verdict) -> Result<Verdict> {
        let (store, proposed) = (self.store(), to_json(&proposal));
        let standing = first_wins(store, &self.verdict_key(generation), &proposed).await?;
        if let (true, Verdict::Next(next)) = (standing == proposed, proposal) {
            (store.compare_set(&self.current_key(), &to_json(generation), &to_json(&next))).await?;
        }
        from_json(&standing)
    }

    async fn replace(&self, generation: &Generation, purpose: Purpose) -> Result<Verdict> {
        (self.decide(generation, Verdict::Next(self.new_generation(purpose)))).await
    }

    /// Takes part in one generation. Gives no verdict if the others have gone elsewhere.
    async fn attend(
        &mut self,
        Visit {
            generation,
            is_fresh,
        }: &Visit,
    ) -> Result<Option<Verdict>> {
        let (rank, world_size) = (self.rank.member.rank, self.rank.member.world_size);
        let (maker, makers_size) = generation.maker;
        if makers_size != world_size {
            if !is_fresh {
                // If its maker is alive, it follows, and finds the disagreement.
                return self.replace(generation, Purpose::Gathering).await.map(Some);
            }
            let how = format!("rank {maker} says {makers_size}, and rank {rank} says {world_size}");
            self.decide(generation, Verdict::Disagreement(how.clone()))
                .await?;
            return Ok(Some(Verdict::Disagreement(how)));
        }
        let meeting = self.meeting(generation);
        // Noted first, for a deadline that passes while the seat is being taken.
        self.seated = Some((generation.clone(), false));
        let sitter = first_wins(
            self.store(),
            &meeting.own_seat(),
            self.rank.nonce.as_bytes(),
        )
        .await?;
        let holds_seat = sitter == self.rank.nonce;
        self.seated = Some((generation.clone(), holds_seat));
        if !holds_seat && generation.purpose == Purpose::Final {
            return self.replace(generation, Purpose::Gathering).await.map(Some);
        }
        meeting.outdate_census().await?;
        let departure_before = match generation.purpose {
            Purpose::RollCall => self.store().try_get(&meeting.key("departure")).await?,
            _ => None,
        };

        let (verdict_key, seats) = (
            self.verdict_key(generation),
            (rank == 0).then(|| meeting.seats()),
        );
        let store = self.store();
        let is_full = async {
            match &seats {
                Some(seats) => store.wait_for(&borrowed(seats), Duration::MAX).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            verdict = store.get_for(&verdict_key, Duration::MAX) => return from_json(&verdict?).map(Some),
            is_full = is_full => is_full?,
            due = self.until_roll_call(&meeting, departure_before) => {
                due?;
                return self.replace(generation, Purpose::RollCall).await.map(Some);
            }
            // A count that is shown must leave out the dead.
            () = tokio::time::sleep(FIRST_CHECK / 2), if !is_fresh && self.rank.member.on_progress.is_some() => {
                return self.replace(generation, Purpose::Gathering).await.map(Some);
            }
            strayed = self.until_strayed(&meeting, generation) => return strayed.map(|()| None),
        }
        self.conclude(generation).await.map(Some)
    }

    async fn until_roll_call(
        &self,
        meeting: &Meeting<'_>,
        departure_before: Option<Bytes>,
    ) -> Result<()> {
        let remaining = self.deadline.remaining();
        if self.has_answered_roll_call || remaining == Duration::MAX {
            return std::future::pending().await;
        }
        let lead = ROLL_CALL_LEAD.min((remaining + self.deadline.elapsed()) / 3);
        tokio::time::sleep(remaining.saturating_sub(lead)).await;
        // A rank that timed out here meanwhile shows that this run has had its roll call. Another
        // would name that rank as missing.
        if self.store().try_get(&meeting.key("departure")).await? != departure_before {
            return std::future::pending().await;
        }
        Ok(())
    }

    /// Ends if the current generation is another, though this one has no verdict: it was swept away.
    async fn until_strayed(&self, meeting: &Meeting<'_>, generation: &Generation) -> Result<()> {
        for pause in self.rank.pauses() {
            tokio::time::sleep(pause).await;
            self.rank.check_in(meeting).await?;
            let current: Option<Generation> = read_json(self.store(), &self.current_key()).await?;
            if current.as_ref() != Some(generation)
                && !self.store().check(&[&self.verdict_key(generation)]).await?
            {
                break;
            }
        }
        Ok(())
    }

    /// What rank 0 does when all seats are taken.
    async fn conclude(&mut self, generation: &Generation) -> Result<Verdict> {
        if self.own_final.as_ref() != Some(&generation.id) {
            let last = self.new_generation(Purpose::Final);
            self.own_final = Some(last.id.clone());
            return self.decide(generation, Verdict::Next(last)).await;
        }
        // Both come before the verdict, after which a quick rank may begin the next join.
        self.store()
            .set(&self.current_key(), &to_json(generation))
            .await?;
        self.leftovers = self.list_leftovers(generation).await;
        self.decide(generation, Verdict::Formed).await
    }

    async fn list_leftovers(&self, generation: &Generation) -> Vec<String> {
        let (Some(store), Some(_)) = (
            self.store().as_key_listing(),
            self.store().as_key_deletion(),
        ) else {
            return Vec::new();
        };
        let (all, kept) = (
            format!("{}g/", self.rank.stem),
            self.meeting(generation).stem,
        );
        let time = LISTING_TIME.min(self.deadline.remaining() / 2);
        match Deadline::after(time).run(store.list_keys(&all)).await {
            Some(Ok(keys)) => keys
                .into_iter()
                .filter(|key| !key.starts_with(&kept))
                .collect(),
            failed => {
                log_untidy(failed.transpose());
                Vec::new()
            }
        }
    }

    /// Says whether the group has formed with this rank after all.
    async fn depart(&self, generation: &Generation) -> Result<bool> {
        let (store, nonce) = (self.store(), self.rank.nonce.as_bytes());
        let mut meeting = self.meeting(generation);
        match generation.purpose {
            Purpose::Gathering => return Ok(false),
            Purpose::RollCall => {}
            // The others must not go on to form a group with a rank that has left.
            Purpose::Final => match self.replace(generation, Purpose::RollCall).await? {
                Verdict::Next(next) if next.purpose == Purpose::RollCall => {
                    // It did come, so they are not to name it.
                    meeting = self.meeting(&next);
                    first_wins(store, &meeting.own_seat(), nonce).await?;
                    meeting.outdate_census().await?;
                }
                Verdict::Formed => {
                    return Ok(store.try_get(&meeting.own_seat()).await?.as_deref() == Some(nonce));
                }
                _ => return Ok(false),
            },
        }
        store.set(&meeting.key("departure"), nonce).await?;
        Ok(false)
    }

    /// Fails, unless the group formed with this rank at the last moment.
    async fn give_up(&mut self) -> Result<String> {
        let generation = self.seated.clone().map(|(generation, _)| generation);
        let meeting = generation
            .as_ref()
            .map(|generation| self.meeting(generation));
        let mut error = self
            .rank
            .timed_out("the join", meeting.as_ref(), self.deadline)
            .await;
        if let Some(generation) = generation
            && let Some(Ok(true)) = Deadline::grace().run(self.depart(&generation)).await
        {
            return Ok(generation.id);
        }
        if let (Some(size), ErrorKind::Timeout) = (self.other_world_size, error.kind()) {
            error = error.with_source(format!("this name was last used with world size {size}"));
        }
        Err(error)
    }
}

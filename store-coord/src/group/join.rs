//! Joining, which must tell live ranks from what dead ones left.
//!
//! Ranks take slots in the group's current *roster*, and wait for its verdict, which is decided
//! once, by `compare_set`. Any rank may end a roster by naming its successor, and everyone who is
//! alive moves there. When rank 0 sees every slot taken, it does that to make the *final* roster.
//! Only ranks that are alive now can fill that one, so when it is full the group has formed, and its
//! id is new.

use std::time::Duration;

use store_core::backend::{Backoff, Deadline, nonce};
use store_core::{Bytes, Error, ErrorKind, Result, Store, StoreExt};

use super::rank::Rank;
use super::rendezvous::Rendezvous;
use super::roster::{Purpose, Roster, RosterLink, Verdict, catch_up, linked, unswept_chain};
use super::waiting::{FIRST_CHECK, pauses, periodic_check, timed_out};
use crate::encoding::{from_json, to_json};
use crate::keys::{first_wins, log_cleanup_error, read_json};

/// The longest that a liveness check comes before the deadline.
const LIVENESS_CHECK_LEAD: Duration = Duration::from_secs(5);
/// Deleting the keys of earlier runs holds a rank up no longer than this. The next join goes on.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);
/// A rank that has begun to delete the last group, and takes longer than this, is taken for dead.
const DELETION_TIMEOUT: Duration = Duration::from_millis(500);

/// A roster, as this rank knows it.
#[derive(Clone)]
struct OpenRoster {
    roster: Roster,
    /// Whether the roster was made after this rank began to join, and so by a live rank.
    is_fresh: bool,
}

struct Joining<'a> {
    rank: &'a Rank,
    deadline: Deadline,
    /// The roster last entered, and whether this very process holds its slot there.
    entered: Option<(Roster, bool)>,
    own_final: Option<String>,
    has_answered_liveness_check: bool,
    other_world_size: Option<u32>,
    history: Vec<RosterLink>,
    was_left_behind: bool,
}

/// Gives the roster that formed.
pub(super) async fn join(rank: &Rank) -> Result<Roster> {
    let deadline = Deadline::for_call(rank.timeout);
    let mut joining = Joining {
        rank,
        deadline,
        entered: None,
        own_final: None,
        has_answered_liveness_check: false,
        other_world_size: None,
        history: Vec::new(),
        was_left_behind: false,
    };
    let joined = match deadline.run(joining.run()).await {
        Some(joined) => joined,
        None => joining.give_up().await,
    };
    if rank.store.as_key_deletion().is_some() {
        log_cleanup_error(joining.sweep(&joined).await);
    }
    joined
}

impl<'a> Joining<'a> {
    fn store(&self) -> &'a dyn Store {
        &*self.rank.store
    }

    async fn sweep(&self, joined: &Result<Roster>) -> Result<()> {
        let (rank, mut earlier) = (self.rank, Vec::new());
        if let (Ok(formed), 0) = (joined, rank.member.rank) {
            // The search gets more time, since a search that is cut short has to begin again.
            let search = Deadline::after(self.deadline.remaining().max(SWEEP_TIMEOUT / 2));
            let found = search
                .run(unswept_chain(rank, formed.previous.clone()))
                .await;
            earlier = found.transpose()?.unwrap_or_default();
        }
        let is_superseded =
            (joined.as_ref()).is_err_and(|error| error.kind() == ErrorKind::Superseded);
        let sweeping = async {
            for link in &earlier {
                link.sweep_at_once(rank).await?;
            }
            if self.was_left_behind || is_superseded {
                let linked = linked(rank).await?;
                for link in self.history.iter().filter(|link| !linked.contains(link)) {
                    link.sweep(rank).await?;
                }
            }
            Ok(())
        };
        Deadline::after(SWEEP_TIMEOUT)
            .run(sweeping)
            .await
            .unwrap_or(Ok(()))
    }

    fn rendezvous(&self, roster: &Roster) -> Rendezvous<'a> {
        roster.link().rendezvous(self.rank)
    }

    fn verdict_key(&self, roster: &Roster) -> String {
        self.rendezvous(roster).key("verdict")
    }

    fn new_roster(&self, purpose: Purpose, previous: Option<RosterLink>) -> Roster {
        Roster {
            id: nonce()[..16].to_owned(),
            purpose,
            maker: (self.rank.member.rank, self.rank.member.world_size),
            previous,
        }
    }

    async fn run(&mut self) -> Result<Roster> {
        self.rank.claim().await?;
        let mut open = self.find_open().await?;
        loop {
            self.history.push(open.roster.link());
            let verdict = self.take_part(&open).await?;
            self.was_left_behind |= verdict.is_none();
            open = match verdict {
                Some(Verdict::Next(roster)) => {
                    self.has_answered_liveness_check |= roster.purpose == Purpose::RollCall;
                    OpenRoster {
                        roster,
                        is_fresh: true,
                    }
                }
                Some(Verdict::Formed) if self.holds_slot(&open.roster) => {
                    return Ok(open.roster);
                }
                Some(Verdict::Disagreement(how)) => return Err(self.disagreement(&how)),
                Some(Verdict::Formed) | None => self.find_open().await?,
            };
            self.rank.check_claim().await?;
        }
    }

    fn holds_slot(&self, roster: &Roster) -> bool {
        (self.entered.as_ref()).is_some_and(|(entered, holds)| entered == roster && *holds)
    }

    fn disagreement(&self, how: &str) -> Error {
        let message = format!(
            "the ranks of the group {:?} disagree on the world size: {how}",
            self.rank.name
        );
        Error::new(ErrorKind::Disagreement, message)
    }

    /// The roster that has no verdict yet. If the last one is over, this starts another.
    async fn find_open(&mut self) -> Result<OpenRoster> {
        let (store, key) = (self.store(), self.rank.current_key());
        let (mut stored, mut is_fresh) = (store.try_get(&key).await?, false);
        loop {
            let current = self.wait_for_deletion(stored).await?;
            let (mut successor, mut previous) = (None, None);
            if !current.is_empty() {
                let roster: Roster = from_json(&current)?;
                previous = Some(roster.link());
                if roster.maker.1 != self.rank.member.world_size {
                    self.other_world_size = Some(roster.maker.1);
                }
                match read_json(store, &self.verdict_key(&roster)).await? {
                    None => {
                        if roster.purpose == Purpose::Final {
                            // The roster's verdict may be missing because it has just been deleted.
                            stored = store.try_get(&key).await?;
                            if stored.as_ref() != Some(&current) {
                                continue;
                            }
                        }
                        return Ok(OpenRoster { roster, is_fresh });
                    }
                    Some(Verdict::Next(next)) => successor = Some(next),
                    Some(Verdict::Disagreement(how)) if is_fresh => {
                        return Err(self.disagreement(&how));
                    }
                    Some(_) => {}
                }
            }
            if successor.is_none() {
                // A process that has been replaced would leave a roster that nobody enters.
                self.rank.check_claim().await?;
                is_fresh = true;
            }
            let successor =
                successor.unwrap_or_else(|| self.new_roster(Purpose::Gathering, previous));
            stored = store
                .compare_set(&key, &current, &to_json(&successor))
                .await?;
        }
    }

    /// An empty `current` is about to be deleted, and with it any roster that took its place.
    async fn wait_for_deletion(&self, mut current: Option<Bytes>) -> Result<Bytes> {
        let deadline = Deadline::after(DELETION_TIMEOUT);
        let mut pauses = Backoff::new(Duration::from_millis(1), DELETION_TIMEOUT / 10);
        while current.as_ref().is_some_and(Bytes::is_empty) && !deadline.has_passed() {
            pauses.pause().await;
            current = self.store().try_get(&self.rank.current_key()).await?;
        }
        Ok(current.unwrap_or_default())
    }

    /// Proposes a verdict, and gives the one that stands.
    async fn decide(&self, roster: &Roster, proposal: Verdict) -> Result<Verdict> {
        let (store, proposed) = (self.store(), to_json(&proposal));
        if let (Some(previous), Some(_)) = (&roster.previous, store.as_key_deletion()) {
            (store.set(&self.rendezvous(roster).key("previous"), &to_json(previous))).await?;
        }
        let winner = first_wins(store, &self.verdict_key(roster), &proposed).await?;
        if let (true, Verdict::Next(next)) = (winner == proposed, proposal) {
            (store.compare_set(&self.rank.current_key(), &to_json(roster), &to_json(&next)))
                .await?;
        }
        from_json(&winner)
    }

    async fn replace(&self, roster: &Roster, purpose: Purpose) -> Result<Verdict> {
        let next = self.new_roster(purpose, Some(roster.link()));
        self.decide(roster, Verdict::Next(next)).await
    }

    /// Takes part in one roster. Gives no verdict if the others have gone elsewhere.
    async fn take_part(
        &mut self,
        OpenRoster { roster, is_fresh }: &OpenRoster,
    ) -> Result<Option<Verdict>> {
        let (rank, world_size) = (self.rank.member.rank, self.rank.member.world_size);
        let (maker, makers_size) = roster.maker;
        if makers_size != world_size {
            if !is_fresh {
                // If the roster's maker is alive, it follows, and finds the disagreement.
                return self.replace(roster, Purpose::Gathering).await.map(Some);
            }
            let how = format!("rank {maker} says {makers_size}, and rank {rank} says {world_size}");
            self.decide(roster, Verdict::Disagreement(how.clone()))
                .await?;
            return Ok(Some(Verdict::Disagreement(how)));
        }
        let rendezvous = self.rendezvous(roster);
        // The roster is noted first, for a deadline that passes while the slot is being taken.
        self.entered = Some((roster.clone(), false));
        let holds_slot = rendezvous.take_slot().await?;
        self.entered = Some((roster.clone(), holds_slot));
        if !holds_slot && roster.purpose == Purpose::Final {
            return self.replace(roster, Purpose::Gathering).await.map(Some);
        }
        rendezvous.invalidate_report().await?;
        let departure_before = match roster.purpose {
            Purpose::RollCall => self.store().try_get(&rendezvous.key("departure")).await?,
            _ => None,
        };

        let (store, verdict_key) = (self.store(), self.verdict_key(roster));
        tokio::select! {
            biased;
            verdict = store.get_for(&verdict_key, Duration::MAX) => return from_json(&verdict?).map(Some),
            is_full = rendezvous.until_full(), if rank == 0 => is_full?,
            due = self.until_liveness_check(&rendezvous, departure_before) => {
                due?;
                return self.replace(roster, Purpose::RollCall).await.map(Some);
            }
            // A count that is shown must leave out the dead.
            () = tokio::time::sleep(FIRST_CHECK / 2), if !is_fresh && self.rank.member.on_progress.is_some() => {
                return self.replace(roster, Purpose::Gathering).await.map(Some);
            }
            swept = self.until_swept(&rendezvous, roster) => return swept.map(|()| None),
        }
        self.conclude(roster).await.map(Some)
    }

    async fn until_liveness_check(
        &self,
        rendezvous: &Rendezvous<'_>,
        departure_before: Option<Bytes>,
    ) -> Result<()> {
        let remaining = self.deadline.remaining();
        if self.has_answered_liveness_check || remaining == Duration::MAX {
            return std::future::pending().await;
        }
        let lead = LIVENESS_CHECK_LEAD.min((remaining + self.deadline.elapsed()) / 3);
        tokio::time::sleep(remaining.saturating_sub(lead)).await;
        // A rank that timed out here meanwhile shows that this run has had its liveness check. Another
        // would name that rank as missing.
        if self.store().try_get(&rendezvous.key("departure")).await? != departure_before {
            return std::future::pending().await;
        }
        Ok(())
    }

    /// Ends if the current roster is another, though this one has no verdict: it was swept away.
    async fn until_swept(&self, rendezvous: &Rendezvous<'_>, roster: &Roster) -> Result<()> {
        for pause in pauses(self.rank) {
            tokio::time::sleep(pause).await;
            periodic_check(rendezvous).await?;
            let current = self.store().try_get(&self.rank.current_key()).await?;
            if current.is_none_or(|current| current != to_json(roster))
                && !self.store().check(&[&self.verdict_key(roster)]).await?
            {
                break;
            }
        }
        Ok(())
    }

    /// What rank 0 does when all slots are taken.
    async fn conclude(&mut self, roster: &Roster) -> Result<Verdict> {
        if self.own_final.as_ref() != Some(&roster.id) {
            let last = self.new_roster(Purpose::Final, Some(roster.link()));
            self.own_final = Some(last.id.clone());
            return self.decide(roster, Verdict::Next(last)).await;
        }
        // `current` must name none of the rosters that are about to be swept.
        catch_up(self.rank).await?;
        self.decide(roster, Verdict::Formed).await
    }

    /// Says whether the group has formed with this rank after all.
    async fn withdraw(&self, roster: &Roster) -> Result<bool> {
        let (store, nonce) = (self.store(), self.rank.nonce.as_bytes());
        let mut rendezvous = self.rendezvous(roster);
        match roster.purpose {
            Purpose::Gathering => return Ok(false),
            Purpose::RollCall => {}
            // The others must not go on to form a group with a rank that has left.
            Purpose::Final => match self.replace(roster, Purpose::RollCall).await? {
                Verdict::Next(next) if next.purpose == Purpose::RollCall => {
                    // This rank did come, so the others must not name it as missing.
                    rendezvous = self.rendezvous(&next);
                    rendezvous.take_slot().await?;
                    rendezvous.invalidate_report().await?;
                }
                Verdict::Formed => {
                    return Ok(
                        store.try_get(&rendezvous.own_slot()).await?.as_deref() == Some(nonce)
                    );
                }
                _ => return Ok(false),
            },
        }
        store.set(&rendezvous.key("departure"), nonce).await?;
        Ok(false)
    }

    /// Fails, unless the group formed with this rank at the last moment.
    async fn give_up(&mut self) -> Result<Roster> {
        let roster = self.entered.clone().map(|(roster, _)| roster);
        let rendezvous = roster.as_ref().map(|roster| self.rendezvous(roster));
        let mut error = timed_out(self.rank, "the join", rendezvous.as_ref(), self.deadline).await;
        if let Some(roster) = roster
            && let Some(Ok(true)) = Deadline::grace().run(self.withdraw(&roster)).await
        {
            return Ok(roster);
        }
        if let (Some(size), ErrorKind::Timeout) = (self.other_world_size, error.kind()) {
            error = error.with_source(format!("this name was last used with world size {size}"));
        }
        Err(error)
    }
}

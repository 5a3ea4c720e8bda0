//! The public handle: its calls, and how a rank leaves.

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::{Bytes, Error, ErrorKind, Result, Store};

use super::call::{Collective, Conclusion, PendingCall};
use super::join::join;
use super::member::Member;
use super::rank::Rank;
use super::rendezvous::Rendezvous;
use super::roster::{LAST_CALL, Roster, linked, unswept_chain};
use super::waiting::{monitor, timed_out};
use crate::chunked::Written;
use crate::deadlines::within;
use crate::encoding::to_json;
use crate::errors::{corrupt, invalid};
use crate::keys::{log_cleanup_error, remove};

/// Added to the count of the ranks that have left by a rank that waits in [`Group::leave_last`].
const HOST: i64 = 1 << 32;
/// How long the store has for its first answer to a rank that leaves after a failed call.
const TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// The ranks of a job, or some of them, once all have come.
///
/// Every rank makes the same calls in the same order, and each call ends when all have made it.
///
/// - A timeout has the ranks that did not come in [`missing_ranks`](store_core::Error::missing_ranks).
/// - A call that failed or was dropped can be repeated. It counts once, with the first value given.
/// - A group never sees the values of an earlier one of its name.
/// - Of two processes with one rank, the older fails as
///   [`Superseded`](store_core::ErrorKind::Superseded).
///
/// ```
/// # use store_coord::Group;
/// # #[tokio::main] async fn main() -> store_core::Result<()> {
/// # let store = std::sync::Arc::new(store_hash::HashStore::new());
/// let run = async |rank: u32| {
///     let mut group = Group::join(store.clone(), "trainers", rank, 2).await?;
///     group.all_gather(format!("node-{rank}").as_bytes()).await
/// };
/// let (addresses, _) = tokio::try_join!(run(0), run(1))?;
/// assert_eq!(addresses, ["node-0", "node-1"]);
/// # Ok(()) }
/// ```
pub struct Group {
    rank: Rank,
    roster: Roster,
    calls_done: u64,
    unfinished: Option<PendingCall>,
    /// This rank's keys of the last call, which slower ranks may still be reading.
    previous_writes: Written,
    /// This rank's keys of the call before that.
    older_writes: Written,
    is_closed: bool,
}

impl Group {
    /// Waits until all `world_size` ranks have joined under this name. [`Member`] has more options.
    pub async fn join(
        store: Arc<dyn Store>,
        name: &str,
        rank: u32,
        world_size: u32,
    ) -> Result<Self> {
        Member::new(rank, world_size)?.join(store, name).await
    }

    /// Joins as [`Member::from_env`] says.
    pub async fn from_env(store: Arc<dyn Store>, name: &str) -> Result<Self> {
        Member::from_env()?.join(store, name).await
    }

    async fn form(store: Arc<dyn Store>, name: &str, member: Member) -> Result<Self> {
        let mut rank = Rank::new(store, name, member);
        let roster = rank.with_store_url(join(&rank).await)?;
        rank.verdict_key = Some(roster.link().rendezvous(&rank).key("verdict"));
        Ok(Self {
            roster,
            rank,
            calls_done: 0,
            unfinished: None,
            previous_writes: Written::default(),
            older_writes: Written::default(),
            is_closed: false,
        })
    }

    /// This process's number.
    pub fn rank(&self) -> u32 {
        self.rank.member.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> u32 {
        self.rank.member.world_size
    }

    /// The same on all ranks, and new at each join. Put it in other names to keep runs apart.
    pub fn id(&self) -> &str {
        &self.roster.id
    }

    /// Changes the deadline of later calls.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.rank.timeout = timeout;
    }

    /// Waits for all ranks.
    pub async fn barrier(&mut self) -> Result<()> {
        self.call(Collective::Barrier, b"").await.map(drop)
    }

    /// Gives every rank the value of `root`. The others' `value` is ignored.
    pub async fn broadcast(&mut self, root: u32, value: &[u8]) -> Result<Bytes> {
        self.check_root(root)?;
        let value = if self.rank() == root { value } else { b"" };
        let mut values = self.call(Collective::Broadcast { root }, value).await?;
        values.pop().ok_or_else(corrupt)
    }

    /// Gives `root` the value of every rank, in their order, and the others `None`.
    pub async fn gather(&mut self, root: u32, value: &[u8]) -> Result<Option<Vec<Bytes>>> {
        self.check_root(root)?;
        let values = self.call(Collective::Gather { root }, value).await?;
        Ok((self.rank() == root).then_some(values))
    }

    /// Gives every rank the value of every rank, in their order.
    pub async fn all_gather(&mut self, value: &[u8]) -> Result<Vec<Bytes>> {
        self.call(Collective::AllGather, value).await
    }

    /// Says that this rank is done with the group, without waiting for the others. The last rank to say
    /// so deletes the group's keys. The store stays open.
    ///
    /// Later calls fail as [`Closed`](store_core::ErrorKind::Closed), and closing again does nothing.
    pub async fn close(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        let (rank, rendezvous) = (&self.rank, self.rendezvous());
        let (store, size) = (&*rank.store, i64::from(self.world_size()));
        // A rank that has just waited in vain for the store is not to wait as long again.
        let patience = match self.unfinished {
            Some(_) => rank.timeout.min(TIMEOUT_AFTER_FAILURE),
            None => rank.timeout,
        };
        let leaving = async {
            within(store, patience, rank.release_claim()).await?;
            if self.is_swept().await? {
                return Ok(());
            }
            // A host may stop as soon as this is counted, so the other ranks make no further request.
            match store.add(&rendezvous.key("left"), 1).await? {
                left if left == HOST + size - 1 => {
                    store.set(&rendezvous.key("deserted"), b"").await
                }
                left if left == size && store.as_key_deletion().is_some() => {
                    self.remove_keys().await
                }
                _ => Ok(()),
            }
        };
        within(store, rank.timeout, leaving).await
    }

    /// Waits until all other ranks have called [`close`](Self::close), for the group's timeout at most.
    ///
    /// The rank whose process hosts the store calls this in place of `close`, to learn when it may stop
    /// serving. At most one rank may call it. The group's keys are not deleted: they go with the store, or
    /// at the next join under this name. After `close`, it fails as [`Closed`](store_core::ErrorKind::Closed).
    pub async fn leave_last(self) -> Result<()> {
        self.check_open()?;
        let (store, rendezvous) = (&*self.rank.store, self.rendezvous());
        let left = store.add(&rendezvous.key("left"), HOST).await? - HOST;
        if left + 1 < i64::from(self.world_size()) {
            (store.wait_for(&[&rendezvous.key("deserted")], self.rank.timeout)).await?;
        }
        Ok(())
    }

    /// Deletes the keys of this group, and of the earlier ones of its name.
    async fn remove_keys(&self) -> Result<()> {
        let (rank, store) = (&self.rank, &*self.rank.store);
        // No store can compare and delete, so an empty value keeps new ranks waiting until it is gone.
        let (key, own) = (rank.current_key(), to_json(&self.roster));
        if (store.compare_set(&key, &own, b"").await?).is_some_and(|current| !current.is_empty()) {
            // The next join has begun, and will sweep.
            return Ok(());
        }
        remove(store, &[key]).await?;
        for link in unswept_chain(rank, Some(self.roster.link())).await? {
            link.sweep_at_once(rank).await?;
        }
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        match self.is_closed {
            true => Err(Error::new(ErrorKind::Closed, "the group is closed")),
            false => Ok(()),
        }
    }

    fn check_root(&self, root: u32) -> Result<()> {
        match self.world_size() {
            size if root < size => Ok(()),
            size => Err(invalid(format!(
                "root {root} is out of range for world size {size}"
            ))),
        }
    }

    /// Where the group formed.
    fn rendezvous(&self) -> Rendezvous<'_> {
        self.roster.link().rendezvous(&self.rank)
    }

    async fn is_swept(&self) -> Result<bool> {
        Ok(!(self.rank.store.check(&[&self.rendezvous().key("verdict")])).await?)
    }

    /// After `error`, deletes what this rank wrote if a newer group has swept this one.
    async fn remove_late(&mut self, error: &Error) -> Result<()> {
        let (store, link) = (&*self.rank.store, self.roster.link());
        let is_late = match error.kind() {
            _ if store.as_key_deletion().is_none() => false,
            // A slow rank 0 may have put the verdict back.
            ErrorKind::Superseded => !linked(&self.rank).await?.contains(&link),
            _ => !error.missing_ranks().is_empty() && self.is_swept().await?,
        };
        if is_late {
            let unfinished = self.unfinished.as_mut().map(|pending| &mut pending.written);
            for written in unfinished
                .into_iter()
                .chain([&mut self.previous_writes, &mut self.older_writes])
            {
                written.remove(store).await?;
            }
            self.rendezvous()
                .of_call(self.calls_done)
                .sweep_reports()
                .await?;
            link.sweep(&self.rank).await?;
        }
        Ok(())
    }

    async fn call(&mut self, call: Collective, value: &[u8]) -> Result<Vec<Bytes>> {
        self.check_open()?;
        let (formed, number) = (self.roster.link().rendezvous(&self.rank), self.calls_done);
        let (store, rendezvous) = (&*self.rank.store, formed.of_call(number));
        let pending = self
            .unfinished
            .get_or_insert_with(|| PendingCall::new(call, value));
        if pending.call != call {
            let message = format!(
                "the {} is unfinished; repeat it, or join again",
                pending.call
            );
            return Err(invalid(message));
        }
        let deadline = Deadline::for_call(self.rank.timeout);
        let cleaning = async {
            if self.rank.member.rank == 0 && store.as_key_deletion().is_some() {
                store.set(&formed.key(LAST_CALL), &to_json(&number)).await?;
                if let Some(stale) = number.checked_sub(2) {
                    formed.of_call(stale).sweep_reports().await?;
                }
            }
            self.older_writes.remove(store).await
        };
        let running = async {
            let working = async {
                let (outcome, cleaned) = tokio::join!(pending.run(&rendezvous), cleaning);
                log_cleanup_error(cleaned);
                outcome
            };
            tokio::select! {
                biased;
                outcome = working => outcome,
                Err(error) = monitor(&rendezvous) => Err(error),
            }
        };
        let outcome = match deadline.run(running).await {
            Some(outcome) => outcome,
            None => {
                let call = format!("the {call}");
                let error = timed_out(&self.rank, &call, Some(&rendezvous), deadline).await;
                // The deadline may have cut short the write of its value.
                Err(if pending.has_written_slot {
                    error
                } else {
                    error.with_unknown_outcome()
                })
            }
        };
        let outcome = match self.rank.with_store_url(outcome) {
            Ok(outcome) => outcome,
            Err(error) => {
                log_cleanup_error(
                    Deadline::grace()
                        .run(self.remove_late(&error))
                        .await
                        .transpose(),
                );
                return Err(error);
            }
        };
        // All ranks have come to this call, so all are done with the one before.
        let written = std::mem::take(&mut pending.written);
        self.older_writes
            .append(std::mem::replace(&mut self.previous_writes, written));
        self.unfinished = None;
        self.calls_done += 1;
        match outcome {
            Conclusion::Values(values) => Ok(values),
            Conclusion::Disagreement(error) => self.rank.with_store_url(Err(error)),
        }
    }
}

impl Member {
    /// As [`Group::join`].
    pub async fn join(self, store: Arc<dyn Store>, name: &str) -> Result<Group> {
        Group::form(store, name, self).await
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Group({:?}, rank {} of {})",
            self.rank.name,
            self.rank(),
            self.world_size()
        )
    }
}

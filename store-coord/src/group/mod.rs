pub(crate) mod farewell;
mod join;
mod meeting;
mod member;
mod rank;
mod round;

use std::sync::Arc;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::{Bytes, Result, Store};

use crate::records::{corrupt, invalid, tidy};
use meeting::{Litter, Meeting};
pub use member::Member;
use rank::Rank;
use round::{Call, Outcome, Round};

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
    id: String,
    rounds_done: u64,
    unfinished: Option<Round>,
    litter: Litter,
    /// Of the last round, which slower ranks may still be reading.
    cooling: Vec<String>,
    /// Of the round before that.
    stale: Vec<String>,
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
        let rank = Rank::new(store, name, member);
        Ok(Self {
            id: rank.named(join::join(&rank).await)?,
            rank,
            rounds_done: 0,
            unfinished: None,
            litter: Litter::default(),
            cooling: Vec::new(),
            stale: Vec::new(),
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
        &self.id
    }

    /// Changes the deadline of later calls.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.rank.timeout = timeout;
    }

    /// Waits for all ranks.
    pub async fn barrier(&mut self) -> Result<()> {
        self.call(Call::Barrier, b"").await.map(drop)
    }

    /// Gives every rank the value of `root`. The others' `value` is ignored.
    pub async fn broadcast(&mut self, root: u32, value: &[u8]) -> Result<Bytes> {
        self.check_root(root)?;
        let value = if self.rank() == root { value } else { b"" };
        let mut values = self.call(Call::Broadcast { root }, value).await?;
        values.pop().ok_or_else(corrupt)
    }

    /// Gives `root` the value of every rank, in their order, and the others `None`.
    pub async fn gather(&mut self, root: u32, value: &[u8]) -> Result<Option<Vec<Bytes>>> {
        self.check_root(root)?;
        let values = self.call(Call::Gather { root }, value).await?;
        Ok((self.rank() == root).then_some(values))
    }

    /// Gives every rank the value of every rank, in their order.
    pub async fn all_gather(&mut self, value: &[u8]) -> Result<Vec<Bytes>> {
        self.call(Call::AllGather, value).await
    }

    fn check_root(&self, root: u32) -> Result<()> {
        match self.world_size() {
            size if root < size => Ok(()),
            size => Err(invalid(format!(
                "root {root} is out of range for world size {size}"
            ))),
        }
    }

    fn meeting_stem(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}/", join::generation_stem(&self.rank, &self.id))
    }

    fn meeting(&self, name: &str) -> Meeting<'_> {
        Meeting {
            rank: &self.rank,
            stem: self.meeting_stem(name),
            litter: &self.litter,
        }
    }

    async fn call(&mut self, call: Call, value: &[u8]) -> Result<Vec<Bytes>> {
        let meeting = Meeting {
            stem: self.meeting_stem(format_args!("r{}", self.rounds_done)),
            rank: &self.rank,
            litter: &self.litter,
        };
        let round = self
            .unfinished
            .get_or_insert_with(|| Round::new(call, value));
        if round.call != call {
            let message = format!("the {} is unfinished; repeat it, or join again", round.call);
            return Err(invalid(message));
        }
        let deadline = Deadline::for_call(self.rank.timeout);
        let running = async {
            let working =
                async { tokio::join!(round.run(&meeting), tidy(&*self.rank.store, &self.stale)).0 };
            tokio::select! {
                biased;
                outcome = working => outcome,
                Err(error) = self.rank.keep_watch(&meeting) => Err(error),
            }
        };
        let outcome = match deadline.run(running).await {
            Some(outcome) => outcome,
            None => Err(self
                .rank
                .timed_out(&format!("the {call}"), Some(&meeting), deadline)
                .await),
        };
        let outcome = self.rank.named(outcome)?;
        // All ranks have come to this round, so all are done with the one before.
        self.stale = std::mem::replace(&mut self.cooling, self.litter.take());
        self.unfinished = None;
        self.rounds_done += 1;
        match outcome {
            Outcome::Values(values) => Ok(values),
            Outcome::Disagreement(error) => self.rank.named(Err(error)),
        }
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

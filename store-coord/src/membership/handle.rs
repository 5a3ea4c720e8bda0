use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result, Store};

use super::agreement::{Seat, Silence, named};
use super::answers::Message;
use super::generation::Generation;
use super::keys::Keys;
use super::machine::Departure;
use super::mailbox::{Mailbox, View, shortened};
use super::settings::Settings;
use super::snapshot::read_round;
use super::task::{Reopen, Task};
use crate::errors::invalid;
use crate::parts::Liveness;

/// A timeout names so many of those who have come.
const MOST_NAMED: usize = 8;
/// Where more have come, each reading their answers would swamp the store.
const MOST_READ: u32 = 256;

/// One process's part in a set of processes that notices a death, and replaces the dead.
///
/// ```
/// # use std::sync::Arc;
/// # use store_coord::{Group, Membership};
/// # use store_core::{ErrorKind, Result};
/// # async fn train(group: &mut Group) -> Result<()> { group.barrier().await }
/// # #[tokio::main] async fn main() -> Result<()> {
/// # let store = Arc::new(store_hash::HashStore::new());
/// let mut membership = Membership::new(store, "trainers", 1..=1)?.with_label("node-5");
/// loop {
///     let generation = membership.join().await?;
///     let trained = async {
///         let mut group = Group::join(generation.store(), "all", generation.rank(), generation.size()).await?;
///         train(&mut group).await
///     };
///     match trained.await {
///         Err(error) if error.kind() == ErrorKind::Aborted => continue,
///         done => break done?,
///     }
/// }
/// membership.leave().await
/// # }
/// ```
///
/// From the first [`join`](Self::join) on, it has a task on that runtime. Dropping it without
/// [`leave`](Self::leave) ends its generation.
pub struct Membership {
    pub(super) store: Arc<dyn Store>,
    pub(super) settings: Settings,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) reopen: Option<Reopen>,
    is_started: bool,
    /// The last generation that `join` gave.
    pub(super) given: u64,
}

impl Membership {
    /// A member of the set `name`, whose generations have any of these `sizes`. All members must give the same.
    pub fn new(store: Arc<dyn Store>, name: &str, sizes: RangeInclusive<u32>) -> Result<Self> {
        let (min, max) = (*sizes.start(), *sizes.end());
        if min == 0 || min > max {
            return Err(invalid(format!(
                "the sizes {min} to {max} are no range of at least one member"
            )));
        }
        let label = format!(
            "{}:{}",
            gethostname::gethostname().display(),
            std::process::id()
        );
        let settings = Settings {
            has_leases: store.as_leasing().is_some(),
            can_delete_prefixes: store.as_prefix_deletion().is_some(),
            ..Settings::new(name, (min, max), label, store.info().clone())
        };
        Ok(Self {
            store,
            settings,
            mailbox: Arc::default(),
            reopen: None,
            is_started: false,
            given: 0,
        })
    }

    /// For how long a member may be silent. All must give the same. The default is 10 s, or the store's
    /// shortest lease if that is longer.
    #[must_use]
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = ttl;
        self
    }

    /// This member's name in messages. The first ranks follow the labels, in natural order. The default is
    /// the host's name and the process id.
    #[must_use]
    pub fn with_label(mut self, label: impl Into<String>) -> Self {
        self.settings.label = label.into();
        self
    }

    /// Below the greatest size, a first generation forms once nobody new has come for this long. The default
    /// is 5 s.
    #[must_use]
    pub fn with_settle(mut self, settle: Duration) -> Self {
        self.settings.settle = settle;
        self
    }

    /// For how long the next generation waits for a living member of the last. The default is 90 s.
    #[must_use]
    pub fn with_rejoin(mut self, rejoin: Duration) -> Self {
        self.settings.rejoin = rejoin;
        self
    }

    /// Takes this rank or none, which needs a single size. A second member with it is its spare.
    #[must_use]
    pub fn with_rank(mut self, rank: u32) -> Self {
        self.settings.fixed_rank = Some(rank);
        self
    }

    /// How long [`join`](Self::join) waits for a generation to form. The default is the store's timeout.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Waits for a generation with this member in it. It ends the one that it gave last, if that still runs.
    ///
    /// While others run a generation, this member is a spare, and waits with no deadline.
    ///
    /// Cancel safety: the member stays in line, also after a timeout. Call it again, or leave.
    pub async fn join(&mut self) -> Result<Generation> {
        self.settings.check(&*self.store)?;
        let given = self.given;
        self.mailbox
            .wishes
            .send_if_modified(|wishes| wishes.join_after.replace(given) != Some(given));
        if !std::mem::replace(&mut self.is_started, true) {
            let (store, mailbox) = (Arc::clone(&self.store), Arc::clone(&self.mailbox));
            tokio::spawn(
                Task::new(store, self.settings.clone(), self.reopen.clone(), mailbox).run(),
            );
        }
        let live = |view: &View| view.place.clone().filter(|place| place.is_live());
        let is_spare = |view: &View| view.running().is_some() && live(view).is_none();
        let joined = self.mailbox.until(|view| match &view.stopped {
            Some(stopped) => Some(Err(stopped.clone().err().unwrap_or_else(has_left))),
            None => live(view).filter(|place| place.number > given).map(Ok),
        });
        let timed_out = async {
            loop {
                self.mailbox
                    .until(|view| (!is_spare(view)).then_some(()))
                    .await;
                let deadline = Deadline::for_call(self.settings.timeout);
                if deadline
                    .run(self.mailbox.until(|view| is_spare(view).then_some(())))
                    .await
                    .is_none()
                {
                    return deadline.elapsed();
                }
            }
        };
        let place = tokio::select! {
            biased;
            place = joined => place?,
            waited = timed_out => {
                let error = Error::timeout(waited).with_source(self.progress().await);
                return Err(error.with_store(self.store.info().url()));
            }
        };
        self.given = place.number;
        self.mailbox
            .wishes
            .send_modify(|wishes| wishes.join_after = None);
        Ok(Generation {
            place,
            mailbox: Arc::clone(&self.mailbox),
        })
    }

    /// What a join is waiting for.
    pub(super) async fn progress(&self) -> String {
        let (view, Settings { name, min, .. }) =
            (self.mailbox.view.borrow().clone(), &self.settings);
        let is_in_touch =
            (view.last_contact).is_some_and(|last| last.elapsed() < self.settings.ttl);
        let (agreement, Liveness { store, .. }) = match (view.trouble, view.record) {
            (Some(trouble), _) => return trouble.to_string(),
            (None, None) if is_in_touch => {
                return "it finds a run with other settings, and waits to see if that is alive"
                    .into();
            }
            (None, None) => return "the store does not answer".into(),
            (None, Some(record)) => record,
        };
        let waiting = agreement.candidates();
        if let Some(running) = agreement.running() {
            let (size, whole) = (running.size, self.settings.policy.nouns().whole);
            return match &agreement.silence {
                Some(Silence { cause, .. }) => format!(
                    "{cause}, and with the {waiting} that wait, {whole} has fewer than the {min} that it needs"
                ),
                None => format!("{name:?} is running with {size} members, and {waiting} wait"),
            };
        }
        let (mut answers, mut seats) = Default::default();
        if waiting.max(agreement.stage().size) <= MOST_READ {
            let keys = Keys::new(name);
            let Some(read) = Deadline::grace()
                .run(read_round(&*store, &keys, &agreement))
                .await
            else {
                return "the store does not answer".into();
            };
            (answers, seats) = read.unwrap_or_default();
        }
        let owing = (0..)
            .zip(&seats)
            .filter_map(|(rank, seat): (u32, &Option<Seat>)| {
                let seat = seat.as_ref().filter(|_| !agreement.has_lost(rank))?;
                let owes = matches!(
                    answers.last_of(&seat.member),
                    None | Some(Message::Stopping(_))
                );
                owes.then_some((rank, &*seat.label))
            });
        let owing = Vec::from_iter(owing);
        if !owing.is_empty() {
            let owing = named(self.settings.policy.nouns().member, &owing);
            return format!("it waits for {owing} to stop, or to be found silent");
        }
        let answers = answers.to_round(&agreement.round).into_iter();
        let labels = answers.map(|(_, answer)| &*answer.label);
        let mut labels = Vec::from_iter(labels.filter(|label| !agreement.is_barred(label)));
        alphanumeric_sort::sort_str_slice(&mut labels);
        let come = if labels.is_empty() {
            waiting as usize
        } else {
            labels.len()
        };
        let members = self.settings.policy.members_of(name);
        let mut text = format!("{come} of at least {min} {members} have come");
        if !labels.is_empty() {
            let more = if come > MOST_NAMED { ", ..." } else { "" };
            text = format!(
                "{text}: {}{more}",
                labels[..come.min(MOST_NAMED)].join(", ")
            );
        }
        text
    }

    /// Finishes in good order. The generation goes on for the others, and this member cannot join again.
    pub async fn leave(&mut self) -> Result<()> {
        self.depart(Departure::Leave).await
    }

    pub(super) async fn depart(&mut self, departure: Departure) -> Result<()> {
        if !std::mem::replace(&mut self.is_started, true) {
            self.mailbox
                .view
                .send_modify(|view| view.stopped = Some(Ok(())));
        }
        let had_failed = self.mailbox.view.borrow().stopped.is_some();
        self.begin_departure(departure);
        let stopped = self.mailbox.until(|view| view.stopped.clone()).await;
        // That failure was reported to whoever was in a call.
        if had_failed { Ok(()) } else { stopped }
    }

    fn begin_departure(&self, departure: Departure) {
        let is_unseen = (self.mailbox.view.borrow().place.as_ref())
            .is_some_and(|place| place.number > self.given);
        let departure = match departure {
            // The others would wait for this member.
            Departure::Leave if is_unseen => Departure::Quit("left before it began".into()),
            departure => departure,
        };
        self.mailbox.wishes.send_modify(|wishes| {
            wishes.departure.get_or_insert(departure);
        });
    }

    /// As dropping it, but this waits until the others have been told. In the cause that they see, `reason`
    /// follows this member's name.
    #[doc(hidden)]
    pub async fn quit(&mut self, reason: &str) -> Result<()> {
        self.depart(Departure::Quit(shortened(reason))).await
    }
}

fn has_left() -> Error {
    Error::new(ErrorKind::Closed, "this member has left")
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.begin_departure(Departure::Quit("was dropped".into()));
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings {
            name,
            label,
            min,
            max,
            ..
        } = &self.settings;
        write!(f, "Membership({name:?}, {min} to {max}, {label:?})")
    }
}

//! What a supervised member knows, and for how long its rank is surely its own.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use store_core::{Result, Store};

use super::agreement::{Agreement, Ending, Outcome, Seat};
use super::handle::Membership;
use super::keys::Keys;
use super::machine::decision::MOST_OUTSIDERS;
use super::mailbox::{Mailbox, View};
use super::settings::Settings;
use crate::keys::read_json;

/// A view of what one member knows.
#[derive(Clone)]
pub struct Monitor {
    mailbox: Arc<Mailbox>,
    settings: Arc<Settings>,
    first_store: Arc<dyn Store>,
}

/// What a member knows now.
#[derive(Clone, Debug, Default)]
pub struct MemberStatus {
    /// The number of the latest generation, or 0.
    pub generation: u64,
    /// Its size.
    pub size: u32,
    /// Whether it runs.
    pub is_running: bool,
    /// Whether it runs, with this member in it.
    pub is_seated: bool,
    /// Whether it has ended, and one of its members had given notice.
    pub is_orderly: bool,
    /// How many of its members have finished.
    pub finished: u32,
    /// How many of them it lost when it ended, or since.
    pub lost: u32,
    /// How many of those are alive, and still winding up their work.
    pub stopping: u32,
    /// How many of them are silent while it runs on, with words that name them.
    pub silence: Option<(u32, String)>,
    /// The tag of its rank 0.
    pub tag: Option<String>,
    /// The least and the greatest size.
    pub sizes: (u32, u32),
    /// How many members wait for the next generation, and are not barred.
    pub waiting: u32,
    /// Whether this member is barred.
    pub is_barred: bool,
    /// The ids of members outside the latest generation, who may be part of the next.
    pub outsiders: Vec<String>,
    /// How many more of those there may be than the record has room for.
    pub unlisted: u32,
    /// Until then, no other member can have the rank that this one had last. It leaves time to stop the work.
    pub safe_until: Option<Instant>,
    /// Whether this member found the membership open.
    pub has_taken_part: bool,
    /// Whether other members had finished when this one came.
    pub came_late: bool,
    /// How the membership was closed, if it was.
    pub outcome: Option<Outcome>,
    /// For how long the store has not answered.
    pub out_of_touch: Duration,
}

/// What the latest record has for the policy's owner.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct News {
    /// What the policy remembers.
    pub state: serde_json::Value,
    /// The latest generation that has ended, with what became of those whom it lost, if any.
    pub loss: Option<(u64, String)>,
    /// The labels that are barred, while a member with one of them waits.
    pub kept_out: Vec<String>,
    /// Whether this member is the watcher.
    pub is_watcher: bool,
    /// It changes when the store has lost writes.
    pub restored: u64,
}

impl Monitor {
    pub(super) fn new(membership: &Membership) -> Self {
        Self {
            mailbox: Arc::clone(&membership.mailbox),
            settings: Arc::new(membership.settings.clone()),
            first_store: Arc::clone(&membership.store),
        }
    }

    /// What the record calls this member, from its first join on.
    pub fn id(&self) -> Option<&str> {
        self.mailbox.id.get().map(String::as_str)
    }

    /// For how long a member may be silent.
    pub fn ttl(&self) -> Duration {
        self.settings.ttl
    }

    /// The handle that this member uses now.
    pub fn store(&self) -> Arc<dyn Store> {
        let view = self.mailbox.view.borrow();
        let latest = view.record.as_ref().map(|(_, liveness)| &liveness.store);
        Arc::clone(latest.unwrap_or(&self.first_store))
    }

    /// It asks the store nothing.
    pub fn status(&self) -> MemberStatus {
        let (view, unknown) = (self.mailbox.view.borrow(), Agreement::default());
        let record = view.agreement().unwrap_or(&unknown);
        let is_full = record.outsiders.len() == MOST_OUTSIDERS;
        MemberStatus {
            generation: record.number(),
            size: record.formed.as_ref().map_or(0, |formed| formed.size),
            is_running: record.running().is_some(),
            is_seated: view.place.as_ref().is_some_and(|place| place.is_live()),
            is_orderly: (record.ending_of(record.number())).is_some_and(|end| end.is_orderly),
            finished: record.finished,
            lost: record.lost() as u32,
            stopping: record.stopping,
            silence: (record.silence.clone()).map(|silence| (silence.members, silence.cause)),
            tag: view.tag.clone(),
            sizes: (self.settings.min, self.settings.max.max(record.terms.max)),
            waiting: record.candidates(),
            is_barred: record.is_barred(&self.settings.label),
            outsiders: record.outsiders.clone(),
            unlisted: record.waiting.saturating_sub(MOST_OUTSIDERS as u32) * u32::from(is_full),
            safe_until: self.safe_until(&view),
            has_taken_part: view.record.is_some(),
            came_late: view.came_late == Some(true),
            outcome: view.outcome.clone(),
            out_of_touch: (view.last_contact).map_or(Duration::ZERO, |last| last.elapsed()),
        }
    }

    /// The membership's name.
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// This member's label.
    pub fn label(&self) -> &str {
        &self.settings.label
    }

    /// `None` until this member has taken part.
    pub fn news(&self) -> Option<News> {
        self.news_in(&self.mailbox.view.borrow())
    }

    /// Ends when the news is not the `known` one.
    pub async fn other_news(&self, known: Option<&News>) {
        let other = |view: &View| self.news_in(view).filter(|news| Some(news) != known);
        self.mailbox.until(other).await;
    }

    fn news_in(&self, view: &View) -> Option<News> {
        let record = view.agreement()?;
        let loss = |ending: &Ending| Some((ending.number, ending.loss.as_ref()?.text.clone()));
        Some(News {
            state: record.state.clone(),
            loss: record.ending.as_ref().and_then(loss),
            kept_out: Vec::from_iter(
                record
                    .barred
                    .iter()
                    .filter(|_| record.waiting_barred > 0)
                    .cloned(),
            ),
            is_watcher: record.watcher.as_deref() == self.id(),
            restored: record.restored,
        })
    }

    /// A rank goes to another member a third of a `ttl` after a lapse of its holder's signs of life at the soonest,
    /// or else `rejoin` after its generation has ended.
    fn safe_until(&self, view: &View) -> Option<Instant> {
        let Settings { ttl, rejoin, .. } = *self.settings;
        let (confirmed, (_, liveness)) = (view.confirmed_at?, view.record.as_ref()?);
        // A process that was frozen has yet to notice its lapse.
        let is_current = view.read_at?.elapsed() < ttl * 2 / 3;
        let by_signs = tokio::time::Instant::now() + ttl / 5;
        let by_rejoin = confirmed.checked_add(rejoin - rejoin / 10);
        (is_current && !liveness.has_lapsed_since(confirmed))
            .then(|| by_signs.min(by_rejoin.unwrap_or(by_signs)).into_std())
    }

    /// Reads what rank 0 of the latest generation has added to its seat.
    pub async fn first_note(&self) -> Result<serde_json::Value> {
        let key = self.mailbox.view.borrow().agreement().and_then(|record| {
            let keys = Keys::new(&self.settings.name);
            Some(record.list_keys(&keys, record.formed.as_ref()?).seat(0))
        });
        let seat: Option<Seat> = match key {
            Some(key) => read_json(&*self.store(), &key).await?,
            None => None,
        };
        Ok(seat.map(|seat| seat.note).unwrap_or_default())
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Monitor({:?})", self.settings.name)
    }
}

//! Node 0's part in finding hangs: after an alarm it asks all agents, and tells what it finds.

use std::collections::BTreeMap;
use std::time::Duration;

use store_coord::supervised::Monitor;
use store_core::Result;
use store_core::text::escaped;
use tokio::time::{Instant, sleep};

use super::case::{Case, Decision, LEAST_RENEWAL, LONG_PATIENCE, Look};
use super::exchange::{Exchange, Message, Roster};
use super::finding::{Finding, StallKind};
use super::limits::StallLimits;
use super::observer::TIME_FOR_SITES;
use super::place::Place;
use super::snapshot::{Group, Snapshot};
use super::split::{Sites, Split};
use super::stall::{Details, LastStall, Stall};
use super::waits::Ranks;
use crate::failure::Failure;
use crate::journal::Journal;
use crate::time::{Time, format_span};
use crate::voice::Voice;

pub(crate) struct Judge {
    pub(crate) exchange: Exchange,
    pub(crate) limits: StallLimits,
    pub(crate) attempt: u64,
    pub(crate) nodes: u32,
    pub(crate) world_size: u32,
    pub(crate) monitor: Monitor,
    pub(crate) voice: Voice,
    pub(crate) journal: Journal,
}

/// What has been told of the stall that stands.
#[derive(Default)]
struct Told {
    stall: Option<Stall>,
    /// Only a change in this is logged, and not each new line of a culprit that runs.
    gist: Option<Gist>,
    /// `Some` once it has been looked for.
    split: Option<Option<Split>>,
}

#[derive(PartialEq)]
struct Gist {
    kind: StallKind,
    culprits: Vec<u32>,
    has_places: bool,
    has_split: bool,
}

impl Judge {
    pub(crate) async fn run(self) {
        let Some(mut case) = Case::new(self.limits) else {
            return;
        };
        let (mut told, mut due) = (Told::default(), None::<Instant>);
        loop {
            let left = due.map_or(Duration::MAX, |due| {
                due.saturating_duration_since(Instant::now())
            });
            if !left.is_zero() && matches!(self.exchange.take_alarm(left).await, Ok(false)) {
                continue;
            }
            let asked = Instant::now();
            let next = self
                .look(&mut case, &mut told)
                .await
                .unwrap_or_else(|error| {
                    tracing::debug!("the workers could not be asked: {error}");
                    Some(LEAST_RENEWAL)
                });
            due = next.and_then(|next| asked.checked_add(next));
            sleep(self.limits.tick()).await;
        }
    }

    /// Workers that are being stopped wait for each other too.
    fn is_running(&self) -> bool {
        let status = self.monitor.status();
        status.is_seated && status.generation == self.attempt
    }

    /// Gives the time until the next look, unless that needs an alarm.
    async fn look(&self, case: &mut Case, told: &mut Told) -> Result<Option<Duration>> {
        if !self.is_running() {
            return Ok(None);
        }
        let (at, nodes) = (Time::now(), Vec::from_iter(0..self.nodes));
        let message = Message::Snapshots { limit: case.limit };
        let snapshots = self
            .exchange
            .ask::<Snapshot>(&message, &nodes, case.patience())
            .await?;
        let finding = Finding::among(&Ranks::new(&snapshots.items, self.world_size, case.limit));
        let (decision, next) = case.decide(&Look {
            at,
            stalled_for: finding.as_ref().map(|finding| finding.still),
            stills: snapshots
                .items
                .iter()
                .map(|snapshot| snapshot.still)
                .collect(),
            is_any_waiting: snapshots.items.iter().any(Snapshot::is_waiting),
            have_all_answered: snapshots.are_all,
        });
        match (decision, finding) {
            (Decision::Dismiss { has_gone_on }, _) => {
                self.dismiss(std::mem::take(told), has_gone_on).await?
            }
            (
                Decision::Report {
                    began,
                    ends_attempt,
                },
                Some(finding),
            ) => {
                if told
                    .stall
                    .as_ref()
                    .is_some_and(|stall| stall.began != began)
                {
                    self.dismiss(std::mem::take(told), true).await?;
                }
                let roster = self.exchange.roster(self.nodes).await?;
                let mut asked = finding.ranks_to_inspect();
                asked.retain(|rank| {
                    snapshots
                        .items
                        .iter()
                        .any(|snapshot| snapshot.rank == *rank)
                });
                let places = self.places(&roster, asked).await?;
                let tell = async |told: &mut Told| {
                    let split = told.split.clone().flatten();
                    self.tell(
                        told,
                        &finding,
                        &Details {
                            roster: &roster,
                            places: &places,
                            split: split.as_ref(),
                        },
                        began,
                    )
                    .await
                };
                tell(told).await?;
                // Call sites take PyTorch seconds, so the verdict does not wait for them.
                if let (Some((group, ranks)), None) = (finding.parties(), &told.split) {
                    told.split = Some(self.split(&roster, ranks, group).await?);
                    tell(told).await?;
                }
                if let Some(stall) = told.stall.as_ref().filter(|_| ends_attempt) {
                    self.end_attempt(stall, &finding, &roster);
                }
            }
            _ => {}
        }
        Ok(next)
    }

    async fn places(&self, roster: &Roster, ranks: Vec<u32>) -> Result<BTreeMap<u32, Place>> {
        let nodes = roster.nodes_of(&ranks);
        let message = Message::Places { ranks: Some(ranks) };
        let answers = self
            .exchange
            .ask::<(Place, Vec<u32>)>(&message, &nodes, LONG_PATIENCE)
            .await?;
        let each = answers
            .items
            .iter()
            .flat_map(|(place, ranks)| ranks.iter().map(|rank| (*rank, place.clone())));
        Ok(each.collect())
    }

    async fn split(
        &self,
        roster: &Roster,
        ranks: [u32; 2],
        group: &Group,
    ) -> Result<Option<Split>> {
        let (recorder, group) = (
            group.recorder.clone().unwrap_or_default(),
            group.name.clone(),
        );
        let (message, nodes) = (
            Message::Sites {
                ranks,
                recorder,
                group,
            },
            roster.nodes_of(&ranks),
        );
        let sites = self
            .exchange
            .ask::<Sites>(&message, &nodes, TIME_FOR_SITES)
            .await?
            .items;
        let [one, other] = ranks.map(|rank| sites.iter().find(|sites| sites.rank == rank));
        Ok(one.zip(other).and_then(|both| Split::between(both.into())))
    }

    async fn announce(&self, text: String) -> Result<()> {
        tracing::warn!("{text}");
        self.exchange.send(&Message::News(text)).await.map(drop)
    }

    async fn tell(
        &self,
        told: &mut Told,
        finding: &Finding<'_>,
        details: &Details<'_>,
        began: Time,
    ) -> Result<()> {
        if !self.is_running() {
            return Ok(());
        }
        let stall = told
            .stall
            .insert(Stall::new(finding, details, began, Time::now()));
        self.voice.note(|note| note.stall = Some(stall.clone()));
        self.journal
            .note_stall(self.attempt, stall.for_the_history());
        let gist = Some(Gist {
            kind: finding.kind,
            culprits: finding.culprits.clone(),
            has_places: !details.places.is_empty(),
            has_split: details.split.is_some(),
        });
        if told.gist == gist {
            return Ok(());
        }
        told.gist = gist;
        self.announce(stall.announcement()).await
    }

    async fn dismiss(&self, told: Told, has_gone_on: bool) -> Result<()> {
        let Some(stall) = told.stall.filter(|_| self.is_running()) else {
            return Ok(());
        };
        self.voice.note(|note| note.stall = None);
        if !has_gone_on {
            return Ok(());
        }
        let now = Time::now().max(stall.seen);
        let cleared = LastStall {
            seen: now,
            has_cleared: true,
            ..stall.for_the_history()
        };
        self.journal.note_stall(self.attempt, cleared);
        self.announce(format!(
            "the stall has cleared after {}",
            format_span(stall.length(now))
        ))
        .await
    }

    /// An end that the store hears of only later could hit workers that have long gone on.
    fn end_attempt(&self, stall: &Stall, finding: &Finding<'_>, roster: &Roster) {
        if !self.is_running() || self.monitor.status().out_of_touch > self.monitor.ttl() {
            return;
        }
        let message = format!(
            "no progress for {}: {}",
            format_span(stall.length(stall.seen)),
            stall.summary()
        );
        // Nothing speaks against any one host if the culprits are on several.
        let culprit = finding
            .culprits
            .first()
            .filter(|_| roster.nodes_of(&finding.culprits).len() == 1);
        let node = culprit.and_then(|rank| roster.node_of(*rank));
        let failure = Failure::of_stall(culprit.copied(), node.map(|node| &*node.host), &message);
        self.voice.state(|statement| {
            (statement.attempt, statement.stall) = (
                self.attempt,
                Some((node.map_or(0, |node| node.node), failure)),
            );
        });
        self.voice.abort(&escaped(&message));
    }
}

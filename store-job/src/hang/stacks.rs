//! Where a running job's workers are now.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use store_core::text::counted;
use store_core::{Error, ErrorKind, Result, Store};

use super::exchange::{Exchange, Message, Roster};
use super::place::Place;
use super::stall::named;
use crate::jobs::JobState;
use crate::render::shown;
use crate::report::JobReport;

const PATIENCE: Duration = Duration::from_secs(8);
const PLACES_SHOWN: usize = 16;

/// The places of a job's workers, each with its ranks, the rarest first. It displays as text.
#[derive(Debug)]
pub struct Stacks {
    places: Vec<(Place, Vec<u32>)>,
    roster: Roster,
}

/// Each place once, the rarest first.
pub(crate) fn grouped(places: impl Iterator<Item = (Place, Vec<u32>)>) -> Vec<(Place, Vec<u32>)> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    places.for_each(|(place, ranks)| groups.entry(place).or_default().extend(ranks));
    let mut groups = Vec::from_iter(groups);
    groups
        .iter_mut()
        .for_each(|(_, ranks)| ranks.sort_unstable());
    groups.sort_by_key(|(_, ranks)| (ranks.len(), ranks.first().copied()));
    groups
}

impl Stacks {
    /// Asks the job's agents about one `rank`, or about all.
    pub async fn read(store: &Arc<dyn Store>, id: &str, rank: Option<u32>) -> Result<Self> {
        let report = JobReport::read(store, id).await?;
        let refusal = |why: String| {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("the job \"{}\" {why}", shown(id)),
            )
        };
        let (roster, size) = (Roster::of(&report), report.world_size());
        if report.summary.state != JobState::Running {
            return Err(refusal(format!("runs no attempt: {}", report.headline())));
        }
        let ranks = match rank {
            _ if size == 0 => {
                return Err(refusal(
                    "has no workers that its agents have told of".into(),
                ));
            }
            Some(rank) if rank >= size => {
                return Err(refusal(format!(
                    "has no rank {rank}: its last is {}",
                    size - 1
                )));
            }
            Some(rank) => vec![rank],
            None => Vec::from_iter(0..size),
        };
        let exchange = Exchange::reach(store, &report).await.map_err(|why| {
            Error::new(
                ErrorKind::Unreachable,
                format!(
                    "the agents are asked through node 0, which cannot be reached from here: {why}"
                ),
            )
        })?;
        let message = Message::Places {
            ranks: rank.map(|rank| vec![rank]),
        };
        let mut places: Vec<(Place, Vec<u32>)> = exchange
            .ask(&message, &roster.nodes_of(&ranks), PATIENCE)
            .await?
            .items;
        let heard = BTreeSet::from_iter(places.iter().flat_map(|(_, ranks)| ranks.clone()));
        let unheard = Vec::from_iter(ranks.into_iter().filter(|rank| !heard.contains(rank)));
        places.extend((!unheard.is_empty()).then(|| (Place::unanswered(), unheard)));
        Ok(Self {
            places: grouped(places.into_iter()),
            roster,
        })
    }

    /// As `rankstore stacks --json` shows it.
    pub fn to_json(&self) -> Value {
        let places = self.places.iter().map(|(place, ranks)| {
            let mut hosts = Vec::from_iter(ranks.iter().map(|rank| self.roster.host_of(*rank)));
            hosts.dedup();
            let mut place = json!(place);
            (place["ranks"], place["hosts"]) = (json!(ranks), json!(hosts));
            place
        });
        places.collect()
    }
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The most common place is what the others are read against.
        let left_out = PLACES_SHOWN - 1..self.places.len().saturating_sub(1);
        let mut parts = Vec::new();
        for (at, (place, ranks)) in self.places.iter().enumerate() {
            if !left_out.contains(&at) {
                let each = if ranks.len() == 1 { "" } else { "each of " };
                let (who, hosts) = (named(ranks), self.roster.hosts_of(ranks));
                let frames =
                    String::from_iter(place.stack.iter().map(|frame| format!("\n  {frame}")));
                parts.push(format!(
                    "{each}{who} ({hosts}) {}{}{frames}",
                    place.state.phrase(),
                    place.remarks()
                ));
            } else if at == left_out.start {
                parts.push(format!(
                    "and {}, which --rank and --json show",
                    counted(left_out.len() as u64, "other stack")
                ));
            }
        }
        f.write_str(&parts.join("\n\n"))
    }
}

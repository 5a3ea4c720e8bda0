//! A large job that hangs, for the benchmark.

use std::collections::BTreeMap;
use std::time::Duration;

use super::exchange::{Node, Roster};
use super::finding::Finding;
use super::members::Members;
use super::place::{Frame, Place, ProcessState};
use super::snapshot::{Call, CallState, Group, Progress, Snapshot};
use super::stall::{Details, Stall};
use super::waits::Ranks;
use crate::time::Time;

const PER_NODE: u32 = 8;
const LIMIT: Duration = Duration::from_secs(60);

/// What the agents answer in a job whose nodes are tensor-parallel groups, with data-parallel groups across them.
#[derive(Debug)]
pub struct HungJob {
    answers: Vec<Vec<u8>>,
    roster: Roster,
}

/// Both as the recorder has it, and as the group counts it.
fn progress(name: String, members: Members, entered: u64, is_open: bool) -> [Progress; 2] {
    let call = |number| Call {
        number,
        name: "all_reduce".into(),
        shape: Some("BFloat16 [4096, 8192]".into()),
        state: if is_open && number == entered {
            CallState::Open
        } else {
            CallState::Over
        },
    };
    [Some("nccl2".to_owned()), None].map(|recorder| Progress {
        calls: (entered - 2..=entered)
            .filter(|_| recorder.is_some())
            .map(call)
            .collect(),
        group: Group {
            name: name.clone(),
            recorder,
            members: members.clone(),
        },
        entered,
    })
}

impl HungJob {
    /// The `culprit` keeps its node in a call, and that node keeps all others in the next.
    pub fn new(nodes: u32, culprit: u32) -> Self {
        let snapshot = |rank: u32| {
            let (node, is_culprits) = (rank / PER_NODE, rank / PER_NODE == culprit / PER_NODE);
            let (in_node, across) = (
                Members::strided(node * PER_NODE, 1, PER_NODE),
                Members::strided(rank % PER_NODE, PER_NODE, nodes),
            );
            let groups = [
                progress(
                    "0".into(),
                    Members::strided(0, 1, nodes * PER_NODE),
                    40,
                    false,
                ),
                progress(
                    format!("{}", 9 + node),
                    in_node,
                    4211 - u64::from(rank == culprit),
                    is_culprits && rank != culprit,
                ),
                progress(
                    format!("{}", 1 + rank % PER_NODE),
                    across,
                    300 - u64::from(is_culprits),
                    !is_culprits,
                ),
            ];
            Snapshot {
                rank,
                still: LIMIT,
                state: ProcessState::Sleeping,
                is_read: true,
                groups: groups.concat(),
                transfers: Vec::new(),
            }
        };
        let ranks = |node: u32| (node * PER_NODE, (node + 1) * PER_NODE - 1);
        let answer = |node| {
            serde_json::to_vec(&Vec::from_iter(
                (ranks(node).0..=ranks(node).1).map(snapshot),
            ))
            .unwrap_or_default()
        };
        Self {
            answers: (0..nodes).map(answer).collect(),
            roster: Roster(
                (0..nodes)
                    .map(|node| Node {
                        node,
                        host: format!("node-{node}"),
                        ranks: ranks(node),
                    })
                    .collect(),
            ),
        }
    }

    /// Reads the answers as node 0 does, and gives its verdict.
    pub fn verdict(&self) -> Option<String> {
        let answers = self
            .answers
            .iter()
            .filter_map(|answer| serde_json::from_slice::<Vec<Snapshot>>(answer).ok());
        let snapshots = Vec::from_iter(answers.flatten());
        let finding = Finding::among(&Ranks::new(&snapshots, snapshots.len() as u32, LIMIT))?;
        let frame = |line| Frame {
            file: "/job/data.py".into(),
            line,
            function: "__getitem__".into(),
        };
        let place = Place {
            state: ProcessState::Sleeping,
            stack: (88..120).map(frame).collect(),
            ..Place::default()
        };
        let places = BTreeMap::from_iter(
            finding
                .ranks_to_inspect()
                .into_iter()
                .map(|rank| (rank, place.clone())),
        );
        let details = Details {
            roster: &self.roster,
            places: &places,
            split: None,
        };
        Some(Stall::new(&finding, &details, Time(0), Time(0)).to_string())
    }
}

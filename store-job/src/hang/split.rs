//! Finds the call at which two ranks' paths split. A rank that skips one of two equal calls hangs only later.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::place::{Frame, own_frames};

/// Where one rank called a group's collectives.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sites {
    #[serde(default)]
    pub(crate) rank: u32,
    pub(crate) stacks: Vec<Vec<Frame>>,
    /// For each call's number, the index of its stack.
    pub(crate) calls: BTreeMap<u64, usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Split {
    pub(crate) number: u64,
    /// Whether it is the first call that both still know, and not the group's first.
    pub(crate) may_be_earlier: bool,
    pub(crate) lines: [(u32, Frame); 2],
}

impl Split {
    pub(crate) fn between(both: [&Sites; 2]) -> Option<Self> {
        let own = both.map(|sites| {
            Vec::from_iter(
                sites
                    .stacks
                    .iter()
                    .map(|stack| Vec::from_iter(own_frames(stack))),
            )
        });
        let used = [0, 1].map(|side| {
            HashSet::<_>::from_iter(
                both[side]
                    .calls
                    .values()
                    .filter_map(|at| own[side].get(*at)),
            )
        });
        let stack = |side: usize, number| own[side].get(*both[side].calls.get(number)?);
        let mut common = (both[0].calls.keys())
            .filter_map(|number| Some((*number, stack(0, number)?, stack(1, number)?)))
            .peekable();
        let oldest = common.peek()?.0;
        // Lines that only one of them ever runs, as in `if rank == 0` and its `else`, belong together.
        let (number, one, other) = common.find(|(_, one, other)| {
            one != other && (used[1].contains(one) || used[0].contains(other))
        })?;
        let (one, other) = one.iter().zip(other).find(|(one, other)| one != other)?;
        Some(Self {
            number,
            may_be_earlier: number == oldest && oldest > 1,
            lines: [
                (both[0].rank, (*one).clone()),
                (both[1].rank, (*other).clone()),
            ],
        })
    }
}

//! What an agent can ask of its workers, and what their probes answer.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::Deserialize;
use store_core::Bytes;

use super::place::{Frame, Place, ProcessState};

/// One agent's workers, by their ranks. A call that waits may do so for ever, and is then dropped.
#[async_trait]
pub trait Workers: Send + Sync {
    /// Their ranks, in order.
    fn ranks(&self) -> Vec<u32>;

    /// Whether the worker's probe has ever connected.
    fn has_probe(&self, rank: u32) -> bool;

    /// Asks the probe's Python thread. `None` means that there is none.
    async fn ask(&self, rank: u32, question: String) -> Option<Bytes>;

    /// Has the probe dump a flight recorder without the GIL.
    async fn dump(&self, rank: u32, recorder: &str) -> Option<Bytes>;

    /// The state of its process.
    fn state(&self, rank: u32) -> ProcessState;

    /// The bytes that it has written, unless it waits for a disk, or has a child that may be saving for it.
    async fn written_at_rest(&self, rank: u32) -> Option<u64>;

    /// Reads where it is from outside.
    async fn inspect(&self, rank: u32) -> Place;

    /// The same for a worker of a `DataLoader`, unless that only waits for work.
    async fn inspect_loader_worker(&self, pid: i32) -> Option<Place>;

    /// Whether it has a connection to the server where the workers meet, if that can be told.
    async fn has_connected(&self, rank: u32) -> Option<bool>;
}

/// All that is asked at rest. It changes with each collective, and as the worker begins to make a group.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct Counts {
    pub(crate) made: u64,
    /// By group. gloo counts sends and receives too.
    pub(crate) entered: BTreeMap<String, Option<u64>>,
}

impl Counts {
    /// A worker that gives up and destroys its groups has made no progress.
    pub(crate) fn has_advanced_from(&self, earlier: &Self) -> bool {
        let is_new = |(group, count)| earlier.entered.get(group) != Some(count);
        self.made > earlier.made || self.entered.iter().any(is_new)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Groups {
    /// By group, in the group's own order.
    pub(crate) ranks: BTreeMap<String, Vec<u32>>,
    /// The flight recorders that can be read.
    pub(crate) recorders: Vec<String>,
}

/// What the stack of the worker's main thread shows.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Position {
    pub(crate) stack: Vec<Frame>,
    pub(crate) call: Option<BlockingCall>,
    /// Whether it is where it could be waiting for a collective, as in `backward` or `wait`.
    pub(crate) may_wait: bool,
    /// Whether its line calls a `wait`.
    pub(crate) calls_wait: bool,
    /// Whether another thread is doing something, as one that saves in the background is.
    pub(crate) has_busy_thread: bool,
    /// The number and the process of the `DataLoader` worker whose batch it waits for.
    pub(crate) loader_worker: Option<(u32, i32)>,
}

/// A call of `torch.distributed` that has not returned.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct BlockingCall {
    pub(crate) name: String,
    pub(crate) group: String,
    /// Whether it makes the group, and of which ranks unless it is of all.
    pub(crate) is_making: bool,
    pub(crate) ranks: Option<Vec<u32>>,
    /// The other end of a send or a receive.
    pub(crate) peer: Option<u32>,
    /// NCCL does not count sends and receives.
    pub(crate) has_nccl: bool,
}

impl BlockingCall {
    pub(crate) fn is_transfer(&self) -> bool {
        matches!(&*self.name, "send" | "recv" | "isend" | "irecv")
    }
}

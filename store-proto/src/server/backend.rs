//! What the service asks of the store beneath it.

use std::any::Any;
use std::time::Duration;

use bytes::Bytes;

use crate::{Caller, Fields, Lookup, Refused, Reply, Table, Waits, WireCommand};

/// Who sent a command. The two protocols mean slightly different things by some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A client of PyTorch's protocol. For it, a queue with an item is as good as a key.
    Stock,
    /// A client of the native protocol.
    Native,
    /// A client of the native protocol, which waits for an item.
    Taker,
}

/// A command, with all that is known about it.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    /// What is asked.
    pub command: WireCommand<'a>,
    /// Who gets the reply.
    pub caller: Caller,
    /// The caller's protocol.
    pub origin: Origin,
    /// It tells this call from every other, also from an earlier one of the same caller.
    pub serial: u64,
    /// The time since any fixed moment.
    pub now: Duration,
}

/// What a backend has made of a call.
#[allow(missing_debug_implementations)] // It holds a closure.
pub enum Execution<'a> {
    /// The reply is here.
    Answered(Reply<Lookup<'a, Fields<'a>>>),
    /// The backend has parked it in the table of waits, and will release it there.
    Parked,
    /// The backend is at work on it, and will report [`Progress`]. The function calls that work off.
    Started(Box<dyn FnOnce() + Send>),
}

/// News of a call that was [started](Execution::Started).
#[derive(Debug)]
pub struct Progress {
    /// As in the call.
    pub caller: Caller,
    /// As in the call.
    pub serial: u64,
    /// What has happened.
    pub step: Step,
    /// The service keeps this until the client has read most of its replies.
    pub permit: Option<Box<dyn Any + Send>>,
}

/// What has happened to a call that was started.
#[derive(Debug)]
pub enum Step {
    /// It waits for others, so it no longer counts as work, and a stock client's next requests are read.
    Waiting,
    /// Some of a stock client's values. More follow.
    Part(Reply),
    /// Its end.
    Last(Result<Reply, Refused>),
}

/// The store beneath a [`Service`](super::Service).
pub trait Backend: Send {
    /// Carries out a call, or begins to. `waits` and `removed` are as for [`Table::apply`].
    fn execute<'a>(
        &'a mut self,
        call: &Call<'a>,
        waits: &mut Waits,
        removed: &mut Vec<Bytes>,
    ) -> Result<Execution<'a>, Refused>;

    /// Does what is due, and says when more will be.
    fn tick(&mut self, now: Duration, waits: &mut Waits) -> Option<Duration>;

    /// The service has a new limit on memory.
    fn set_max_memory(&mut self, max_memory: usize);

    /// The memory of the values that it stores, or that its replies keep alive.
    fn bytes(&self) -> usize;

    /// The data, if they are in this process.
    fn table(&self) -> Option<&Table>;
}

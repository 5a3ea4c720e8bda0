//! The rules of `docs/contract.md`, in its order.

use std::fmt;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Literal = 1,
    Linearizable,
    Add,
    CompareSet,
    Wait,
    Deadline,
    Sharing,
    AtMostOnce,
    Queue,
    Limits,
    Close,
    Capabilities,
    Lease,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = match self {
            Self::Literal => "keys are taken literally, and values are any bytes",
            Self::Linearizable => "operations on one key are linearizable",
            Self::Add => "add keeps decimal text, over all of i64",
            Self::CompareSet => "compare_set writes only on a match",
            Self::Wait => "a wait ends once all its keys exist",
            Self::Deadline => "every call has a deadline",
            Self::Sharing => "a call that waits, is dropped or is not polled holds up no other",
            Self::AtMostOnce => "a handle reconnects, and nothing is applied twice",
            Self::Queue => "a queue gives each item to at most one taker, in order",
            Self::Limits => "a call works up to the limits, and fails alone past them",
            Self::Close => "after close, pending and later calls fail as closed",
            Self::Capabilities => "a capability that is handed out works",
            Self::Lease => "a lease has one holder, and lasts as long as that renews it",
        };
        write!(f, "rule {} of the contract: {words}", *self as u8)
    }
}

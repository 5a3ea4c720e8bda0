//! A store as a state machine: commands go in, and replies and events come out. It knows no
//! protocol, holds no waker and reads no clock, so `hash://` and the TCP server both run on it.

mod command;
mod inspection;
mod leases;
mod name;
mod parked;
mod rules;
mod state;
mod table;
mod waiters;
mod writes;

pub use command::{
    Caller, Command, Event, LeaseCommand, LeaseDigest, List, ListedLease, Page, Refusal, Reply,
};
pub use inspection::{OpenBarrier, Waiting};
pub use rules::{Rules, token_floor};
pub use state::{Machine, Values};

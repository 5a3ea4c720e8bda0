//! PyTorch's protocol. A wait takes a connection from the [`pool`], because a server answers requests
//! behind a WAIT out of turn.

mod barrier;
mod batch;
mod calls;
mod driver;
mod handle;
mod operations;
mod parking;
mod pool;
mod queues;
mod reads;
mod replies;
mod waits;

pub(super) mod handshake;
pub(super) mod probe;

pub(super) use driver::C10dDriver;
#[cfg(any(test, fuzzing))]
pub(super) use replies::check_replies;

//! PyTorch's protocol. A wait takes a connection from the [`pool`], because a server answers requests
//! behind a WAIT out of turn.

mod calls;
mod channel;
mod driver;
mod pool;
mod waits;

pub(super) use driver::C10dDriver;

//! Finds out what a PyTorch server can do, and writes that down for the clients that follow.

use std::io;
use std::net::SocketAddr;

use super::credentials::Credentials;
use super::handshake::{connect, exchange, parse_hello};
use super::socket::Socket;
use store_proto::c10d::Batch;
use store_proto::c10d::Opcode;
use store_proto::{Dialect, HELLO_KEY, Hello, OpcodeSet, WireLimits};

const ABSENT_KEY: &[u8] = b"rankstore/absent";
const BARRIER_KEY: &[u8] = b"rankstore/probe";

/// Gives the hello that the server holds afterwards, which another client may have written first.
pub(super) async fn describe(
    main: &mut Socket,
    address: SocketAddr,
    credentials: &Credentials,
) -> io::Result<Hello> {
    let mut prober = Prober {
        address,
        credentials,
        spare: None,
    };
    let mut opcodes = OpcodeSet::BASE;
    if prober.answers(Batch::ping).await? {
        opcodes.insert(Opcode::Ping);
    }
    if prober.answers(Batch::list_keys).await? {
        opcodes.insert(Opcode::ListKeys);
    }
    let pass_barrier = |batch: &mut Batch| {
        batch.barrier(BARRIER_KEY, 0);
        batch.delete_key(BARRIER_KEY);
    };
    if prober.answers(pass_barrier).await? {
        opcodes.insert(Opcode::Barrier);
    }
    if prober.answers(|batch| batch.queue_len(ABSENT_KEY)).await? {
        for opcode in [Opcode::QueuePush, Opcode::QueuePop, Opcode::QueueLen] {
            opcodes.insert(opcode);
        }
    }
    let (dialect, limits) = match prober.answers(|batch| batch.get(ABSENT_KEY)).await? {
        true => (Dialect::Libuv, WireLimits::PYTORCH),
        false => (Dialect::Legacy, WireLimits::NONE),
    };
    let hello = Hello {
        epoch: store_core::backend::unique_number(),
        dialect,
        opcodes,
        limits,
        native: 0,
    };

    // This goes over the connection that was open all along, so a server that was down or replaced
    // during the probes is not described by them.
    let mut batch = Batch::default();
    batch.compare_set(HELLO_KEY, b"", hello.to_string().as_bytes());
    parse_hello(&exchange(main, &batch).await?.values.concat())
}

struct Prober<'a> {
    credentials: &'a Credentials,
    address: SocketAddr,
    spare: Option<Socket>,
}

impl Prober<'_> {
    /// A server says no by hanging up. So may the network, which is why it takes two to count.
    async fn answers(&mut self, request: impl Fn(&mut Batch)) -> io::Result<bool> {
        let mut batch = Batch::default();
        request(&mut batch);
        for _ in 0..2 {
            let mut stream = match self.spare.take() {
                Some(stream) => stream,
                None => connect(self.address, self.credentials).await?.0,
            };
            if exchange(&mut stream, &batch).await.is_ok() {
                self.spare = Some(stream);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

//! Moves bytes between a socket and its [`Gate`], and finds the connection's tenant.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use store_core::backend::Deadline;
use store_proto::handshake::{Gate, Purpose, Verdict};
use store_proto::server::Dropped;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connection::Stream;
use crate::server::state::ServerState;
use crate::server::tenant::Tenant;
use crate::token::nonce;

/// A connection that is to be served.
pub(super) struct Passed {
    pub(super) tenant: Arc<Tenant>,
    /// What has been read of it.
    pub(super) requests: Vec<u8>,
    /// What it is still owed.
    pub(super) output: Vec<u8>,
}

/// Nothing is awaited once the tenant is known, so its token cannot be revoked in between.
pub(super) async fn pass(
    stream: &mut impl Stream,
    (peer, needs_token): (IpAddr, bool),
    server: &ServerState,
    deadline: &Deadline,
) -> Result<Passed, Dropped> {
    let settings = &server.settings;
    let mut gate = match needs_token {
        true => Gate::new(nonce()?),
        // Workers may have a token that is meant for the job's store.
        false => Gate::for_admitted(nonce()?, settings.admits_machines),
    };
    let mut output = Vec::new();
    let judged = deadline.run(judge(stream, &mut gate, server, &mut output));
    let verdict = match judged.await {
        Some(verdict) => verdict?,
        None if gate.admits_silence() => Verdict::Admitted,
        None => return Err(Dropped::SlowHandshake(settings.handshake_timeout)),
    };
    let tenant = match verdict {
        Verdict::Proved(tenant, purpose) => {
            if purpose == Purpose::AdmitAddress && settings.admits_machines {
                server.directory.lock().machines.insert(peer);
            }
            Ok(tenant)
        }
        Verdict::Admitted => (server.directory.lock().default.clone()).ok_or(Dropped::NoToken),
        _ if settings.admits_machines => Err(Dropped::Outsider(peer)),
        Verdict::NoToken => Err(Dropped::NoToken),
        Verdict::WrongToken => Err(Dropped::WrongToken),
    };
    if tenant.is_err() {
        deadline.run(send(stream, &mut output)).await;
    }
    Ok(Passed {
        tenant: tenant?,
        requests: gate.requests().to_vec(),
        output,
    })
}

async fn judge(
    stream: &mut impl Stream,
    gate: &mut Gate,
    server: &ServerState,
    output: &mut Vec<u8>,
) -> Result<Verdict<Arc<Tenant>>, Dropped> {
    loop {
        let len = match stream.read(gate.unfilled()).await? {
            // A health check that only connects is nothing to log.
            0 => return Err(Dropped::Unneeded),
            len => len,
        };
        if let Some(verdict) = gate.advance(len, &server.directory.lock().keyring, output) {
            return Ok(verdict);
        }
        send(stream, output).await?;
    }
}

async fn send(stream: &mut impl Stream, output: &mut Vec<u8>) -> io::Result<()> {
    stream.write_all(&std::mem::take(output)).await?;
    stream.flush().await
}

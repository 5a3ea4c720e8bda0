//! Sends one call of `store.lua` to one server.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use redis::{Cmd, RedisError, RedisResult, Script, Value};
use store_core::{Endpoint, ErrorKind, Result};

use crate::connection::Connection;
use crate::failure::{classify, code, is_refusal, outage, unexpected_reply};
use crate::history::{LastSeen, Position};
use crate::routes::Routes;

const SOURCE: &str = concat!(include_str!("leases.lua"), include_str!("store.lua"));
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// WAIT holds up the whole connection, so it is short, and the request is repeated instead.
const REPLICA_WAIT_MS: u32 = 250;

pub(crate) struct Invocation<'a> {
    pub(crate) keys: Vec<String>,
    /// The first arguments of every operation, which are the same for any server.
    pub(crate) header: [String; 6],
    pub(crate) arguments: &'a [&'a [u8]],
    pub(crate) last_seen: &'a LastSeen,
    /// How many replicas must have it before it counts as done.
    pub(crate) replicas: u16,
    /// Whether a copy was sent that has not certainly been refused.
    pub(crate) may_have_run: AtomicBool,
    /// Whether a copy was sent that may still be on its way.
    pub(crate) has_copy_in_flight: AtomicBool,
}

impl Invocation<'_> {
    /// Follows a redirection to where the slot is being moved.
    pub(crate) async fn send(&self, routes: &Routes, master: &Endpoint) -> Result<Value> {
        match self.send_to(routes, master, false).await? {
            Err(cause) if cause.code() == Some("ASK") => {
                let (host, port) = cause
                    .redirect_node()
                    .and_then(|(node, _)| node.rsplit_once(':'))
                    .ok_or_else(unexpected_reply)?;
                let target = Endpoint::new(
                    if host.is_empty() { master.host() } else { host },
                    port.parse().map_err(|_| unexpected_reply())?,
                );
                match self.send_to(routes, &target, true).await {
                    // A new node's host name is not known until it has a slot.
                    Err(error) if error.kind() == ErrorKind::CredentialsRefused => {
                        Err(outage(&target, error))
                    }
                    sent => sent?.map_err(|cause| classify(&target, &cause)),
                }
            }
            reply => reply.map_err(|cause| classify(master, &cause)),
        }
    }

    /// The inner error is the server's reply.
    pub(crate) async fn send_to(
        &self,
        routes: &Routes,
        address: &Endpoint,
        is_asking: bool,
    ) -> Result<RedisResult<Value>> {
        let connection = routes.connection(address, self.replicas > 0).await?;
        let was_in_doubt = self.may_have_run.swap(true, Ordering::Relaxed);
        let had_copy_in_flight = self.has_copy_in_flight.swap(true, Ordering::Relaxed);
        let mut exchanged =
            (self.exchange(&connection, "EVALSHA", SCRIPT.get_hash(), is_asking)).await;
        if matches!(&exchanged, Ok((Value::ServerError(error), _)) if error.code() == "NOSCRIPT") {
            exchanged = self.exchange(&connection, "EVAL", SOURCE, is_asking).await;
        }
        let (reply, copies) = exchanged.map_err(|cause| {
            routes.discard(address, &connection);
            classify(address, &cause)
        })?;
        self.has_copy_in_flight
            .store(had_copy_in_flight, Ordering::Relaxed);
        if let Value::ServerError(error) = reply {
            let error = RedisError::from(error);
            if is_refusal(&error) {
                self.may_have_run.store(was_in_doubt, Ordering::Relaxed);
            }
            if code(&error) == Some("READONLY") {
                // The name may lead to the new master by now.
                routes.discard(address, &connection);
            }
            return Ok(Err(error));
        }
        let (reply, position) = split_reply(reply).ok_or_else(unexpected_reply)?;
        self.last_seen.record(&connection.server, position);
        match copies {
            Some(Value::ServerError(error)) => Ok(Err(error.into())),
            Some(Value::Int(copies)) if copies < self.replicas.into() => {
                let cause = format!("only {copies} of {} replicas have the write", self.replicas);
                Err(outage(address, cause))
            }
            _ => Ok(Ok(reply)),
        }
    }

    /// Gives the replies to the script and to WAIT.
    async fn exchange(
        &self,
        connection: &Connection,
        command: &str,
        script: &str,
        is_asking: bool,
    ) -> RedisResult<(Value, Option<Value>)> {
        let mut pipeline = redis::pipe();
        if is_asking {
            pipeline.cmd("ASKING");
        }
        let mut call = Cmd::new();
        call.arg(command).arg(script).arg(self.keys.len());
        call.arg(&self.keys).arg(&self.header[..]);
        let required = self.last_seen.required_of(&connection.server);
        call.arg(&connection.server.run_id)
            .arg(required.run_id)
            .arg(required.number);
        for argument in self.arguments {
            call.arg(argument);
        }
        pipeline.add_command(call);
        if self.replicas > 0 {
            pipeline.cmd("WAIT").arg(self.replicas).arg(REPLICA_WAIT_MS);
        }
        let mut replies = connection
            .pipeline(&pipeline)
            .await?
            .into_iter()
            .skip(is_asking.into());
        Ok((replies.next().unwrap_or(Value::Nil), replies.next()))
    }
}

/// The operation's own reply, and the shard's newest write.
fn split_reply(reply: Value) -> Option<(Value, Position)> {
    let [reply, run_id, number] = reply.into_sequence().ok()?.try_into().ok()?;
    let position = Position {
        run_id: redis::from_redis_value(run_id).ok()?,
        number: redis::from_redis_value(number).ok()?,
    };
    Some((reply, position))
}

//! Sends one call of `store.lua` to one server.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{Cmd, RedisError, RedisResult, Script, Value};
use store_core::backend::Deadline;
use store_core::{Endpoint, ErrorKind, Result};

use crate::connection::RedisConnection;
use crate::eviction;
use crate::failure::{classify, code, is_refusal, outage, unexpected_reply};
use crate::history::{LastSeen, Position};
use crate::quorum;
use crate::replication::ReplicationCheck;
use crate::routes::Routes;
use crate::server_info::ServerInfo;
use crate::settings::Topology;
use crate::verdict::Verdict;

const SOURCE: &str = concat!(
    include_str!("deadlines.lua"),
    include_str!("takers.lua"),
    include_str!("leases.lua"),
    include_str!("store.lua")
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// How long a read is held up to learn whether its master was replaced.
const READERS_PATIENCE: Duration = Duration::from_millis(500);

pub(crate) struct Invocation<'a> {
    pub(crate) keys: Vec<String>,
    /// The first arguments of every operation, which are the same for any server.
    pub(crate) header: [String; 6],
    pub(crate) arguments: &'a [&'a [u8]],
    pub(crate) last_seen: &'a LastSeen,
    /// What shows a loss where the server does not name its run, so that the history cannot.
    pub(crate) required_receipt: u64,
    /// Whether the call leaves a receipt, and is part of the history.
    pub(crate) is_own_write: bool,
    /// Whether the replicas must have the call's write before it counts as done.
    pub(crate) awaits_replicas: bool,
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
        loop {
            let check = ReplicationCheck {
                discovery: Arc::clone(&routes.discovery),
                address: address.clone(),
                connection: routes.connection(address).await?,
            };
            let connection = Arc::clone(&check.connection);
            let asks_for_news = connection.is_turn_to_ask();
            let running = self.run(routes, &check, is_asking, asks_for_news);
            let (reply, position) = match running.await? {
                Ok(reply) => split_reply(reply).ok_or_else(unexpected_reply)?,
                Err(refusal) => return Ok(Err(refusal)),
            };
            self.last_seen.record(&connection.server, position.clone());
            let settings = &routes.discovery.settings;
            let verdict = match (settings.replicas, &settings.topology) {
                (Some(0), _) => Ok(Verdict::Safe),
                _ if self.awaits_replicas => check.verdict().await,
                // Sentinels leave an old master its role for long, so readers look now and then.
                (None, Topology::Sentinel { .. }) if asks_for_news => {
                    let checking = Deadline::after(READERS_PATIENCE).run(check.verdict());
                    checking.await.unwrap_or(Ok(Verdict::Doubtful))
                }
                _ => Ok(Verdict::Safe),
            };
            if connection.is_lost()
                || matches!(verdict, Ok(Verdict::Redial | Verdict::SafeUntilRedial))
            {
                routes.discard(address, &connection);
            }
            match verdict? {
                Verdict::Redial => continue,
                Verdict::Doubtful if self.awaits_replicas => {
                    let cause = "no replica has the write, and too few sentinels or nodes \
                                 answer to tell that this is still the master";
                    return Err(outage(address, cause));
                }
                _ => {}
            }
            if self.is_own_write
                && matches!(&reply, Value::BulkString(text) if text.starts_with(b"+"))
            {
                self.last_seen.record_own(position);
            }
            return Ok(Ok(reply));
        }
    }

    /// Runs the script once. The inner error is the server's reply.
    async fn run(
        &self,
        routes: &Routes,
        ReplicationCheck {
            discovery,
            address,
            connection,
        }: &ReplicationCheck,
        is_asking: bool,
        asks_for_news: bool,
    ) -> Result<RedisResult<Value>> {
        let was_in_doubt = self.may_have_run.swap(true, Ordering::Relaxed);
        let had_copy_in_flight = self.has_copy_in_flight.swap(true, Ordering::Relaxed);
        let exchange =
            |command, script| self.exchange(connection, command, script, is_asking, asks_for_news);
        let mut exchanged = exchange("EVALSHA", SCRIPT.get_hash()).await;
        if matches!(&exchanged, Ok((Value::ServerError(error), _)) if error.code() == "NOSCRIPT") {
            exchanged = exchange("EVAL", SOURCE).await;
        }
        let (reply, news) = exchanged.map_err(|cause| {
            routes.discard(address, connection);
            classify(address, &cause)
        })?;
        self.has_copy_in_flight
            .store(had_copy_in_flight, Ordering::Relaxed);
        connection.record(&news);
        if eviction::check(&news, discovery.settings.ttl.is_some()).is_err() {
            // The next request is refused as it connects, before it has done anything.
            routes.discard(address, connection);
        }
        let Value::ServerError(error) = reply else {
            return Ok(Ok(reply));
        };
        let error = RedisError::from(error);
        if is_refusal(&error) {
            self.may_have_run.store(was_in_doubt, Ordering::Relaxed);
        }
        match code(&error) {
            // The name may lead to the new master by now.
            Some("READONLY") => routes.discard(address, connection),
            // A sentinel that is behind can send us back to the old master.
            Some("RESET" | "ROLLBACK") => _ = quorum::confirms_master(discovery, address).await?,
            _ => {}
        }
        Ok(Err(error))
    }

    /// Gives the script's reply, and any news of the server.
    async fn exchange(
        &self,
        connection: &RedisConnection,
        command: &str,
        script: &str,
        is_asking: bool,
        asks_for_news: bool,
    ) -> RedisResult<(Value, ServerInfo)> {
        let mut pipeline = redis::pipe();
        if is_asking {
            pipeline.cmd("ASKING");
        }
        let mut call = Cmd::new();
        call.arg(command).arg(script).arg(self.keys.len());
        call.arg(&self.keys).arg(&self.header[..]);
        let mut required = self.last_seen.required_of(&connection.server);
        if connection.server.run_id.is_empty() {
            required.number = self.required_receipt;
        }
        call.arg(&connection.server.run_id)
            .arg(required.run_id)
            .arg(required.number);
        for argument in self.arguments {
            call.arg(argument);
        }
        pipeline.add_command(call);
        if asks_for_news {
            ServerInfo::ask(&mut pipeline, &["replication", "memory"]);
        }
        let mut replies = connection
            .pipeline(&pipeline)
            .await?
            .into_iter()
            .skip(is_asking.into());
        Ok((
            replies.next().unwrap_or(Value::Nil),
            ServerInfo::from_replies(replies),
        ))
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

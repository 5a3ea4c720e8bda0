//! Holds a write's answer back until a failover cannot lose the write.
//!
//! A promoted replica leaves its master, which keeps its role for a while, and its other replicas too.
//! So a write waits for every replica that keeps up. When one drops out, the master must be shown to be
//! the master still.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use store_core::{Endpoint, Error, ErrorKind, Result};

use crate::connection::RedisConnection;
use crate::discovery::Discovery;
use crate::failure::{classify, outage};
use crate::quorum;
use crate::replicas::{Replicas, Shortage};
use crate::settings::Topology;
use crate::verdict::Verdict;

/// `WAIT` holds up the whole connection, so it is short, and is repeated instead.
const WAIT_MS: u32 = 250;
/// How soon a replica that is attached but did not keep up is waited for again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Without `INFO`, only a `WAIT` that runs out counts the replicas. So that is brief and rare.
const PROBE_MS: u32 = 20;
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a replica that drops out has to catch up, and a failover to show. Leases of 6 s outlast it.
const GRACE: Duration = Duration::from_secs(3);
/// How long a master is believed while it lacks a replica.
const TRUST: Duration = Duration::from_secs(5);
/// A replica that has been away for this long was not promoted.
const LONGEST_DOUBT: Duration = Duration::from_secs(60);

/// One check of the writes that a connection has made so far.
#[derive(Clone)]
pub(crate) struct ReplicationCheck {
    pub(crate) discovery: Arc<Discovery>,
    pub(crate) address: Endpoint,
    pub(crate) connection: Arc<RedisConnection>,
}

impl ReplicationCheck {
    pub(crate) async fn verdict(self) -> Result<Verdict> {
        self.connection
            .checks
            .join(|| self.clone().run().boxed())
            .await
    }

    async fn run(self) -> Result<Verdict> {
        if let Some(wanted) = self.discovery.settings.replicas {
            let copies = self.wait(wanted, WAIT_MS).await?;
            let cause = || format!("only {copies} of {wanted} replicas have the write");
            return match copies < wanted {
                true => Err(outage(&self.address, cause())),
                false => Ok(Verdict::Safe),
            };
        }
        let known = self.await_replicas().await?;
        if let Some(shortage) = known.shortage
            && self.is_made_up(shortage).await?
        {
            return Ok(Verdict::Safe);
        }
        match (&self.discovery.settings.topology, known.shortage) {
            (Topology::Single, Some(shortage)) => Ok(self.follow_address(shortage)),
            (Topology::Single | Topology::Cluster, None) => Ok(Verdict::Safe),
            _ => self.ask_others(known).await,
        }
    }

    fn update(&self, change: impl FnOnce(&mut Replicas)) -> Replicas {
        let master = (self.address.clone(), self.connection.server.run_id.clone());
        let attached = self.connection.replicas().unwrap_or(0);
        self.discovery.replicas.update(master, attached, change)
    }

    async fn await_replicas(&self) -> Result<Replicas> {
        let known = self.update(|_| {});
        let is_settled = (known.settled_until).is_some_and(|end| Instant::now() < end);
        let (attached, pause) = match (self.connection.replicas(), known.settled_until) {
            _ if is_settled => (0, None),
            (Some(attached), _) => (attached, None),
            (None, None) => (self.wait(u16::MAX, WAIT_MS).await?, Some(PROBE_INTERVAL)),
            (None, Some(_)) => (self.wait(u16::MAX, PROBE_MS).await?, Some(PROBE_INTERVAL)),
        };
        let wanted = attached.max(known.confirming);
        let confirming = self.wait(wanted, WAIT_MS).await?;
        let pause = pause.or((confirming < wanted).then_some(RETRY_INTERVAL));
        Ok(self.update(|known| {
            let now = Instant::now();
            known.record(confirming, now);
            known.settled_until = pause.map(|pause| now + pause).or(known.settled_until);
        }))
    }

    /// Waits out what is left of the [`GRACE`], unless the replica is back before.
    async fn is_made_up(&self, shortage: Shortage) -> Result<bool> {
        let is_in_grace = || shortage.since.elapsed() < GRACE;
        if is_in_grace() {
            quorum::confirms_master(&self.discovery, &self.address).await?;
        }
        while is_in_grace() {
            let confirming = self.wait(shortage.of, WAIT_MS).await?;
            if confirming >= shortage.of {
                self.update(|known| known.record(confirming, Instant::now()));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// With nobody to ask, the master is whoever answers at the address after the [`GRACE`].
    fn follow_address(&self, shortage: Shortage) -> Verdict {
        let opened = self.connection.opened;
        if opened < shortage.since + GRACE {
            return Verdict::Redial;
        }
        self.forget_old_shortage(opened);
        match opened.elapsed() < TRUST {
            true => Verdict::Safe,
            false => Verdict::SafeUntilRedial,
        }
    }

    /// Sentinels are also asked of a master that is new to us, or alone. It may have lost its
    /// replica before we came.
    async fn ask_others(&self, known: Replicas) -> Result<Verdict> {
        let since = known.shortage.map(|shortage| shortage.since);
        let is_whole = since.is_none() && known.confirming > 0;
        let backed = *self.connection.confirmed_as_master.lock();
        if backed > since && (is_whole || backed.is_some_and(|at| at.elapsed() < TRUST)) {
            return Ok(Verdict::Safe);
        }
        let asked = Instant::now();
        if !quorum::confirms_master(&self.discovery, &self.address).await? && known.confirming == 0
        {
            return Ok(Verdict::Doubtful);
        }
        *self.connection.confirmed_as_master.lock() = Some(asked);
        self.forget_old_shortage(asked);
        Ok(Verdict::Safe)
    }

    fn forget_old_shortage(&self, backed: Instant) {
        let is_old = |shortage: &mut Shortage| backed > shortage.since + LONGEST_DOUBT;
        self.update(|known| _ = known.shortage.take_if(is_old));
    }

    /// How many replicas have the connection's writes, once `wanted` do or the time is over.
    async fn wait(&self, wanted: u16, milliseconds: u32) -> Result<u16> {
        if wanted == 0 {
            return Ok(0);
        }
        let mut wait = redis::cmd("WAIT");
        let waiting = self.connection.query(wait.arg(wanted).arg(milliseconds));
        waiting.await.map_err(|cause| {
            let error = classify(&self.address, &cause);
            if error.kind() != ErrorKind::Unreachable {
                let message = "cannot wait for replicas; allow WAIT, or write replicas=0";
                return Error::new(error.kind(), message).with_source(error);
            }
            // If the server has become a replica, its name may lead to the new master by now.
            if cause.code() != Some("BUSY") {
                self.connection.abort();
            }
            error
        })
    }
}

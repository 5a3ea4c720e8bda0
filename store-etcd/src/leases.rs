//! A client as a source of leases. Each is a key on an etcd lease, whose id is the holder's number. Its
//! token follows from the revision at which it was put.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use prost::Message;
use store_core::backend::{Deadline, LeaseClaim, LeaseSource};
use store_core::{Error, ErrorKind, Leases, Result, async_trait};
use tokio::sync::oneshot;
use tonic::Status;

use crate::client::{Client, TXN};
use crate::members::{MemberConnection, Members};
use crate::messages::{
    Compare, Ignored, KeyValue, LeaseGrant, LeaseId, LeaseReply, Operation, Range, Txn, TxnReply,
};
use crate::prefixes::read_in_pages;
use crate::receipts::{GRANT, REVOKE};
use crate::watches::Watches;

const KEEP_ALIVE: &str = "/etcdserverpb.Lease/LeaseKeepAlive";
const NOT_FOUND: &str = "lease not found";
/// What etcd grants at least with its default election timeout.
const USUAL_MIN_TTL: Duration = Duration::from_secs(2);

pub(crate) struct EtcdLeases {
    pub(crate) client: Arc<Client>,
    pub(crate) watches: Arc<Watches>,
    pub(crate) min_ttl: Duration,
}

/// etcd grants no less than one and a half election timeouts, rounded up, and only a grant shows how much that is.
pub(crate) async fn find_min_ttl(members: &Members) -> Result<Duration> {
    let LeaseReply { id, ttl, .. } = match members.call(GRANT, LeaseGrant { ttl: 1, id: 0 }).await {
        Ok(granted) => granted,
        Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
        // A grant fails at the quota, where the store must still open. Each later grant is checked too.
        Err(_) => return Ok(USUAL_MIN_TTL),
    };
    // If this fails, the lease expires.
    let revoking = members.call::<Ignored>(REVOKE, LeaseId { id });
    Deadline::grace().run(revoking).await;
    Ok(Duration::from_secs(ttl.unsigned_abs()).max(USUAL_MIN_TTL))
}

fn id(claim: &LeaseClaim) -> i64 {
    claim.holder as i64
}

fn whole_seconds(claim: &LeaseClaim) -> i64 {
    claim.ttl.as_nanos().div_ceil(1_000_000_000) as i64
}

fn check_ttl(claim: &LeaseClaim, granted: &LeaseReply) -> Result<()> {
    if granted.ttl <= whole_seconds(claim) {
        return Ok(());
    }
    let message = format!(
        "a ttl of {:?} is below {}s, the least that this etcd's election timeout allows",
        claim.ttl, granted.ttl
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

async fn keep_alive(member: &MemberConnection, id: i64) -> Result<LeaseReply, Status> {
    // `grpc-proxy` does not answer once the requests have ended, so they end only with this call.
    let (_open, ended) = oneshot::channel::<()>();
    let until_ended = stream::once(ended).filter_map(|_| async { None });
    let requests = stream::iter([LeaseId { id }]).chain(until_ended);
    let mut replies = member.stream::<LeaseReply>(KEEP_ALIVE, requests).await?;
    let reply = replies.message().await?;
    reply.ok_or_else(|| Status::unavailable("a keep-alive was not answered"))
}

impl EtcdLeases {
    fn token(&self, revision: i64) -> u64 {
        (self.client.history.began).saturating_add(revision.unsigned_abs())
    }

    /// Gives `None` if etcd refuses with the text `refusal`.
    async fn call<R: Message + Default + 'static>(
        &self,
        method: &'static str,
        message: impl Message + Clone + 'static,
        refusal: &str,
    ) -> Result<Option<R>> {
        let attempt = || async {
            let member = self.client.members.current().await?;
            match member.call(method, message.clone()).await {
                Ok(reply) => Ok(Some(reply)),
                Err(status) if status.message().contains(refusal) => Ok(None),
                Err(status) => Err(self.client.members.failed(&member, &status)),
            }
        };
        self.client.reconnection.retry(attempt).await
    }

    /// Gives the Raft term of the read too.
    async fn find(&self, claim: &LeaseClaim) -> Result<(u64, Option<KeyValue>)> {
        let range = Range::presence_of(self.client.layout.lease(&claim.name));
        let mut reading = self.client.read(vec![range]).await?;
        let found = reading.ranges.pop().and_then(|mut range| range.kvs.pop());
        Ok((reading.raft_term, found))
    }

    /// Gives false if an earlier copy of the request was granted the lease, whose time has run since.
    async fn grant(&self, claim: &LeaseClaim) -> Result<bool> {
        let grant = LeaseGrant {
            ttl: whole_seconds(claim),
            id: id(claim),
        };
        match self.call(GRANT, grant, "lease already exists").await? {
            Some(granted) => check_ttl(claim, &granted).map(|()| true),
            None => Ok(false),
        }
    }

    /// Gives the token, if the claim still has the name.
    async fn restart_ttl(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        let attempt = || async {
            let member = self.client.members.current().await?;
            let kept = keep_alive(&member, id(claim)).await;
            kept.map_err(|status| self.client.members.failed(&member, &status))
        };
        loop {
            let kept = self.client.reconnection.retry(attempt).await?;
            if kept.ttl <= 0 {
                return Ok(None);
            }
            check_ttl(claim, &kept)?;
            // A keep-alive also succeeds if the key was deleted, or on a leader that has been deposed.
            let (raft_term, found) = self.find(claim).await?;
            if raft_term == kept.header.raft_term {
                let own = found.filter(|found| found.lease == id(claim));
                return Ok(own.map(|own| self.token(own.mod_revision)));
            }
        }
    }

    /// Gives the token, unless it is time to read again.
    async fn put_if_free(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        let key = self.client.layout.lease(&claim.name);
        let same_epoch = self.client.history.seen().same_epoch();
        let put = Txn {
            compare: vec![same_epoch, Compare::has_version(key.clone(), 0)],
            success: vec![Operation::put(key, claim.value.clone(), id(claim))],
            failure: Vec::new(),
        };
        let reply = self.call::<TxnReply>(TXN, put, NOT_FOUND).await?;
        Ok((reply.filter(|reply| reply.succeeded)).map(|reply| self.token(reply.header.revision)))
    }

    /// Gives a revision at or before the reads too.
    async fn read(&self, prefix: &str) -> Result<(i64, Leases)> {
        let layout = &self.client.layout;
        let (revision, entries) =
            read_in_pages(&self.client, Range::under(layout.lease(prefix))).await?;
        let name_start = layout.lease("").len();
        let held = entries.into_iter().filter_map(|entry| {
            let name = str::from_utf8(entry.key.get(name_start..)?).ok()?;
            Some((name.to_owned(), self.token(entry.mod_revision), entry.value))
        });
        Ok((revision, Leases::new(prefix, held)))
    }
}

#[async_trait]
impl LeaseSource for EtcdLeases {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        Ok(Arc::new(Self {
            client: Arc::new(self.client.with_own_connection()),
            watches: Arc::default(),
            min_ttl: self.min_ttl,
        }))
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        loop {
            // Reading first spares etcd three writes for a name that is held.
            let token = match self.find(claim).await?.1 {
                Some(found) if found.lease == id(claim) => self.restart_ttl(claim).await?,
                // A grant that lost a race is left to run out: a late revocation could end the lease
                // that another copy of this request has won since.
                Some(_) => return Ok(None),
                None => {
                    let is_new = self.grant(claim).await?;
                    self.put_if_free(claim).await?.filter(|_| is_new)
                }
            };
            if token.is_some() {
                return Ok(token);
            }
        }
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        Ok(self.restart_ttl(claim).await?.is_some())
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        let revoking = self.call::<Ignored>(REVOKE, LeaseId { id: id(claim) }, NOT_FOUND);
        revoking.await.map(drop)
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        Ok(self.read(prefix).await?.1)
    }

    async fn until_change(&self, seen: &Leases) -> Result<()> {
        let (revision, now) = self.read(seen.prefix()).await?;
        if now != *seen {
            return Ok(());
        }
        let range = Range::under(self.client.layout.lease(seen.prefix()));
        (self
            .watches
            .until_change(&self.client, &range, revision, &[]))
        .await
    }

    fn min_ttl(&self) -> Duration {
        self.min_ttl
    }
}

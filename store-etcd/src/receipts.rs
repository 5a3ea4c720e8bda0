//! Lets a write be sent again without being applied twice.
//!
//! Each write in flight has a receipt key to itself, and goes through only if that key's version is
//! the one that the handle knows. It bumps the version, so a second copy finds its own receipt. The
//! keys are attached to a lease, which removes them after a crash and refuses any copy that comes later.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use store_core::Result;
use store_core::backend::Cached;

use crate::members::Members;
use crate::messages::{Ignored, LeaseGrant, LeaseId, LeaseReply};

pub(crate) const GRANT: &str = "/etcdserverpb.Lease/LeaseGrant";
pub(crate) const REVOKE: &str = "/etcdserverpb.Lease/LeaseRevoke";

/// A lease is not renewed, but replaced once half of this time has passed.
const LEASE_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) number: u64,
    pub(crate) version: i64,
}

pub(crate) struct ReceiptLease {
    pub(crate) id: i64,
    granted: Instant,
    /// The lease does not expire before this time. The wall clock also runs while a machine is suspended.
    pub(crate) held_until: SystemTime,
    /// The number of slots made, and those that are free.
    slots: Mutex<(u64, Vec<Slot>)>,
}

impl ReceiptLease {
    pub(crate) fn take_slot(&self) -> Slot {
        let (made, free) = &mut *self.slots.lock();
        free.pop().unwrap_or_else(|| {
            *made += 1;
            Slot {
                number: *made,
                version: 0,
            }
        })
    }

    /// The slot's version must be certain.
    pub(crate) fn return_slot(&self, slot: Slot) {
        self.slots.lock().1.push(slot);
    }
}

#[derive(Default)]
pub(crate) struct Receipts {
    lease: Cached<ReceiptLease>,
    last_lease_id: Mutex<Option<i64>>,
}

impl Receipts {
    pub(crate) async fn lease(&self, members: &Arc<Members>) -> Result<Arc<ReceiptLease>> {
        loop {
            let lease = self.lease.get(|| grant(Arc::clone(members))).await?;
            if lease.granted.elapsed() < LEASE_LIFE / 2 {
                *self.last_lease_id.lock() = Some(lease.id);
                return Ok(lease);
            }
            self.discard(&lease);
        }
    }

    pub(crate) fn discard(&self, lease: &Arc<ReceiptLease>) {
        self.lease.discard(lease);
    }

    pub(crate) async fn revoke(&self, members: &Arc<Members>) -> Result<()> {
        self.lease.clear();
        let Some(id) = self.last_lease_id.lock().take() else {
            return Ok(());
        };
        let revoking = members.call::<Ignored>(REVOKE, LeaseId { id });
        revoking.await.map(drop)
    }
}

async fn grant(members: Arc<Members>) -> Result<ReceiptLease> {
    let granted = Instant::now();
    let held_until = SystemTime::now() + LEASE_LIFE * 9 / 10;
    let ttl = LEASE_LIFE.as_secs() as i64;
    let granting = members.call(GRANT, LeaseGrant { ttl, id: 0 });
    let LeaseReply { id, .. } = granting.await?;
    Ok(ReceiptLease {
        id,
        granted,
        held_until,
        slots: Mutex::default(),
    })
}

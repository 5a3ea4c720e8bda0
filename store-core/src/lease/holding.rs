//! The holder's side of a lease.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Result;
use crate::call::Deadline;

#[derive(Clone, Debug)]
pub(super) enum Status {
    Acquiring,
    /// Nobody else can have it before then.
    HeldUntil(Instant),
    Releasing,
    Ended(Result<()>),
}

/// What a lease shares with the task that renews it.
#[derive(Debug)]
pub(super) struct Holding {
    pub(super) status: watch::Sender<Status>,
    is_renewed: AtomicBool,
    /// Where that task runs.
    runtime: Handle,
}

impl Holding {
    pub(super) fn new(runtime: Handle) -> Self {
        Self {
            status: watch::Sender::new(Status::Acquiring),
            is_renewed: AtomicBool::new(true),
            runtime,
        }
    }

    pub(super) fn is_renewed(&self) -> bool {
        self.is_renewed.load(Ordering::Relaxed)
    }

    pub(super) fn begin_release(&self) {
        self.status.send_if_modified(|status| {
            let is_live = matches!(status, Status::Acquiring | Status::HeldUntil(_));
            if is_live {
                *status = Status::Releasing;
            }
            is_live
        });
    }

    pub(super) async fn until(&self, is_reached: impl Fn(&Status) -> bool) -> Status {
        let mut statuses = self.status.subscribe();
        let reached = statuses.wait_for(is_reached).await;
        reached.map_or(Status::Ended(Ok(())), |status| status.clone())
    }

    async fn release(&self) -> Result<()> {
        self.begin_release();
        match self
            .until(|status| matches!(status, Status::Ended(_)))
            .await
        {
            Status::Ended(outcome) => outcome,
            _ => Ok(()),
        }
    }
}

impl Status {
    pub(super) fn is_lost(&self) -> bool {
        match self {
            Self::Acquiring => false,
            Self::HeldUntil(end) => Instant::now() >= *end,
            Self::Releasing | Self::Ended(_) => true,
        }
    }
}

/// A name that this process holds, and renews on a thread of its own.
///
/// It lasts until it is released or dropped, its handle is closed, or its renewals fail for its `ttl`. A
/// handle that is only dropped stays open until then.
#[derive(Debug)]
#[must_use = "dropping a lease releases it"]
pub struct Lease {
    pub(super) holding: Arc<Holding>,
    pub(super) token: u64,
}

impl Lease {
    /// A number that is higher than that of every earlier holder of this name. Pass it to whatever the
    /// lease protects, so that that can refuse an earlier holder who has not noticed its loss.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Ends when the lease has, for whatever reason, and no later than another can acquire its name.
    pub async fn lost(&self) {
        self.holding.until(Status::is_lost).await;
    }

    /// Lets the lease run out, as that of a frozen process does. It can still be released.
    #[doc(hidden)]
    pub fn stop_renewing(&self) {
        self.holding.is_renewed.store(false, Ordering::Relaxed);
    }

    /// Frees the name at once. If that fails, it is free after the `ttl`.
    pub async fn release(&self) -> Result<()> {
        self.holding.release().await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.holding.begin_release();
    }
}

/// The leases that were acquired through one handle, which end when that is closed.
#[derive(Debug, Default)]
pub(crate) struct HeldLeases(Mutex<Listed>);

#[derive(Debug, Default)]
struct Listed {
    holdings: Vec<Weak<Holding>>,
    is_closed: bool,
}

impl HeldLeases {
    pub(crate) fn add(&self, lease: &Lease) {
        let Listed {
            holdings,
            is_closed,
        } = &mut *self.0.lock();
        if holdings.len() == holdings.capacity() {
            holdings.retain(|holding| holding.strong_count() > 0);
            holdings.reserve(holdings.len());
        }
        holdings.push(Arc::downgrade(&lease.holding));
        if *is_closed {
            lease.holding.begin_release();
        }
    }

    /// The releases begin at once. A lease that cannot be released soon runs out, which is no failure of closing.
    pub(crate) fn release_all(&self) -> impl Future<Output = ()> + use<> {
        let mut listed = self.0.lock();
        listed.is_closed = true;
        let holdings = Vec::from_iter(listed.holdings.iter().filter_map(Weak::upgrade));
        holdings.iter().for_each(|holding| holding.begin_release());
        async move {
            let Some(runtime) = holdings.first().map(|holding| holding.runtime.clone()) else {
                return;
            };
            let releasing = async move {
                let releases = join_all(holdings.iter().map(|holding| holding.release()));
                Deadline::for_closing(Duration::MAX).run(releases).await;
            };
            // The deadline needs a timer, and the caller of a store in memory may have no runtime.
            let _ = runtime.spawn(releasing).await;
        }
    }
}

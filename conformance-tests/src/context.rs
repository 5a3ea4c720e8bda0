//! What a case has to work with.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use store_core::{Capability, ErrorKind, PrefixStore, Queues, Result, Store};
use tokio::task::JoinError;

use crate::progress::{Call, Progress};
use crate::tracked::{QueueBalances, Tracked};
use crate::verdict::{Stop, Verdict};
use crate::{Deviation, Faults, Fixture, Suite};

pub(crate) type Handle = Arc<dyn Store>;

/// Far beyond any patience, so that a backend which looks again at its deadline cannot hide a lost
/// wake-up that way.
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// It is full of what pattern languages give a meaning.
const PREFIX: &str = "job[*]_%";
/// Keys just outside the prefix, which would spoil a case that saw them.
const NEIGHBOURS: [&str; 4] = ["k", PREFIX, "job[*]_%k", "job*xx/k"];
const NEIGHBOURS_VALUE: &[u8] = b"outside";

pub(crate) struct Context {
    fixture: Fixture,
    pub(crate) suite: Arc<Suite>,
    pub(crate) is_prefixed: bool,
    pub(crate) progress: Arc<Progress>,
    balances: QueueBalances,
    opened: Mutex<Vec<Handle>>,
}

impl Context {
    pub(crate) async fn new(
        suite: Arc<Suite>,
        is_prefixed: bool,
        progress: Arc<Progress>,
    ) -> Verdict<Self> {
        let making = progress.begin(Call::setup("fresh_store"));
        let fixture = (suite.fresh_store)().await?;
        drop(making);
        let context = Self {
            fixture,
            suite,
            is_prefixed,
            progress,
            balances: QueueBalances::default(),
            opened: Mutex::default(),
        };
        if is_prefixed {
            let outside = context.open_bare(LONG_TIMEOUT).await?;
            let neighbours = NEIGHBOURS.map(|key| (key, NEIGHBOURS_VALUE));
            outside.multi_set(&neighbours).await?;
        }
        Ok(context)
    }

    pub(crate) async fn close_all(&self) -> Verdict {
        let opened = std::mem::take(&mut *self.opened.lock());
        let closed = join_all(opened.iter().map(|handle| handle.close())).await;
        closed.into_iter().try_for_each(|closed| Ok(closed?))
    }

    /// Queues cannot be listed, so nobody else could clear them from a live store. A store with fault
    /// hooks is not one.
    pub(crate) async fn empty_the_queues(&self) -> Verdict {
        let mut balances = std::mem::take(&mut *self.balances.lock());
        balances.retain(|_, items| *items > 0);
        if balances.is_empty() || self.fixture.faults.is_some() {
            return Ok(());
        }
        let store = self.open_bare(LONG_TIMEOUT).await?;
        let queues = need::<dyn Queues>(&store)?;
        for queue in balances.keys() {
            while queues.queue_try_pop(queue).await?.is_some() {}
        }
        self.close_all().await
    }

    pub(crate) async fn nothing_changed_outside_the_prefix(&self) -> Verdict {
        if !self.is_prefixed {
            return Ok(());
        }
        let outside = self.open_bare(LONG_TIMEOUT).await?;
        for key in NEIGHBOURS {
            let value = outside.try_get(key).await?;
            ensure!(
                value.as_deref() == Some(NEIGHBOURS_VALUE),
                "{key:?}, which is outside the prefix, was changed to {value:?}"
            );
        }
        if let Some(listing) = outside.as_key_listing() {
            let inside = format!("{PREFIX}/");
            let mut added = listing.list_keys("").await?;
            added.retain(|key| !key.starts_with(&inside) && !NEIGHBOURS.contains(&key.as_str()));
            ensure!(added.is_empty(), "{added:?} appeared outside the prefix");
        }
        Ok(())
    }

    /// A handle that is not under the prefix of a prefixed case, and that the case must close itself.
    pub(crate) async fn open_backend(&self, timeout: Duration) -> Result<Handle> {
        let _pending = self.progress.begin(Call::new("open", []));
        Ok(Arc::new(Tracked {
            backend: (self.fixture.open)(timeout).await?,
            progress: Arc::clone(&self.progress),
            balances: Arc::clone(&self.balances),
        }))
    }

    /// A handle that is not under the prefix of a prefixed case.
    pub(crate) async fn open_bare(&self, timeout: Duration) -> Result<Handle> {
        let handle = self.open_backend(timeout).await?;
        self.opened.lock().push(Arc::clone(&handle));
        Ok(handle)
    }

    pub(crate) async fn open_with(&self, timeout: Duration) -> Result<Handle> {
        let handle = self.open_bare(timeout).await?;
        Ok(match self.is_prefixed {
            true => Arc::new(PrefixStore::new(PREFIX, handle)),
            false => handle,
        })
    }

    pub(crate) async fn open(&self) -> Result<Handle> {
        self.open_with(LONG_TIMEOUT).await
    }

    pub(crate) async fn pair(&self) -> Verdict<(Handle, Handle)> {
        Ok((self.open().await?, self.open().await?))
    }

    pub(crate) async fn handles(&self, count: usize) -> Verdict<Vec<Handle>> {
        let opened = join_all((0..count).map(|_| self.open())).await;
        Ok(opened.into_iter().collect::<Result<_>>()?)
    }

    /// A handle that the context keeps no reference to, so that a case can drop it.
    pub(crate) async fn open_unshared(&self) -> Verdict<Handle> {
        let handle = self.open().await?;
        self.opened.lock().pop();
        Ok(handle)
    }

    /// Closes the backend's own handle, also beneath a prefix.
    pub(crate) async fn close_backend(&self, handle: &Handle) -> Verdict {
        handle.close().await?;
        match handle.inner() {
            Some(inner) if self.is_prefixed => Ok(inner.close().await?),
            _ => Ok(()),
        }
    }

    pub(crate) fn deviates(&self, deviation: Deviation) -> bool {
        self.suite.deviations.contains(&deviation)
    }

    /// Judges what a fault hook returned.
    pub(crate) fn hooked(&self, outcome: Result<()>) -> Verdict {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Unsupported && !self.suite.is_networked => {
                Err(Stop::Skipped(error.to_string()))
            }
            outcome => Ok(outcome?),
        }
    }

    pub(crate) fn faults(&self) -> Verdict<&dyn Faults> {
        self.fixture.faults.as_deref().ok_or_else(|| {
            if self.suite.is_networked {
                Stop::Failed("a network backend must supply fault hooks".into())
            } else {
                Stop::Skipped("the fixture has no fault hooks".into())
            }
        })
    }
}

/// Judges what a fault hook that has a default returned. Any backend may leave those out.
pub(crate) fn optional_hook(outcome: Result<()>) -> Verdict {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Err(Stop::Skipped(error.to_string()))
        }
        outcome => Ok(outcome?),
    }
}

/// The capability, or the skip of the case that needs it.
pub(crate) fn need<C: Capability + ?Sized>(store: &Handle) -> Verdict<&C> {
    C::of(&**store).ok_or_else(|| Stop::Skipped(format!("the store lacks {}", C::NAME)))
}

/// Drives a call that must not end yet. No event says that nothing happened, so this watches for a
/// while; a slow machine makes the check weaker, never wrong.
pub(crate) async fn stays_pending<F>(call: &mut F) -> Verdict
where
    F: Future<Output: Debug> + Unpin,
{
    match tokio::time::timeout(Duration::from_millis(50), call).await {
        Ok(outcome) => Err(Stop::failed(format!("a wait ended early: {outcome:?}"))),
        Err(_) => Ok(()),
    }
}

/// Gives each handle a task of its own, so that they really race.
pub(crate) async fn race<T, Fut>(
    handles: &[Handle],
    racer: impl Fn(usize, Handle) -> Fut,
) -> Verdict<Vec<T>>
where
    T: Send + 'static,
    Fut: Future<Output = Verdict<T>> + Send + 'static,
{
    let racers = handles.iter().cloned().enumerate();
    let tasks: Vec<_> = racers.map(|(n, h)| tokio::spawn(racer(n, h))).collect();
    let mut results = Vec::new();
    for task in tasks {
        results.push(joined(task.await)?);
    }
    Ok(results)
}

/// The verdict of a task, which fails if it panicked.
pub(crate) fn joined<T>(task: std::result::Result<Verdict<T>, JoinError>) -> Verdict<T> {
    task.map_err(|cause| Stop::failed(cause.to_string()))?
}

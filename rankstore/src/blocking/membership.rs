use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::store_runtime::{BackgroundThread, StoreRuntime};
use crate::backend::Deadline;
use crate::{Error, Registry, Result, Store};

/// A [`Membership`](crate::Membership) whose calls block. It has a thread of its own, so the program may
/// compute for as long as it likes.
///
/// Dropping it without [`leave`](Self::leave) ends its generation.
#[derive(Debug)]
pub struct Membership {
    membership: crate::Membership,
    runtime: Arc<StoreRuntime>,
}

impl Membership {
    /// Opens the store at `url`. `configure` may set the options of the [async one](crate::Membership).
    ///
    /// ```
    /// let mut membership = rankstore::blocking::Membership::open("hash://", "trainers", 1..=1, |membership| {
    ///     membership.with_label("node-5")
    /// })?;
    /// assert_eq!(membership.join()?.members()?, ["node-5"]);
    /// membership.leave()?;
    /// # Ok::<_, rankstore::Error>(())
    /// ```
    pub fn open(
        url: &str,
        name: &str,
        sizes: RangeInclusive<u32>,
        configure: impl FnOnce(crate::Membership) -> crate::Membership,
    ) -> Result<Self> {
        Self::open_with(&crate::registry(), url, name, sizes, configure)
    }

    /// As [`open`](Self::open), with the schemes of `registry`.
    pub fn open_with(
        registry: &Registry,
        url: &str,
        name: &str,
        sizes: RangeInclusive<u32>,
        configure: impl FnOnce(crate::Membership) -> crate::Membership,
    ) -> Result<Self> {
        let background = BackgroundThread::start()?;
        let store = background.run(registry.open(url))?;
        let runtime = Arc::new(StoreRuntime {
            own_store: Some(Arc::clone(&store)),
            background,
        });
        Ok(Self {
            membership: configure(crate::Membership::new(store, name, sizes)?),
            runtime,
        })
    }

    /// See [`Membership::join`](crate::Membership::join).
    pub fn join(&mut self) -> Result<Generation> {
        Ok(Generation {
            generation: self.runtime.background.run(self.membership.join())?,
            runtime: Arc::clone(&self.runtime),
        })
    }

    /// Finishes in good order, and closes the store.
    pub fn leave(mut self) -> Result<()> {
        let left = self.runtime.background.run(self.membership.leave());
        left.and(self.runtime.close())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let reason = if std::thread::panicking() {
            "panicked"
        } else {
            "was dropped"
        };
        let _ = self.runtime.background.run(self.membership.quit(reason));
    }
}

/// A [`Generation`](crate::Generation) whose calls block.
#[derive(Clone, Debug)]
pub struct Generation {
    generation: crate::Generation,
    runtime: Arc<StoreRuntime>,
}

impl Generation {
    /// The generation's number, which starts at 1 and grows.
    pub fn number(&self) -> u64 {
        self.generation.number()
    }

    /// This member's place in the list, from 0.
    pub fn rank(&self) -> u32 {
        self.generation.rank()
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.generation.size()
    }

    /// See [`Generation::store`](crate::Generation::store). [`Group::join_on`](super::Group::join_on) takes it.
    pub fn store(&self) -> Arc<dyn Store> {
        self.generation.store()
    }

    /// The members' labels, by rank.
    pub fn members(&self) -> Result<Vec<String>> {
        self.runtime.background.run(self.generation.members())
    }

    /// How many others wait to join.
    pub fn waiting(&self) -> u32 {
        self.generation.waiting()
    }

    /// Gives the cause once the generation has ended, or `None` after `timeout`.
    pub fn wait_ended(&self, timeout: Duration) -> Option<Error> {
        self.runtime
            .background
            .run(async { Deadline::after(timeout).run(self.generation.ended()).await })
    }

    /// See [`Generation::abort`](crate::Generation::abort).
    pub fn abort(&self, reason: &str) -> Result<()> {
        self.runtime.background.run(self.generation.abort(reason))
    }
}

use std::sync::Arc;
use std::time::Duration;

use super::store_runtime::{BackgroundThread, StoreRuntime};
use crate::{Bytes, Member, Registry, Result, Store, StoreUrl};

/// Makes rank 0 host `env://` where `RANK` does not, unless a server is there already.
#[cfg(feature = "tcp")]
async fn with_host(registry: &Registry, url: StoreUrl, member: &Member) -> StoreUrl {
    if !store_tcp::lacks_rank(&url) {
        return url;
    }
    if member.rank() == 0 {
        let look = url.clone().into_visitor().with_timeout(Duration::ZERO);
        if let Ok(server) = registry.open_url(look).await {
            let _ = server.close().await;
            return url;
        }
    }
    store_tcp::with_rank(url, member.rank(), Some(member.world_size()))
}

#[cfg(not(feature = "tcp"))]
async fn with_host(_: &Registry, url: StoreUrl, _: &Member) -> StoreUrl {
    url
}

/// A [`Group`](crate::Group) whose calls block.
///
/// Dropping it closes the store, if it opened that itself. On a rank that hosts the store, that waits for the others to leave.
#[derive(Debug)]
pub struct Group {
    group: crate::Group,
    runtime: StoreRuntime,
}

impl Group {
    /// Opens the store at `url`, and waits until all ranks have joined under this name.
    ///
    /// If `env://` finds no `RANK` and no server at `MASTER_ADDR`, the `member` with rank 0 hosts.
    pub fn join(url: &str, name: &str, member: Member) -> Result<Self> {
        Self::join_with(&crate::registry(), url, name, member)
    }

    /// As [`join`](Self::join), with the schemes of `registry`.
    pub fn join_with(registry: &Registry, url: &str, name: &str, member: Member) -> Result<Self> {
        let background = BackgroundThread::start()?;
        let url = background.run(with_host(registry, url.parse()?, &member));
        let store = background.run(registry.open_url(url))?;
        let joined = background.run(member.join(Arc::clone(&store), name));
        let group = joined.inspect_err(|_| background.run(crate::give_up(&*store)))?;
        let own_store = Some(store);
        Ok(Self {
            group,
            runtime: StoreRuntime {
                own_store,
                background,
            },
        })
    }

    /// Joins on a store that is open already, and that stays open. The runtime that opened it, if any,
    /// must go on running on another thread.
    pub fn join_on(store: Arc<dyn Store>, name: &str, member: Member) -> Result<Self> {
        let (own_store, background) = (None, BackgroundThread::start()?);
        let group = background.run(member.join(store, name))?;
        Ok(Self {
            group,
            runtime: StoreRuntime {
                own_store,
                background,
            },
        })
    }

    /// Joins as [`Member::from_env`] says.
    pub fn from_env(url: &str, name: &str) -> Result<Self> {
        Self::join(url, name, Member::from_env()?)
    }

    /// This process's number.
    pub fn rank(&self) -> u32 {
        self.group.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> u32 {
        self.group.world_size()
    }

    /// See [`Group::id`](crate::Group::id).
    pub fn id(&self) -> &str {
        self.group.id()
    }

    /// Changes the deadline of later calls.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.group.set_timeout(timeout);
    }

    /// See [`Group::barrier`](crate::Group::barrier).
    pub fn barrier(&mut self) -> Result<()> {
        self.runtime.background.run(self.group.barrier())
    }

    /// See [`Group::broadcast`](crate::Group::broadcast).
    pub fn broadcast(&mut self, root: u32, value: &[u8]) -> Result<Bytes> {
        (self.runtime.background).run(self.group.broadcast(root, value))
    }

    /// See [`Group::gather`](crate::Group::gather).
    pub fn gather(&mut self, root: u32, value: &[u8]) -> Result<Option<Vec<Bytes>>> {
        (self.runtime.background).run(self.group.gather(root, value))
    }

    /// See [`Group::all_gather`](crate::Group::all_gather).
    pub fn all_gather(&mut self, value: &[u8]) -> Result<Vec<Bytes>> {
        self.runtime.background.run(self.group.all_gather(value))
    }

    /// Closes the store as dropping does, but with any error. First it [closes the group](crate::Group::close),
    /// for up to 2 s, so that no keys stay behind.
    pub fn close(mut self) -> Result<()> {
        self.runtime
            .background
            .run(crate::close_briefly(&mut self.group));
        self.runtime.close()
    }
}

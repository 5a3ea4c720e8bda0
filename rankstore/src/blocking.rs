//! A [`Group`](crate::Group) for programs without an async runtime.

use std::sync::Arc;
use std::time::Duration;

use store_core::internal::OwnedRuntime;

use crate::{Bytes, Error, ErrorKind, Member, Result, Store};

/// One thread, which serves the store's connections between calls too.
#[derive(Debug)]
struct Background(OwnedRuntime);

impl Background {
    fn start() -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = OwnedRuntime::build(builder.worker_threads(1).thread_name("rankstore"));
        let failed = |cause| Error::new(ErrorKind::Io, "cannot start a thread").with_source(cause);
        runtime.map(Self).map_err(failed)
    }

    /// Unlike tokio's own `block_on`, this does not panic within another runtime.
    fn run<T>(&self, call: impl Future<Output = T>) -> T {
        let _context = self.0.handle().enter();
        futures_executor::block_on(tokio::task::coop::unconstrained(call))
    }
}

#[derive(Debug)]
struct Connection {
    store: Arc<dyn Store>,
    background: Background,
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.background.run(self.store.close());
        }
    }
}

/// A [`Group`](crate::Group) with a store of its own, whose calls block.
///
/// Dropping it closes the store. On a rank that hosts the store, that waits for the others to leave.
#[derive(Debug)]
pub struct Group {
    group: crate::Group,
    connection: Connection,
}

impl Group {
    /// Opens the store at `url`, and waits until all ranks have joined under this name.
    pub fn join(url: &str, name: &str, member: Member) -> Result<Self> {
        let background = Background::start()?;
        let store = background.run(crate::open(url))?;
        let connection = Connection { store, background };
        let joining = member.join(Arc::clone(&connection.store), name);
        let give_up = |_: &Error| {
            connection
                .background
                .run(crate::give_up(&*connection.store))
        };
        let group = connection.background.run(joining).inspect_err(give_up)?;
        Ok(Self { group, connection })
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
        self.connection.background.run(self.group.barrier())
    }

    /// See [`Group::broadcast`](crate::Group::broadcast).
    pub fn broadcast(&mut self, root: u32, value: &[u8]) -> Result<Bytes> {
        (self.connection.background).run(self.group.broadcast(root, value))
    }

    /// See [`Group::gather`](crate::Group::gather).
    pub fn gather(&mut self, root: u32, value: &[u8]) -> Result<Option<Vec<Bytes>>> {
        (self.connection.background).run(self.group.gather(root, value))
    }

    /// See [`Group::all_gather`](crate::Group::all_gather).
    pub fn all_gather(&mut self, value: &[u8]) -> Result<Vec<Bytes>> {
        self.connection.background.run(self.group.all_gather(value))
    }

    /// As dropping it does, but with any error.
    pub fn close(self) -> Result<()> {
        (self.connection.background).run(self.connection.store.close())
    }
}

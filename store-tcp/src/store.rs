use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::{self, Deadline, Effect};
use store_core::internal::{Departure, Takers};
use store_core::{
    Appending, Bytes, Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Queues, Result,
    Store, StoreInfo, async_trait,
};

use crate::client::Client;
use crate::host::Host;
use crate::wire::Opcode;

/// A handle on a TCPStore server, ours or PyTorch's, which `tcp://` and `env://` open.
///
/// Its capabilities and limits are those of the server that it reached. Its connections live on the
/// runtime that opened it, and a server that it hosts has a thread of its own.
pub struct TcpStore {
    pub(crate) client: Arc<Client>,
    pub(crate) host: Option<Host>,
    takers: Takers<Client>,
    departure: Departure,
}

impl TcpStore {
    pub(crate) fn new(client: Arc<Client>) -> Self {
        let takers = Takers::new(Arc::clone(&client));
        let (leaving, holding) = (Arc::clone(&client), takers.clone());
        let departure = Departure::spawn(async move {
            leaving.life.closed().await;
            let pushed_back = holding.push_back(leaving.life.info()).await;
            leaving.disconnect();
            pushed_back
        });
        Self {
            client,
            host: None,
            takers,
            departure,
        }
    }

    /// Where the server that this handle hosts is listening, if it hosts one.
    pub fn hosted_addr(&self) -> Option<SocketAddr> {
        self.host.as_ref().map(Host::local_addr)
    }

    /// Arrives at the server's own barrier, where stock clients arrive with `TCPStore.barrier`, and
    /// waits until `world_size` have arrived. Servers before PyTorch 2.12 have none, and give
    /// [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// The count is the ordinary value of `key`, and is never reset.
    ///
    /// Cancel safety: an arrival stays counted when the call is dropped or fails, so calling again
    /// counts twice.
    pub async fn barrier(&self, key: &str, world_size: u32, timeout: Duration) -> Result<()> {
        let arriving = async {
            if !self.knows(Opcode::Barrier) {
                let message = "this server has no barrier";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            self.info().limits().check_key(key)?;
            let deadline = Deadline::for_call(timeout);
            let released = deadline.run(self.client.barrier(key, world_size)).await;
            released.unwrap_or_else(|| {
                let timeout = Error::timeout(deadline.elapsed()).with_missing_keys(&[key]);
                Err(timeout.with_unknown_outcome())
            })
        };
        self.client.life.until_closed(Effect::Write, arriving).await
    }

    fn knows(&self, opcode: Opcode) -> bool {
        self.client.hello().opcodes.contains(opcode)
    }

    fn read<T>(&self, call: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.client.life.call(Effect::Read, call)
    }

    fn write<T>(&self, call: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.client.life.call(Effect::Write, call)
    }

    fn begin_leaving(&self) {
        self.client.life.close();
        if let Some(host) = &self.host {
            host.begin_lingering();
        }
    }
}

impl Drop for TcpStore {
    fn drop(&mut self) {
        self.begin_leaving();
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TcpStore({})", self.info().url())
    }
}

#[async_trait]
impl Store for TcpStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.write(self.client.put(Opcode::Set, key, value)).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.read(async {
            self.info().limits().check_key(key)?;
            self.client.try_get(key).await
        })
        .await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.write(self.client.add(key, delta)).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.write(self.client.compare_set(key, expected, desired))
            .await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let client = &self.client;
        let presence = |keys| client.presence(keys);
        let until_present = client.until_present(keys);
        client
            .life
            .wait(keys, timeout, until_present, presence)
            .await
    }

    async fn close(&self) -> Result<()> {
        self.begin_leaving();
        let left = self.departure.finished().await;
        if let Some(host) = &self.host {
            host.stopped().await;
        }
        left
    }

    fn info(&self) -> &StoreInfo {
        self.client.life.info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        self.read(async {
            self.info().limits().check_keys(keys)?;
            self.client.check(keys).await
        })
        .await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        let reading = backend::read_when_present(self, keys, timeout, |keys| async move {
            self.client.read_many(&keys).await
        });
        self.client.life.until_closed(Effect::Read, reading).await
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.write(self.client.multi_set(pairs)).await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        Some(self)
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        Some(self)
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        self.knows(Opcode::ListKeys).then_some(self)
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        Some(self)
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        self.knows(Opcode::QueuePop).then_some(self)
    }
}

#[async_trait]
impl KeyCounting for TcpStore {
    async fn num_keys(&self) -> Result<u64> {
        self.read(self.client.num_keys()).await
    }
}

#[async_trait]
impl KeyDeletion for TcpStore {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        self.write(self.client.delete_key(key)).await
    }
}

#[async_trait]
impl KeyListing for TcpStore {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.read(self.client.list_keys(prefix)).await
    }
}

#[async_trait]
impl Appending for TcpStore {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.write(self.client.put(Opcode::Append, key, bytes))
            .await
    }
}

// A pop that is cut short keeps its item for the next one, so it counts as a read.
#[async_trait]
impl Queues for TcpStore {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.write(self.client.put(Opcode::QueuePush, queue, item))
            .await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let popping = self.takers.pop_for(queue, timeout);
        self.client.life.until_closed(Effect::Read, popping).await
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.read(self.takers.try_pop(queue)).await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        self.read(self.takers.len(queue)).await
    }
}

//! The client as the driver of a store.

use std::sync::Arc;

use store_core::backend::{Driver, Extension, ExtensionRequest, QueueSource, Wake};
use store_core::{Bytes, Error, ErrorKind, Result, async_trait};

use super::handle::Client;
use crate::client::barrier::{Barrier, ScopedBarrier};
use crate::client::dial::Target;
use crate::client::server_calls::ServerCalls;
use crate::client::socket::Socket;
use crate::protocol::c10d::Opcode;
use crate::protocol::{Dialect, JOIN_KEY, parse_counter};

pub(crate) struct C10dDriver(Arc<Client>);

impl C10dDriver {
    pub(crate) fn start(socket: Socket, target: Target) -> Self {
        Self(Client::start(socket, target))
    }

    pub(crate) fn server_calls(&self) -> Arc<dyn ServerCalls> {
        Arc::<Client>::clone(&self.0)
    }

    pub(crate) fn knows(&self, opcode: Opcode) -> bool {
        self.0.hello().opcodes.contains(opcode)
    }
}

#[async_trait]
impl Driver for C10dDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        self.0.read_many(keys).await
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        self.0.presence(keys).await
    }

    async fn all_present(&self, keys: &[&str]) -> Result<bool> {
        self.0.check(keys).await
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        self.0.until_present(keys).await
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.0.multi_set(pairs).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        self.0.compare_set(key, expected, desired).await
    }

    fn offered(&self) -> &[&str] {
        match self.knows(Opcode::ListKeys) {
            true => &[
                "Appending",
                "KeyDeletion",
                "KeyCounting",
                "KeyListing",
                "PrefixDeletion",
            ],
            false => &["Appending", "KeyDeletion", "KeyCounting"],
        }
    }

    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.0.append(key, bytes).await
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        self.0.delete_key(key).await
    }

    async fn count(&self) -> Result<u64> {
        self.0.num_keys().await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.0.list_keys(prefix).await
    }

    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        self.0.delete_prefix(prefix).await
    }

    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        let server = self.knows(Opcode::Barrier).then(|| self.server_calls())?;
        request.offer::<dyn Barrier>(|scope| Arc::new(ScopedBarrier { server, scope }))
    }

    async fn leave(&self) -> Result<()> {
        self.0.disconnect();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.0.target.reconnection.explain(error)
    }
}

impl QueueSource for C10dDriver {
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()> {
        self.0.put(Opcode::QueuePush, queue, item).await
    }

    async fn pop(&self, queue: &str) -> Result<Option<Bytes>> {
        self.0.pop(queue).await
    }

    async fn len(&self, queue: &str) -> Result<u64> {
        self.0.len(queue).await
    }

    async fn until_item(self: &Arc<Self>, queue: &str) -> Result<Wake> {
        self.0.until_item(queue).await
    }
}

#[async_trait]
impl ServerCalls for Client {
    async fn barrier(&self, key: &str, world_size: u32) -> Result<()> {
        Client::barrier(self, key, world_size).await
    }

    async fn join(&self, ranks: i64) -> Result<i64> {
        let mut batch = self.batch();
        batch.add(JOIN_KEY, ranks);
        self.send(batch).await?.integer()
    }

    fn epoch(&self) -> u64 {
        self.hello().epoch
    }

    async fn ranks_joined(&self) -> Result<i64> {
        let count = self.read_one(JOIN_KEY).await?;
        Ok(count.and_then(|count| parse_counter(&count)).unwrap_or(0))
    }

    async fn status(&self) -> Result<Bytes> {
        let message = match self.hello().dialect {
            Dialect::Rankstore if self.hello().native != 0 => {
                "protocol=c10d has no status; leave that option out"
            }
            Dialect::Rankstore => "this older server gives its status only on its --admin port",
            Dialect::Libuv | Dialect::Legacy => "the server is PyTorch's, which has no status",
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

use store_core::{Bytes, Result, async_trait};

/// What a client has in either protocol, beyond the operations of a driver. None has a deadline.
///
/// Drivers also offer it as an extension, which is how a server finds that its upstream is a server too.
#[async_trait]
pub(crate) trait ServerCalls: Send + Sync {
    /// Arrives at the server's barrier, once, and ends when released.
    async fn barrier(&self, key: &str, world_size: u32) -> Result<()>;

    /// Counts so many more ranks as joined, and gives the sum.
    async fn join(&self, ranks: i64) -> Result<i64>;

    /// The values of the first of `keys`, until they take `page_len` bytes. It is `None` if the server cannot
    /// end a reply there.
    async fn get_page(&self, keys: &[&str], page_len: usize) -> Result<Option<Vec<Option<Bytes>>>>;

    /// It differs from one life of the server's data to the next.
    fn epoch(&self) -> u64;

    fn speaks_c10d(&self) -> bool;

    async fn ranks_joined(&self) -> Result<i64>;

    /// The server's [`Status`](crate::status::Status), as JSON.
    async fn status(&self) -> Result<Bytes>;
}

use async_trait::async_trait;
use bytes::Bytes;

use crate::Result;

/// What a [`Driver`](crate::backend::Driver) writes to have [`Queues`](crate::Queues). No operation needs a
/// deadline.
#[async_trait]
pub trait QueueSource: Send + Sync + 'static {
    /// Adds an item at the back.
    async fn push(&self, queue: &str, item: &[u8]) -> Result<()>;

    /// Takes the front item. The future is never dropped early, so one that may be held up for
    /// long should give up with a timeout of known outcome. It is then repeated if a caller is left.
    ///
    /// A store [in memory](crate::backend::Driven::in_memory) is the exception: its future may be dropped,
    /// and so must be ready in the step that takes the item.
    async fn pop(&self, queue: &str) -> Result<Option<Bytes>>;

    /// The number of items in the store.
    async fn len(&self, queue: &str) -> Result<u64>;

    /// Ends when the queue probably has an item, at once if it has one now. It takes nothing.
    async fn until_item(&self, queue: &str) -> Result<Wake>;
}

/// What ends [`QueueSource::until_item`]. The default suits a store that wakes all of a queue's takers.
#[derive(Default)]
pub struct Wake(Option<Box<dyn FnOnce() + Send>>);

impl Wake {
    /// For a store that wakes one taker for each item. `on_use` is called once a pop has followed. If it
    /// is dropped instead, the store should wake another.
    pub fn exclusive(on_use: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(on_use)))
    }

    pub(crate) fn used(self) {
        if let Some(on_use) = self.0 {
            on_use();
        }
    }
}

impl std::fmt::Debug for Wake {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Wake").finish_non_exhaustive()
    }
}

//! A capability that rankstore has never heard of.

use std::sync::Arc;
use std::time::Duration;

use rankstore::backend::{Effect, Scope};
use rankstore::{Result, async_trait};

use super::connections::Connections;
use crate::protocol::Request;

/// A store whose keys can be given a time to live.
#[async_trait]
#[allow(dead_code)] // The command's program has no use for it.
pub trait Expiry: Send + Sync {
    /// Has the server delete `key` after some time, and says whether the key exists.
    async fn expire(&self, key: &str, after: Duration) -> Result<bool>;
}

#[allow(dead_code)] // Likewise.
pub(super) struct DemoExpiry(pub(super) Arc<Connections>, pub(super) Scope);

#[async_trait]
impl Expiry for DemoExpiry {
    async fn expire(&self, key: &str, after: Duration) -> Result<bool> {
        let Self(connections, scope) = self;
        let expiring = async {
            connections
                .write(Request::Expire(scope.key(key)?, after))
                .await
        };
        scope.call(Effect::Write, expiring).await
    }
}

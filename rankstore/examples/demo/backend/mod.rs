//! A networked backend, `demo://HOST:PORT`, on the public API alone.

mod connections;
pub mod expiry;

use std::sync::Arc;

use rankstore::backend::{
    DeleteSource, Driven, Driver, Extension, ExtensionRequest, Reconnection, bad_url,
    not_an_integer,
};
use rankstore::{Bytes, Error, Limits, Registry, Result, StoreUrl, async_trait};

use crate::protocol::Request;
use connections::Connections;
use expiry::{DemoExpiry, Expiry};

/// The built-in schemes, and `demo://`.
pub fn registry() -> Registry {
    let mut registry = rankstore::registry();
    registry.register("demo", open);
    registry
}

async fn open(url: StoreUrl) -> Result<Driven<Demo>> {
    url.reject_credentials()?;
    url.reject_path()?;
    let [server] =
        (url.endpoints(None)?.try_into()).map_err(|_| bad_url("demo:// takes one host"))?;
    let connections = Arc::new(Connections {
        server,
        reconnection: Reconnection::from_url(&url)?,
        idle: Default::default(),
    });
    // After reading our own options: this rejects any others.
    let info = url
        .finish()?
        .with_limits(Limits::of_lengths(8 << 10, 1 << 20));
    let first_request = connections.read::<String>(Request::Epoch);
    connections.reconnection.open(&info, first_request).await?;
    Ok(Driven::new(Demo(connections), info))
}

struct Demo(Arc<Connections>);

fn owned(keys: &[&str]) -> Vec<String> {
    keys.iter().map(|&key| key.into()).collect()
}

#[async_trait]
impl Driver for Demo {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        let values: Vec<Option<Vec<u8>>> = self.0.read(Request::Read(owned(keys))).await?;
        Ok(values
            .into_iter()
            .map(|value| value.map(Bytes::from))
            .collect())
    }

    async fn presence(&self, keys: &[&str]) -> Result<Vec<bool>> {
        self.0.read(Request::Presence(owned(keys))).await
    }

    async fn until_present(&self, keys: &[&str]) -> Result<()> {
        while !self.0.read::<bool>(Request::Wait(owned(keys))).await? {}
        Ok(())
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let pairs = pairs.iter().map(|&(key, value)| (key.into(), value.into()));
        self.0.write(Request::Write(pairs.collect())).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let sum: Option<i64> = self.0.write(Request::Add(key.into(), delta)).await?;
        sum.ok_or_else(|| not_an_integer(key))
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let request = Request::CompareSet(key.into(), expected.into(), desired.into());
        let after: Option<Vec<u8>> = self.0.write(request).await?;
        Ok(after.map(Bytes::from))
    }

    fn offer_deletion(self: Arc<Self>) -> Option<Arc<dyn DeleteSource>> {
        Some(self)
    }

    fn offer_extension(self: Arc<Self>, request: &ExtensionRequest) -> Option<Extension> {
        request.offer::<dyn Expiry>(|scope| Arc::new(DemoExpiry(Arc::clone(&self.0), scope)))
    }

    async fn leave(&self) -> Result<()> {
        self.0.idle.lock().unwrap().clear();
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        self.0.reconnection.explain(error)
    }
}

#[async_trait]
impl DeleteSource for Demo {
    async fn delete(&self, key: &str) -> Result<bool> {
        self.0.write(Request::Delete(key.into())).await
    }
}

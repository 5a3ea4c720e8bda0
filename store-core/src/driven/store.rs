//! [`Store`] and the capabilities, for every type that holds a [`Driven`](super::Driven).

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::driver::Driver;
use super::handle::{AsDriven, Offers};
use crate::call::Effect;
use crate::capability::{Extension, ExtensionRequest};
use crate::ext::lacks;
use crate::lease::{Lease, Leases};
use crate::reading::read_when_present;
use crate::{
    Appending, Capability, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion, Queues,
    Result, Store, StoreInfo,
};

/// The operations behind the capability `C`. Only a caller that holds the concrete type, and did not ask
/// for the capability, can find them missing.
fn source<C: Capability + ?Sized, S>(
    store: &impl AsDriven,
    offer: fn(&Offers) -> &Option<S>,
) -> Result<&S> {
    let offered = offer(store.as_driven().offers()).as_ref();
    offered.ok_or_else(|| lacks(C::NAME, store.info()))
}

#[async_trait]
impl<T: AsDriven> Store for T {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let driven = self.as_driven();
        (driven.write_key(key, value, driven.driver().write(&[(key, value)]))).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        let driven = self.as_driven();
        let mut values = driven.read_key(key, driven.driver().read(&[key])).await?;
        Ok(values.pop().flatten())
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let driven = self.as_driven();
        (driven.write_key(key, b"", driven.driver().add(key, delta))).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Option<Bytes>> {
        let driven = self.as_driven();
        let longer = std::cmp::max_by_key(expected, desired, |value| value.len());
        let comparing = driven.driver().compare_set(key, expected, desired);
        driven.write_key(key, longer, comparing).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        let driven = self.as_driven();
        let until_present = driven.driver().until_present(keys);
        let presence = |keys| driven.driver().presence(keys);
        let waiting = (driven.lifecycle()).wait(keys, timeout, until_present, presence);
        driven.explained(waiting.await)
    }

    async fn close(&self) -> Result<()> {
        let left = self.as_driven().leave().await;
        self.after_close().await;
        left
    }

    fn info(&self) -> &StoreInfo {
        self.as_driven().lifecycle().info()
    }

    async fn check(&self, keys: &[&str]) -> Result<bool> {
        let (driven, checked) = (self.as_driven(), self.info().limits().check_keys(keys));
        (driven.call(Effect::Read, checked, driven.driver().all_present(keys))).await
    }

    async fn multi_get_for(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Bytes>> {
        let driven = self.as_driven();
        let reading = read_when_present(self, keys, timeout, |keys| async move {
            driven.driver().read(&keys).await
        });
        driven.explained(driven.lifecycle().until_closed(Effect::Read, reading).await)
    }

    async fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let (driven, checked) = (self.as_driven(), self.info().limits().check_pairs(pairs));
        (driven.call(Effect::Write, checked, driven.driver().write(pairs))).await
    }

    fn as_key_counting(&self) -> Option<&dyn KeyCounting> {
        self.as_driven().offers().counting.as_ref().and(Some(self))
    }

    fn as_key_deletion(&self) -> Option<&dyn KeyDeletion> {
        self.as_driven().offers().deletion.as_ref().and(Some(self))
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        self.as_driven().offers().listing.as_ref().and(Some(self))
    }

    fn as_appending(&self) -> Option<&dyn Appending> {
        self.as_driven().offers().appending.as_ref().and(Some(self))
    }

    fn as_queues(&self) -> Option<&dyn Queues> {
        self.as_driven().offers().queues.as_ref().and(Some(self))
    }

    fn as_prefix_deletion(&self) -> Option<&dyn PrefixDeletion> {
        self.as_driven()
            .offers()
            .prefix_deletion
            .as_ref()
            .and(Some(self))
    }

    fn as_leasing(&self) -> Option<&dyn Leasing> {
        self.as_driven().offers().leases.as_ref().and(Some(self))
    }

    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        self.as_driven().offer_extension(request)
    }
}

#[async_trait]
impl<T: AsDriven> KeyCounting for T {
    async fn num_keys(&self) -> Result<u64> {
        let source = source::<dyn KeyCounting, _>(self, |offers| &offers.counting)?;
        (self.as_driven().call(Effect::Read, Ok(()), source.count())).await
    }
}

#[async_trait]
impl<T: AsDriven> KeyDeletion for T {
    async fn delete_key(&self, key: &str) -> Result<bool> {
        let source = source::<dyn KeyDeletion, _>(self, |offers| &offers.deletion)?;
        (self.as_driven().write_key(key, b"", source.delete(key))).await
    }
}

#[async_trait]
impl<T: AsDriven> KeyListing for T {
    async fn list_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let source = source::<dyn KeyListing, _>(self, |offers| &offers.listing)?;
        self.as_driven().read_key(prefix, source.list(prefix)).await
    }

    async fn count_keys(&self, prefix: &str) -> Result<u64> {
        let source = source::<dyn KeyListing, _>(self, |offers| &offers.listing)?;
        let counting = source.count_prefix(prefix);
        self.as_driven().read_key(prefix, counting).await
    }
}

#[async_trait]
impl<T: AsDriven> PrefixDeletion for T {
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let source = source::<dyn PrefixDeletion, _>(self, |offers| &offers.prefix_deletion)?;
        let deleting = async {
            if let Some(pops) = &self.as_driven().offers().queues {
                pops.discard_unclaimed(prefix).await;
            }
            source.delete_prefix(prefix).await
        };
        self.as_driven().write_key(prefix, b"", deleting).await
    }
}

#[async_trait]
impl<T: AsDriven> Appending for T {
    async fn append(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let source = source::<dyn Appending, _>(self, |offers| &offers.appending)?;
        let appending = source.append(key, bytes);
        self.as_driven().write_key(key, bytes, appending).await
    }
}

// A pop that is cut short keeps its item for the next one, so it counts as a read.
#[async_trait]
impl<T: AsDriven> Queues for T {
    async fn queue_push(&self, queue: &str, item: &[u8]) -> Result<()> {
        let pops = source::<dyn Queues, _>(self, |offers| &offers.queues)?;
        let pushing = pops.source().push(queue, item);
        self.as_driven().write_key(queue, item, pushing).await
    }

    async fn queue_pop_for(&self, queue: &str, timeout: Duration) -> Result<Bytes> {
        let pops = source::<dyn Queues, _>(self, |offers| &offers.queues)?;
        (self
            .as_driven()
            .wait_on(queue, pops.pop_for(queue, timeout)))
        .await
    }

    async fn queue_try_pop(&self, queue: &str) -> Result<Option<Bytes>> {
        let pops = source::<dyn Queues, _>(self, |offers| &offers.queues)?;
        self.as_driven().read_key(queue, pops.try_pop(queue)).await
    }

    async fn queue_len(&self, queue: &str) -> Result<u64> {
        let pops = source::<dyn Queues, _>(self, |offers| &offers.queues)?;
        self.as_driven().read_key(queue, pops.len(queue)).await
    }
}

#[async_trait]
impl<T: AsDriven> Leasing for T {
    // A lease that is granted too late is released, so acquiring counts as a read.
    async fn acquire_lease(
        &self,
        name: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<Option<Lease>> {
        let leaser = source::<dyn Leasing, _>(self, |offers| &offers.leases)?;
        let checked = self.info().limits().check_entry(name, value);
        let acquiring = leaser.acquire(name, value, ttl);
        (self.as_driven().call(Effect::Read, checked, acquiring)).await
    }

    async fn leases(&self, prefix: &str) -> Result<Leases> {
        let leaser = source::<dyn Leasing, _>(self, |offers| &offers.leases)?;
        self.as_driven().read_key(prefix, leaser.list(prefix)).await
    }

    async fn leases_changed(&self, seen: &Leases, timeout: Duration) -> Result<Leases> {
        let leaser = source::<dyn Leasing, _>(self, |offers| &offers.leases)?;
        let watching = leaser.changed(seen, timeout);
        self.as_driven().wait_on(seen.prefix(), watching).await
    }
}

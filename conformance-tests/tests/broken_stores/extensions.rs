//! Cases for an extension, on stores that have it, lack it, or let it out of its prefix.

use std::sync::Arc;
use std::time::Duration;

use conformance_tests::{Fixture, Handles, Outcome, Suite, unique_name};
use store_core::backend::{Extension, ExtensionRequest, Scope};
use store_core::{Bytes, KeyListing, Registry, Result, Store, StoreExt, StoreInfo, async_trait};

use crate::{SHORT_PATIENCE, failure, run};

#[async_trait]
trait Marking: Send + Sync {
    async fn mark(&self, key: &str) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Offer {
    Nothing,
    Scoped,
    Unscoped,
}

struct Marker(Arc<dyn Store>, Scope, Offer);

#[async_trait]
impl Marking for Marker {
    async fn mark(&self, key: &str) -> Result<()> {
        match self.2 {
            Offer::Scoped => self.0.set(&self.1.key(key)?, b"marked").await,
            _ => self.0.set(key, b"marked").await,
        }
    }
}

#[derive(Debug)]
struct Extended(Arc<dyn Store>, Offer);

#[async_trait]
impl Store for Extended {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value).await
    }

    async fn try_get(&self, key: &str) -> Result<Option<Bytes>> {
        self.0.try_get(key).await
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta).await
    }

    async fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Bytes>> {
        self.0.compare_set(key, old, new).await
    }

    async fn wait_for(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.0.wait_for(keys, timeout).await
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }

    fn info(&self) -> &StoreInfo {
        self.0.info()
    }

    fn as_key_listing(&self) -> Option<&dyn KeyListing> {
        self.0.as_key_listing()
    }

    fn find_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        let make = |scope| Arc::new(Marker(Arc::clone(&self.0), scope, self.1)) as _;
        request
            .offer::<dyn Marking>(make)
            .filter(|_| self.1 != Offer::Nothing)
    }
}

fn suite<Fut>(offer: Offer, body: fn(Handles) -> Fut) -> Suite
where
    Fut: Future<Output = Result<()>> + Send + 'static,
{
    let fresh_store = move || async move {
        let url = format!("hash://{}", unique_name());
        Ok(Fixture::new(move |_| {
            let url = url.clone();
            async move {
                let mut registry = Registry::new();
                store_hash::register(&mut registry);
                Ok(Arc::new(Extended(registry.open(&url).await?, offer)) as _)
            }
        }))
    };
    Suite::new("flawed", fresh_store).with_extension_case::<dyn Marking, _, _>(
        "case",
        "marks stay",
        body,
    )
}

async fn mark(handles: Handles, key: &str) -> Result<()> {
    let store = handles.open().await?;
    assert!(store.backend::<Extended>().is_some());
    store.extension::<dyn Marking>()?.mark(key).await
}

#[test]
fn an_extension_must_stay_within_its_prefix() {
    let case = "prefixed::Marking::case";
    assert_eq!(
        run(suite(Offer::Scoped, |handles| mark(handles, "k")), case),
        Outcome::Passed
    );
    let changed = failure(
        run(suite(Offer::Unscoped, |handles| mark(handles, "k")), case),
        "a change",
    );
    assert!(
        changed.starts_with("\"k\", which is outside the prefix"),
        "{changed}"
    );
    let added = failure(
        run(suite(Offer::Unscoped, |handles| mark(handles, "new")), case),
        "a new key",
    );
    assert!(added.starts_with("[\"new\"] appeared outside"), "{added}");
}

#[test]
fn a_failure_shows_the_panic_or_the_error_and_the_rule() {
    let panicking = suite(Offer::Scoped, |handles| async move {
        assert_eq!(handles.open().await?.add("n", 1).await?, 2, "the sum");
        Ok(())
    });
    let how = failure(run(panicking, "Marking::case"), "a panic");
    assert!(
        how.contains("the sum") && how.ends_with("(the rule of Marking: marks stay)"),
        "{how}"
    );

    let failing = suite(Offer::Scoped, |handles| async move {
        handles
            .open()
            .await?
            .wait_for(&["never"], Duration::ZERO)
            .await
    });
    let how = failure(run(failing, "Marking::case"), "an error");
    assert!(how.contains("Timeout"), "{how}");
}

#[test]
fn a_hang_shows_its_keys_escaped() {
    let hanging = suite(Offer::Scoped, |handles| async move {
        handles.open().await?.wait(&["\u{1b}[2J\n"]).await
    });
    let how = failure(
        run(hanging.with_patience(SHORT_PATIENCE), "Marking::case"),
        "a hang",
    );
    assert!(how.contains(r#"wait_for("\u{1b}[2J\n")"#), "{how}");
}

#[test]
fn an_extension_that_has_a_case_is_named_exactly_where_it_is_offered() {
    let discovery = "capabilities::discovery_finds_what_is_expected";
    let outcome = |offer, names: &[&str], case| {
        run(
            suite(offer, |handles| mark(handles, "k")).expecting(names),
            case,
        )
    };
    let skipped = Outcome::Skipped("the store lacks Marking".into());
    assert_eq!(
        outcome(Offer::Nothing, &["KeyListing"], "Marking::case"),
        skipped
    );
    let named = ["KeyListing", "Marking"];
    assert_eq!(outcome(Offer::Scoped, &named, discovery), Outcome::Passed);
    for (offer, names, case, lacking) in [
        (Offer::Nothing, &named[..], "Marking::case", "Marking"),
        (Offer::Nothing, &named, discovery, "Marking"),
        (Offer::Scoped, &named[..1], discovery, "Marking"),
        (
            Offer::Scoped,
            &["KeyListing", "Markng"],
            discovery,
            "Markng",
        ),
        (Offer::Scoped, &["Marking"], discovery, "KeyListing"),
    ] {
        let how = failure(outcome(offer, names, case), names);
        assert!(how.contains(lacking), "{how}");
    }
}

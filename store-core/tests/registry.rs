//! Opening stores by URL, and the wrappers that this adds.

use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, ErrorKind, PrefixStore, Registry, Result, Store, StoreExt};
use store_hash::HashStore;

fn registry() -> Registry {
    let mut registry = Registry::new();
    store_hash::register(&mut registry);
    registry.register("Careless", |_| async { Ok(HashStore::new()) });
    registry.register_alias("alias", |_| "hash://alias?prefix=run&timeout=1".parse());
    registry.register_alias("loop", Ok);
    registry
}

async fn complaint(url: &str) -> String {
    let error = registry().open(url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadUrl);
    error.to_string()
}

#[tokio::test]
async fn an_unknown_scheme_lists_the_known_ones() {
    assert_eq!(
        complaint("hsah://").await,
        r#"unknown scheme "hsah"; the schemes are alias, careless, hash, loop"#
    );
}

#[tokio::test]
async fn an_option_that_no_factory_read_is_rejected() {
    for scheme in ["hash", "careless", "alias"] {
        let complaint = complaint(&format!("{scheme}://?prefx=a")).await;
        assert!(complaint.contains(r#"unknown option "prefx""#));
        assert!(complaint.ends_with("takes prefix, rank, timeout, world_size"));
    }
}

#[tokio::test]
async fn an_empty_prefix_and_a_loop_of_aliases_are_rejected() {
    assert!(complaint("hash://?prefix=").await.contains("is empty"));
    assert!(complaint("alias://?prefix=").await.contains("is empty"));
    assert!(complaint("loop://").await.contains("back to itself"));
}

#[tokio::test]
async fn an_alias_nests_prefixes_and_overrides_options() {
    let registry = registry();
    let store = registry.open("alias://?prefix=p&timeout=9").await.unwrap();
    assert_eq!(store.info().timeout(), Duration::from_secs(9));
    assert_eq!(store.info().url(), "hash://alias?timeout=9&prefix=run/p");
    store.set("k", b"v").await.unwrap();
    let bare = registry.open("hash://alias").await.unwrap();
    assert_eq!(bare.try_get("run/p/k").await.unwrap().unwrap(), "v");
}

#[tokio::test]
async fn only_a_prefix_from_the_url_closes_its_inner_store() {
    let from_url = registry().open("hash://?prefix=p").await.unwrap();
    let by_caller = PrefixStore::new("q", Arc::clone(&from_url));
    by_caller.close().await.unwrap();
    from_url.set("k", b"v").await.unwrap();

    from_url.close().await.unwrap();
    let inner = from_url.backend::<HashStore>().unwrap();
    assert_eq!(
        inner.get("p/k").await.unwrap_err().kind(),
        ErrorKind::Closed
    );
}

#[tokio::test]
async fn a_factory_gets_a_deadline_and_its_errors_name_the_store() {
    let mut registry = Registry::new();
    registry.register("hangs", |_| std::future::pending::<Result<HashStore>>());
    registry.register("fails", |_| async {
        Err::<HashStore, _>(Error::new(ErrorKind::Io, "no luck"))
    });
    for (scheme, kind) in [("hangs", ErrorKind::Timeout), ("fails", ErrorKind::Io)] {
        let url = format!("{scheme}://me:hunter2@host?timeout=0&prefix=job");
        let error = registry.open(&url).await.unwrap_err();
        let name = format!("(store {scheme}://me:***@host?timeout=0&prefix=job)");
        assert!(
            error.kind() == kind && error.to_string().ends_with(&name),
            "{error:?}"
        );
    }
}

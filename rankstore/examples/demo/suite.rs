//! Puts `demo://` through the conformance suite, with faults and with cases for its own capability.
//!
//! ```text
//! cargo run --example demo_suite
//! ```

mod backend;
mod protocol;
mod server;

use std::sync::Arc;
use std::time::Duration;

use backend::expiry::Expiry;
use conformance_tests::{Fixture, Handles, Limit, ProxiedServer, Suite};
use rankstore::{Error, ErrorKind, PrefixStore, Result, Store, StoreExt};

async fn fresh_store() -> Result<Fixture> {
    let failed = |cause| Error::new(ErrorKind::Io, "cannot start a server").with_source(cause);
    let server = ProxiedServer::start(move || server::start().map_err(failed)).await?;
    let url = format!("demo://{}", server.address());
    Ok(Fixture::from_url(backend::registry(), &url)?.with_faults(server))
}

async fn expire_now(store: &dyn Store, key: &str) -> Result<()> {
    assert!(
        store
            .extension::<dyn Expiry>()?
            .expire(key, Duration::ZERO)
            .await?
    );
    while store.check(&[key]).await? {}
    Ok(())
}

async fn a_key_goes_when_its_time_is_up(handles: Handles) -> Result<()> {
    let store = handles.open().await?;
    store.multi_set(&[("k", b"v"), ("later", b"v")]).await?;
    let expiry = store.extension::<dyn Expiry>()?;
    assert!(expiry.expire("later", Duration::from_secs(3600)).await?);
    assert!(!expiry.expire("missing", Duration::ZERO).await?);
    expire_now(&*store, "k").await?;
    assert_eq!(store.get("later").await?, "v");
    Ok(())
}

async fn it_stays_within_its_prefix(handles: Handles) -> Result<()> {
    let store = handles.open().await?;
    store
        .multi_set(&[("k", b"outer"), ("job/k", b"inner")])
        .await?;
    let job = PrefixStore::new("job", Arc::clone(&store));
    let expiry = job.extension::<dyn Expiry>()?;
    for key in ["job/k", "../k", "/k"] {
        assert!(!expiry.expire(key, Duration::ZERO).await?, "{key}");
    }
    expire_now(&job, "k").await?;
    assert_eq!(store.get("k").await?, "outer");
    Ok(())
}

fn main() -> std::process::ExitCode {
    let suite = Suite::new("demo", fresh_store)
        .networked()
        .without_limits(&[Limit::KeysPerCall])
        .expecting(&["KeyDeletion", "Expiry"])
        .with_extension_case::<dyn Expiry, _, _>(
            "a_key_goes_when_its_time_is_up",
            "a key is deleted after its time, and no sooner",
            a_key_goes_when_its_time_is_up,
        )
        .with_extension_case::<dyn Expiry, _, _>(
            "it_stays_within_its_prefix",
            "an extension cannot reach outside its prefix",
            it_stays_within_its_prefix,
        );
    conformance_tests::main([suite])
}

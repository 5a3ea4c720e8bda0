//! What the tests of leases on each backend share.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use store_core::{ErrorKind, Lease, Registry, Store};
use tokio::time::{sleep, timeout};

use crate::{PATIENCE, Proxy, assert_fails, reserve_port};

/// Acquires a name that must be free.
pub async fn hold(store: &dyn Store, name: &str, ttl: Duration) -> Lease {
    let acquiring = store.as_leasing().unwrap().acquire_lease(name, b"", ttl);
    acquiring.await.unwrap().expect("the name is free")
}

/// Checks that `lease` is held for longer than it would be without renewals, and that `store` lists it.
pub async fn keeps_lease(store: &dyn Store, lease: &Lease, ttl: Duration) {
    assert!(timeout(ttl, lease.lost()).await.is_err(), "it was lost");
    let leases = store.as_leasing().unwrap().leases("").await.unwrap();
    assert!(leases.iter().any(|(_, token, _)| token == lease.token()));
}

/// Waits until `rival` finds `name` free. Its holder, who is cut off, must know of the loss by then.
pub async fn is_lost_before_it_is_free(rival: &dyn Store, name: &str, lease: &Lease) {
    let leasing = rival.as_leasing().unwrap();
    let mut seen = leasing.leases(name).await.unwrap();
    while seen.get(name).is_some() {
        seen = leasing.leases_changed(&seen, PATIENCE).await.unwrap();
    }
    let is_lost = lease.lost().now_or_never().is_some();
    assert!(is_lost, "{name:?} was free before its holder had lost it");
}

/// A lease outlasts an outage that is longer than its handle's `reconnect`, and acquiring one does not.
pub async fn renew_past_reconnect(registry: Registry, scheme: &str, server: SocketAddr) {
    let (proxy, ttl) = (Proxy::start(server).await, Duration::from_secs(5));
    let url = format!("{scheme}://{}?reconnect=0", proxy.address());
    let store = registry.open(&url).await.unwrap();
    let lease = hold(&*store, "l", ttl).await;
    let (_reserved, nowhere) = reserve_port();
    proxy.redirect(SocketAddr::new(server.ip(), nowhere));
    proxy.cut().await;
    // The first renewal falls within this.
    sleep(ttl / 3).await;
    proxy.redirect(server);
    keeps_lease(&*registry.open(&url).await.unwrap(), &lease, ttl * 3 / 4).await;

    // Longer than the quarter of the ttl after which the request is sent again.
    let url = format!("{scheme}://{}?reconnect=1s&timeout=30s", proxy.address());
    let (store, ttl) = (registry.open(&url).await.unwrap(), Duration::from_secs(2));
    hold(&*store, "m", ttl).await.release().await.unwrap();
    proxy.redirect(SocketAddr::new(server.ip(), nowhere));
    proxy.cut().await;
    let acquiring = store.as_leasing().unwrap().acquire_lease("m", b"", ttl);
    assert_fails(acquiring.await, ErrorKind::ConnectionLost, "1s");
}

/// Whichever reply to an acquisition is lost in silence, the copy that is sent next counts the `ttl`
/// from no later than the store does.
pub async fn resent_acquisitions_have_one_holder(
    registry: Registry,
    scheme: &str,
    server: SocketAddr,
) {
    // A quarter of it is well above the half second by which etcd ends a lease late.
    let (ttl, registry) = (Duration::from_secs(6), &registry);
    let open = async |address| {
        registry
            .open(&format!("{scheme}://{address}"))
            .await
            .unwrap()
    };
    let silence_reply = async |number: usize| {
        let (proxy, name) = (Proxy::start(server).await, number.to_string());
        let (store, rival) = (open(proxy.address()).await, open(server).await);
        hold(&*store, &name, ttl).await.release().await.unwrap();
        let mut acquiring = pin!(hold(&*store, &name, ttl));
        for _ in 0..number {
            let held = proxy.hold_next_reply();
            tokio::select! {
                _ = &mut acquiring => return false,
                () = held => {}
            }
        }
        proxy.silence();
        let lease = acquiring.await;
        proxy.set_stalled(true);
        is_lost_before_it_is_free(&*rival, &name, &lease).await;
        true
    };
    let were_silenced = join_all((1..=16).map(silence_reply)).await;
    assert!(
        were_silenced[0] && !were_silenced[15],
        "the replies are not all covered"
    );
}

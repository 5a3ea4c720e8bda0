//! Leases that end only when they are told to.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use store_core::PrefixStore;

use super::deadlines::times_out;
use super::prelude::*;
use super::values::ODD_KEYS;
use super::waits::dropped_after;

cases! { "leases":
    a_name_has_one_holder: Lease needs Leasing,
    racers_get_a_name_in_turn_with_growing_tokens: Lease needs Leasing,
    they_are_not_keys: Lease needs Leasing,
    listing_is_literal_and_stays_within_the_prefix: Literal needs Leasing,
    listing_goes_past_a_page: Lease needs Leasing,
    a_ttl_outside_the_range_is_refused: Lease needs Leasing,
    closing_ends_the_handles_own: Lease needs Leasing,
    a_dropped_lease_or_call_frees_the_name: Lease needs Leasing,
    a_watcher_misses_no_last_change: Lease needs Leasing,
}

/// Far beyond any patience, so that running out cannot hide a release that did nothing.
pub(super) const LONG_TTL: Duration = Duration::from_secs(600);

/// For a name that must be free.
pub(super) async fn hold(store: &Handle, name: &str, ttl: Duration) -> Verdict<Lease> {
    let lease = need::<dyn Leasing>(store)?.acquire_lease(name, name.as_bytes(), ttl);
    (lease.await?).ok_or_else(|| Stop::failed(format!("{name:?} is free, but was refused")))
}

pub(super) fn is_lost(lease: &Lease) -> bool {
    tokio::task::coop::unconstrained(lease.lost())
        .now_or_never()
        .is_some()
}

pub(super) async fn held_names(store: &Handle, prefix: &str) -> Verdict<Vec<String>> {
    let leases = need::<dyn Leasing>(store)?.leases(prefix).await?;
    Ok(leases.iter().map(|(name, ..)| name.to_owned()).collect())
}

pub(super) async fn until_none_is_held(store: &Handle) -> Verdict {
    let leasing = need::<dyn Leasing>(store)?;
    let mut seen = leasing.leases("").await?;
    while !seen.is_empty() {
        seen = leasing.leases_changed(&seen, FOREVER).await?;
    }
    Ok(())
}

async fn a_name_has_one_holder(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let leasing = need::<dyn Leasing>(&store)?;
    let value = Bytes::from_static(b"1 2 \0\xff");
    let first = leasing.acquire_lease("l", &value, LONG_TTL).await?;
    let first = first.ok_or_else(|| Stop::failed("a new name was refused".into()))?;
    let held = Leases::new("", [("l".to_owned(), first.token(), value)]);
    for rival in [leasing, need(&peer)?] {
        let second = rival.acquire_lease("l", b"other", LONG_TTL).await?;
        ensure!(second.is_none(), "a name has two holders");
        ensure_eq!(rival.leases("").await?, held);
    }
    ensure!(!is_lost(&first), "a rival's attempt ended the lease");
    first.release().await?;
    ensure!(is_lost(&first), "a lease that was released is not lost");
    let second = hold(&peer, "l", LONG_TTL).await?;
    first.release().await?;
    ensure!(!is_lost(&second), "an old lease ended a new one");
    ensure_eq!(held_names(&store, "").await?, ["l"]);
    Ok(())
}

async fn racers_get_a_name_in_turn_with_growing_tokens(cx: &Context) -> Verdict {
    let handles = cx.handles(4).await?;
    need::<dyn Leasing>(&handles[0])?;
    let mut last_token = None;
    for _ in 0..10 {
        let attempts = race(&handles, |_, store| async move {
            let leasing = need::<dyn Leasing>(&store)?;
            Ok(leasing.acquire_lease("l", b"", LONG_TTL).await?)
        });
        let winners = Vec::from_iter(attempts.await?.into_iter().flatten());
        ensure_eq!(winners.len(), 1, "the number of holders");
        let token = Some(winners[0].token());
        ensure!(
            token > last_token,
            "the token {token:?} came after {last_token:?}"
        );
        last_token = token;
        winners[0].release().await?;
    }
    Ok(())
}

async fn they_are_not_keys(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    store.set("k", b"key").await?;
    let _held = (
        hold(&store, "k", LONG_TTL).await?,
        hold(&store, "l", LONG_TTL).await?,
    );
    ensure_eq!(store.try_get("l").await?, None, "a lease, read as a key");
    ensure_eq!(store.try_get("k").await?, some("key"));
    if let Some(counting) = store.as_key_counting() {
        ensure_eq!(counting.num_keys().await?, 1);
    }
    if let Some(listing) = store.as_key_listing() {
        ensure_eq!(listing.list_keys("").await?, ["k"]);
    }
    if let Some(deletion) = store.as_key_deletion() {
        ensure_eq!(deletion.delete_key("l").await?, false);
    }
    if let Some(deletion) = store.as_prefix_deletion() {
        ensure_eq!(deletion.delete_prefix("").await?, 1);
    }
    store.set("m", b"key").await?;
    ensure_eq!(held_names(&store, "").await?, ["k", "l"]);
    Ok(())
}

async fn listing_is_literal_and_stays_within_the_prefix(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let mut names = [&ODD_KEYS[..], &["job/l", "jobs", "\u{10ffff}"]].concat();
    names.sort_unstable();
    let _held = try_join_all(names.iter().map(|name| hold(&store, name, LONG_TTL))).await?;
    for prefix in names.iter().chain(&["none"]) {
        let expected = Vec::from_iter(
            names
                .iter()
                .copied()
                .filter(|name| name.starts_with(prefix)),
        );
        ensure_eq!(
            held_names(&peer, prefix).await?,
            expected,
            "under {prefix:?}"
        );
    }
    let job: Handle = Arc::new(PrefixStore::new("job", peer));
    let _own = hold(&job, "jobs", LONG_TTL).await?;
    ensure_eq!(held_names(&job, "").await?, ["jobs", "l"]);
    ensure_eq!(held_names(&store, "job/").await?, ["job/jobs", "job/l"]);
    Ok(())
}

async fn listing_goes_past_a_page(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let leasing = need::<dyn Leasing>(&store)?;
    let (names, value) = (numbered("l", 6), vec![7; 1 << 20]);
    let mut held = Vec::new();
    for name in &names {
        held.push(leasing.acquire_lease(name, &value, LONG_TTL).await?);
    }
    let listed = leasing.leases("").await?;
    let whole = listed.iter().filter(|(.., listed)| **listed == value);
    ensure_eq!(Vec::from_iter(whole.map(|(name, ..)| name)), names);
    Ok(())
}

async fn a_ttl_outside_the_range_is_refused(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let leasing = need::<dyn Leasing>(&store)?;
    let least = store.info().limits().min_lease_ttl;
    let least = least.ok_or_else(|| Stop::failed("the limits lack the shortest ttl".into()))?;
    for ttl in [Duration::ZERO, least / 2, FOREVER] {
        let refused = leasing.acquire_lease("l", b"", ttl).await;
        let text = fails_as(ErrorKind::InvalidArgument, refused)?.to_string();
        ensure!(
            text.contains(&format!("{least:?}")),
            "{text:?} should name {least:?}"
        );
    }
    ensure_eq!(leasing.leases("").await?.len(), 0);
    Ok(())
}

async fn closing_ends_the_handles_own(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let job: Handle = Arc::new(PrefixStore::new("job", Arc::clone(&store)));
    let _others = hold(&peer, "peer", LONG_TTL).await?;
    let held = [
        hold(&job, "l", LONG_TTL).await?,
        hold(&store, "l", LONG_TTL).await?,
    ];
    let left: [&[&str]; 2] = [&["l", "peer"], &["peer"]];
    // The wrapper comes first, and leaves the handle beneath it working.
    for ((handle, lease), left) in [job, store].iter().zip(held).zip(left) {
        let (leasing, none) = (need::<dyn Leasing>(handle)?, Leases::new("none", []));
        let mut watching = leasing.leases_changed(&none, FOREVER);
        stays_pending(&mut watching).await?;
        ensure!(!is_lost(&lease), "a lease ended before its handle");
        handle.close().await?;
        ensure!(is_lost(&lease), "a lease outlived close()");
        ensure_eq!(held_names(&peer, "").await?, left, "what close() left");
        fails_as(ErrorKind::Closed, watching.await)?;
    }
    Ok(())
}

async fn a_dropped_lease_or_call_frees_the_name(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    drop(hold(&store, "l", LONG_TTL).await?);
    for (polls, name) in numbered("l", 20).iter().enumerate() {
        dropped_after(polls * polls, hold(&store, name, LONG_TTL)).await;
    }
    until_none_is_held(&peer).await
}

async fn a_watcher_misses_no_last_change(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let leasing = need::<dyn Leasing>(&peer)?;
    let mut seen = leasing.leases("in/").await?;
    times_out(
        Duration::ZERO,
        leasing.leases_changed(&seen, Duration::ZERO),
    )
    .await?;
    let mut watching = leasing.leases_changed(&seen, FOREVER);
    stays_pending(&mut watching).await?;
    let _outside = hold(&store, "in", LONG_TTL).await?;
    stays_pending(&mut watching).await?;
    let first = hold(&store, "in/l", LONG_TTL).await?;
    seen = watching.await?;
    ensure_eq!(seen.get("in/l").cloned(), some("in/l"));

    // Only the token tells this holder from the last.
    first.release().await?;
    let second = hold(&store, "in/l", LONG_TTL).await?;
    seen = leasing.leases_changed(&seen, Duration::ZERO).await?;
    ensure_eq!(
        Vec::from_iter(seen.iter().map(|(_, token, _)| token)),
        [second.token()]
    );

    let mut watching = leasing.leases_changed(&seen, FOREVER);
    stays_pending(&mut watching).await?;
    second.release().await?;
    ensure_eq!(watching.await?, Leases::new("in/", []));

    // The release falls ever later among the watcher's first steps.
    for polls in 0..6 {
        let lease = hold(&store, "in/l", LONG_TTL).await?;
        seen = leasing.leases("in/").await?;
        let mut watching = leasing.leases_changed(&seen, FOREVER);
        let early = dropped_after(polls * polls, &mut watching).await;
        ensure!(early.is_none(), "a wait ended early: {early:?}");
        lease.release().await?;
        ensure_eq!(watching.await?.len(), 0);
    }
    Ok(())
}

use std::collections::BTreeSet;
use std::sync::Arc;

use store_core::{PrefixStore, Store};

use super::calls::every_call;
use super::prelude::*;
use super::values::ODD_KEYS;

cases! { "capabilities":
    discovery_finds_what_is_expected: Capabilities,
    every_method_handed_out_works: Capabilities,
    counting_sees_only_the_callers_keys: Capabilities needs KeyCounting,
    deletion_says_whether_the_key_existed: Capabilities needs KeyDeletion,
    a_deleted_key_is_missing_in_every_way: Capabilities needs KeyDeletion,
    one_of_many_racers_deletes: Linearizable needs KeyDeletion,
    listing_is_sorted_and_literal: Capabilities needs KeyListing,
    appending_always_appends: Capabilities needs Appending,
    racing_appends_all_land_whole: Linearizable needs Appending,
    namespaces_do_not_leak: Literal,
    listing_and_counting_go_past_10_000_keys: Capabilities needs CountingOrListing,
}

async fn discovery_finds_what_is_expected(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let expected = cx.suite.expected(cx.is_prefixed);
    let extensions = cx.suite.extension_cases.iter();
    let offered = extensions.filter(|case| (case.is_offered_by)(&*store));
    let mut found = BTreeSet::from_iter(store.capabilities());
    found.extend(offered.map(|case| case.trait_name));
    ensure_eq!(
        found,
        expected,
        "the capabilities, and the extensions that have a case"
    );
    if !expected.contains("Queues") {
        let refused = store.capability::<dyn Queues>();
        let text = fails_as(ErrorKind::Unsupported, refused)?.to_string();
        let is_clear = text.contains("Queues") && text.contains(store.info().url());
        ensure!(
            is_clear,
            "{text:?} should name the capability and the store"
        );
    }
    Ok(())
}

async fn every_method_handed_out_works(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for call in every_call(&store, "k", "q") {
        let failure = call.future.await.err().map(|error| error.to_string());
        ensure_eq!(failure, None, "{}", call.method);
    }
    Ok(())
}

async fn counting_sees_only_the_callers_keys(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    let counting = need::<dyn KeyCounting>(&store)?;
    ensure_eq!(counting.num_keys().await?, 0);
    writer
        .multi_set(&[("a", b"1"), ("b", b""), ("a", b"2")])
        .await?;
    writer.add("n", 1).await?;
    writer.compare_set("never", b"x", b"y").await?;
    cx.close_backend(&writer).await?;
    ensure_eq!(counting.num_keys().await?, 3);
    if let Some(listing) = store.as_key_listing() {
        ensure_eq!(listing.count_keys("").await?, 3);
    }
    Ok(())
}

async fn deletion_says_whether_the_key_existed(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    let deletion = need::<dyn KeyDeletion>(&store)?;
    writer
        .multi_set(&ODD_KEYS.map(|key| (key, &b""[..])))
        .await?;
    for key in ODD_KEYS {
        ensure_eq!(deletion.delete_key(key).await?, true, "deleting {key:?}");
        ensure_eq!(deletion.delete_key(key).await?, false, "{key:?} again");
    }
    Ok(())
}

async fn a_deleted_key_is_missing_in_every_way(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let deletion = need::<dyn KeyDeletion>(&store)?;
    peer.set("k", b"41").await?;
    peer.wait(&["k"]).await?;
    deletion.delete_key("k").await?;
    ensure_eq!(peer.try_get("k").await?, None);
    ensure_eq!(peer.check(&["k"]).await?, false);
    ensure_eq!(peer.compare_set("k", b"41", b"x").await?, None);
    let mut reading = Box::pin(peer.get("k"));
    stays_pending(&mut reading).await?;
    ensure_eq!(store.add("k", 1).await?, 1);
    ensure_eq!(reading.await?, "1");
    Ok(())
}

async fn one_of_many_racers_deletes(cx: &Context) -> Verdict {
    let handles = cx.handles(8).await?;
    let racer = |_, store: Handle| async move {
        Ok(need::<dyn KeyDeletion>(&store)?.delete_key("k").await?)
    };
    for _ in 0..10 {
        handles[0].set("k", b"v").await?;
        let deleted = race(&handles, racer).await?;
        ensure_eq!(deleted.into_iter().filter(|existed| *existed).count(), 1);
    }
    Ok(())
}

async fn listing_is_sorted_and_literal(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    let listing = need::<dyn KeyListing>(&store)?;
    ensure_eq!(listing.list_keys("").await?, [""; 0]);
    let mut keys = [&ODD_KEYS[..], &["\u{10ffff}", "\u{10ffff}a", "\u{ffff}"]].concat();
    let pairs: Vec<_> = keys.iter().map(|key| (*key, &b""[..])).collect();
    writer.multi_set(&pairs).await?;
    keys.sort_unstable();
    for prefix in keys.iter().chain(&["none"]) {
        let matching = keys.iter().copied().filter(|key| key.starts_with(prefix));
        let listed = listing.list_keys(prefix).await?;
        ensure_eq!(
            listed,
            Vec::from_iter(matching),
            "the keys under {prefix:?}"
        );
        let counted = listing.count_keys(prefix).await?;
        ensure_eq!(counted, listed.len() as u64, "the count under {prefix:?}");
    }
    Ok(())
}

async fn appending_always_appends(cx: &Context) -> Verdict {
    let (store, reader) = cx.pair().await?;
    let appending = need::<dyn Appending>(&store)?;
    for (bytes, after) in [("", ""), ("ab", "ab"), ("ab", "abab"), ("\0c", "abab\0c")] {
        appending.append("k", bytes.as_bytes()).await?;
        ensure_eq!(reader.try_get("k").await?, some(after));
    }
    store.add("n", 4).await?;
    appending.append("n", b"1").await?;
    ensure_eq!(reader.add("n", 1).await?, 42);
    Ok(())
}

async fn racing_appends_all_land_whole(cx: &Context) -> Verdict {
    let handles = cx.handles(8).await?;
    let racer = |n: usize, store: Handle| async move {
        for round in 0..25 {
            let record = [n as u8, round];
            need::<dyn Appending>(&store)?.append("k", &record).await?;
        }
        Ok(())
    };
    race(&handles, racer).await?;
    let log = handles[0].get("k").await?;
    for n in 0..8 {
        let own = log.chunks(2).filter(|record| record[0] == n);
        let rounds: Vec<_> = own.flat_map(|record| record.get(1).copied()).collect();
        ensure_eq!(rounds, Vec::from_iter(0..25), "the appends of racer {n}");
    }
    Ok(())
}

async fn namespaces_do_not_leak(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let left: Handle = Arc::new(PrefixStore::new("job", Arc::clone(&store)));
    let right = PrefixStore::new("job2", Arc::clone(&store));
    store.set("k", b"outer").await?;
    right.set("k", b"right").await?;
    left.set("mine", b"left").await?;
    ensure_eq!(store.try_get("job/mine").await?, some("left"));
    for call in every_call(&left, "k", "q") {
        call.future.await?;
    }
    ensure_eq!(store.multi_get(&["k", "job2/k"]).await?, ["outer", "right"]);
    if let Some(listing) = right.as_key_listing() {
        ensure_eq!(listing.list_keys("").await?, ["k"]);
    }
    Ok(())
}

async fn listing_and_counting_go_past_10_000_keys(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    if store.as_key_counting().is_none() {
        need::<dyn KeyListing>(&store)?;
    }
    let mut keys = numbered("k", 10_050);
    let pairs: Vec<_> = keys.iter().map(|key| (key.as_str(), &b""[..])).collect();
    store.multi_set(&pairs).await?;
    if let Some(counting) = store.as_key_counting() {
        ensure_eq!(counting.num_keys().await?, keys.len() as u64);
    }
    if let Some(listing) = store.as_key_listing() {
        let listed = listing.list_keys("k").await?;
        ensure_eq!(listed.len(), keys.len(), "the length of list_keys");
        ensure_eq!(listing.count_keys("k").await?, keys.len() as u64);
        keys.sort_unstable();
        ensure!(
            listed == keys,
            "a long listing is unsorted, or has other keys"
        );
    }
    Ok(())
}

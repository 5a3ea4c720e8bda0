use std::fmt::Debug;

use store_core::Result;

use super::calls::every_call;
use super::leases::LONG_TTL;
use super::prelude::*;

cases! { "limits":
    a_key_of_4_kib_and_a_value_of_1_mib_fit: Limits,
    a_call_takes_100_000_keys: Limits,
    a_value_past_the_limit_fails_alone: Limits needs ValueLimit,
    a_key_past_the_limit_fails_alone: Limits needs KeyLimit,
    too_many_keys_fail_alone: Limits needs BatchLimit,
    every_method_carries_a_large_value_whole: Limits,
}

async fn a_key_of_4_kib_and_a_value_of_1_mib_fit(cx: &Context) -> Verdict {
    // A prefix counts toward the key, so this is about the backend's own handle.
    let store = cx.open_bare(Duration::from_secs(3600)).await?;
    let key = "k".repeat(4096);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random_value = || Vec::from_iter((0..1 << 20).map(|_| rng.u8(..)));
    let (old, new) = (random_value(), random_value());
    store.set(&key, &old).await?;
    ensure!(store.get(&key).await? == old, "the value changed");
    let swapped = store.compare_set(&key, &old, &new).await?;
    ensure!(swapped == some(new), "the large value did not match itself");
    ensure_eq!(store.try_get(&key[1..]).await?, None);
    Ok(())
}

async fn a_call_takes_100_000_keys(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    let names = numbered("k", 100_000);
    let keys: Vec<_> = names.iter().map(String::as_str).collect();
    let pairs: Vec<_> = keys.iter().map(|key| (*key, key.as_bytes())).collect();
    let (most, last) = pairs.split_at(99_999);
    writer.multi_set(most).await?;
    ensure_eq!(reader.check(&keys).await?, false);
    let mut waiting = reader.wait_for(&keys, FOREVER);
    stays_pending(&mut waiting).await?;
    writer.multi_set(last).await?;
    waiting.await?;
    writer.multi_set(&pairs).await?;
    ensure_eq!(reader.check(&keys).await?, true);
    ensure!(reader.multi_get(&keys).await? == names, "values differ");
    Ok(())
}

fn declared(limit: Option<usize>, what: &str) -> Verdict<usize> {
    limit.ok_or_else(|| Stop::Skipped(format!("the store has no limit on {what}")))
}

#[track_caller]
fn names_limit<T: Debug>(limit: usize, outcome: Result<T>) -> Verdict {
    let error = fails_as(ErrorKind::TooLarge, outcome)?;
    let is_clear = error.to_string().contains(&limit.to_string()) && !error.outcome_unknown();
    ensure!(is_clear, "{error} should name {limit} and be certain");
    Ok(())
}

async fn a_value_past_the_limit_fails_alone(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let limit = declared(store.info().limits().max_value_len, "values")?;
    let huge = vec![0; limit + 1];
    let (refused, beside) = tokio::join!(store.set("k", &huge), store.add("n", 1));
    names_limit(limit, refused)?;
    ensure_eq!(beside?, 1);
    names_limit(limit, store.compare_set("k", b"", &huge).await)?;
    names_limit(limit, store.multi_set(&[("k", b""), ("l", &huge)]).await)?;
    if let Some(store) = store.as_appending() {
        names_limit(limit, store.append("k", &huge).await)?;
    }
    if let Some(store) = store.as_queues() {
        names_limit(limit, store.queue_push("q", &huge).await)?;
    }
    if let Some(store) = store.as_leasing() {
        names_limit(limit, store.acquire_lease("l", &huge, LONG_TTL).await)?;
    }
    ensure_eq!(store.try_get("k").await?, None);
    store.set("k", b"small").await?;
    ensure_eq!(store.get("k").await?, "small");
    Ok(())
}

async fn a_key_past_the_limit_fails_alone(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let limit = declared(store.info().limits().max_key_len, "keys")?;
    let (key, queue) = ("k".repeat(limit + 1), "q".repeat(limit + 1));
    for call in every_call(&store, &key, &queue) {
        if call.takes_key {
            names_limit(limit, call.future.await)?;
        }
    }
    store.set(&key[1..], b"fits").await?;
    ensure_eq!(store.get(&key[1..]).await?, "fits");
    Ok(())
}

async fn too_many_keys_fail_alone(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let limit = declared(store.info().limits().max_keys_per_call, "keys per call")?;
    let keys = vec!["k"; limit + 1];
    names_limit(limit, store.check(&keys).await)?;
    names_limit(limit, store.wait(&keys).await)?;
    names_limit(limit, store.multi_get(&keys).await)?;
    names_limit(
        limit,
        store.multi_set(&vec![("k", &b""[..]); limit + 1]).await,
    )?;
    ensure_eq!(store.check(&keys[1..]).await?, false);
    Ok(())
}

async fn every_method_carries_a_large_value_whole(cx: &Context) -> Verdict {
    const MOST: usize = (8 << 20) + 4099;
    let store = cx.open().await?;
    let len = store
        .info()
        .limits()
        .max_value_len
        .unwrap_or(MOST)
        .min(MOST);
    // Its length is prime, so a piece of the value that goes astray shows too.
    let mut pattern = [0; 4099];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    let large = Bytes::from(pattern.repeat(len / pattern.len() + 1)).slice(..len);
    let is_whole = |methods: &str, value: Option<Bytes>| {
        let got = value.as_ref().map(Bytes::len);
        ensure!(
            value.as_ref() == Some(&large),
            "{methods} changed a value of {len} bytes, and gave {got:?}"
        );
        Ok(())
    };
    store.set("a", &large).await?;
    is_whole("set or try_get", store.try_get("a").await?)?;
    store.multi_set(&[("b", &large)]).await?;
    is_whole(
        "multi_set or multi_get",
        store.multi_get(&["b"]).await?.pop(),
    )?;
    is_whole("compare_set", store.compare_set("c", b"", &large).await?)?;
    // Only the last byte keeps this from matching, and the result is what was stored.
    let mut nearly = large.to_vec();
    nearly.last_mut().into_iter().for_each(|last| *last ^= 1);
    is_whole("compare_set", store.compare_set("c", &nearly, b"").await?)?;
    if let Some(appending) = store.as_appending() {
        let (most, rest) = large.split_at(len.saturating_sub(1));
        appending.append("d", most).await?;
        appending.append("d", rest).await?;
        is_whole("append", store.try_get("d").await?)?;
    }
    if let Some(queues) = store.as_queues() {
        queues.queue_push("q", &large).await?;
        is_whole(
            "queue_push or queue_try_pop",
            queues.queue_try_pop("q").await?,
        )?;
        queues.queue_push("q", &large).await?;
        is_whole("queue_pop", Some(queues.queue_pop("q").await?))?;
    }
    Ok(())
}

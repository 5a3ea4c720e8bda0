use std::fmt::Debug;

use store_core::Result;

use super::calls::every_call;
use super::prelude::*;

cases! { "limits":
    a_key_of_4_kib_and_a_value_of_1_mib_fit,
    a_call_takes_100_000_keys,
    a_value_past_the_limit_fails_alone,
    a_key_past_the_limit_fails_alone,
    too_many_keys_fail_alone,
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

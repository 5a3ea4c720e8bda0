use super::prelude::*;

cases! { "compare_set":
    it_writes_only_on_a_match: CompareSet,
    a_missing_key_matches_only_an_empty_expectation: CompareSet,
    a_failure_creates_nothing_and_wakes_nobody: CompareSet,
    one_of_many_racers_wins_and_all_are_told: CompareSet,
    no_update_is_lost_in_a_race: CompareSet,
}

async fn it_writes_only_on_a_match(cx: &Context) -> Verdict {
    let (store, reader) = cx.pair().await?;
    store.set("k", b"a").await?;
    for (expected, desired, after) in [
        ("x", "b", "a"),
        ("", "b", "a"),
        ("x", "x", "a"),
        ("a", "a", "a"),
        ("a", "b", "b"),
        ("b", "", ""),
        ("x", "c", ""),
        ("", "c", "c"),
    ] {
        let outcome = store.compare_set("k", expected.as_bytes(), desired.as_bytes());
        ensure_eq!(outcome.await?, some(after), "{expected:?} to {desired:?}");
        ensure_eq!(reader.try_get("k").await?, some(after));
    }
    Ok(())
}

async fn a_missing_key_matches_only_an_empty_expectation(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for desired in ["new", "old", ""] {
        ensure_eq!(
            store.compare_set("k", b"old", desired.as_bytes()).await?,
            None
        );
    }
    ensure_eq!(store.compare_set("k", b"", b"new").await?, some("new"));
    ensure_eq!(store.compare_set("empty", b"", b"").await?, some(""));
    ensure_eq!(store.check(&["k", "empty"]).await?, true);
    Ok(())
}

async fn a_failure_creates_nothing_and_wakes_nobody(cx: &Context) -> Verdict {
    let (store, peer) = cx.pair().await?;
    let mut waiting = peer.wait_for(&["k"], FOREVER);
    stays_pending(&mut waiting).await?;
    ensure_eq!(store.compare_set("k", b"old", b"new").await?, None);
    ensure_eq!(store.check(&["k"]).await?, false);
    stays_pending(&mut waiting).await?;
    store.set("k", b"v").await?;
    Ok(waiting.await?)
}

async fn one_of_many_racers_wins_and_all_are_told(cx: &Context) -> Verdict {
    let handles = cx.handles(32).await?;
    for key in ["first", "second", "third"] {
        let racer = |n: usize, store: Handle| async move {
            Ok(store.compare_set(key, b"", &[n as u8]).await?)
        };
        let told = race(&handles, racer).await?;
        let winner = handles[0].try_get(key).await?;
        ensure!(winner.is_some(), "nobody won");
        ensure_eq!(told, vec![winner; 32]);
    }
    Ok(())
}

async fn no_update_is_lost_in_a_race(cx: &Context) -> Verdict {
    // Each racer extends the value by marks of its own, and retries until they are in.
    let racer = |n: usize, store: Handle| async move {
        let mut seen = Bytes::new();
        for mark in (0..10).map(|round| (n * 10 + round) as u8) {
            while !seen.contains(&mark) {
                let extended = [&seen[..], &[mark]].concat();
                let after = store.compare_set("k", &seen, &extended).await?;
                seen = after.unwrap_or_default();
            }
        }
        Ok(())
    };
    let handles = cx.handles(4).await?;
    race(&handles, racer).await?;
    let mut marks = handles[0].get("k").await?.to_vec();
    marks.sort_unstable();
    ensure_eq!(marks, Vec::from_iter(0..40));
    Ok(())
}

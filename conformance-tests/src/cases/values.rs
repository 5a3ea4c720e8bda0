use super::prelude::*;

cases! { "values":
    keys_are_taken_literally: Literal,
    values_are_any_bytes: Literal,
    an_empty_value_is_not_a_missing_key: Literal,
    every_handle_sees_an_acknowledged_set: Linearizable,
    a_reader_never_sees_an_older_or_a_torn_value: Linearizable,
    check_needs_every_key: Linearizable,
    batches_keep_their_order: Linearizable,
    a_batch_that_is_read_again_and_again_shows_each_change: Linearizable,
    empty_batches_succeed: Wait,
    tasks_that_share_a_handle_get_their_own_replies: Sharing,
}

/// Keys that paths, patterns, SQL, C strings or some backend's bookkeeping would mistake.
pub(super) const ODD_KEYS: [&str; 27] = [
    "",
    "/",
    "a",
    "A",
    "a ",
    "/a",
    "a/",
    "a/b",
    "a//b",
    "a/../b",
    "-x",
    "-/a",
    "*",
    "?",
    "[a]",
    "{a}",
    "%",
    "_",
    "'",
    "\\",
    "\0",
    "a\0b",
    "\u{e9}",
    "e\u{301}",
    "init/",
    "refcount/",
    "rankstore/hello",
];

async fn keys_are_taken_literally(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    for (n, key) in ODD_KEYS.iter().enumerate() {
        ensure_eq!(reader.try_get(key).await?, None, "{key:?} before its set");
        writer.set(key, n.to_string().as_bytes()).await?;
    }
    ensure_eq!(
        reader.multi_get(&ODD_KEYS).await?,
        numbered("", ODD_KEYS.len())
    );
    Ok(())
}

async fn values_are_any_bytes(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    let every_byte: Vec<u8> = (0..=255).collect();
    for value in [
        &every_byte[..],
        b"\0",
        b"007",
        b"1e3",
        b" x\r\n",
        b"\xff\xfe",
    ] {
        writer.set("k", value).await?;
        ensure_eq!(reader.get("k").await?, value);
    }
    Ok(())
}

async fn an_empty_value_is_not_a_missing_key(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    writer.multi_set(&[("empty", b""), ("full", b"v")]).await?;
    ensure_eq!(reader.try_get("empty").await?, some(""));
    ensure_eq!(reader.try_get("missing").await?, None);
    ensure_eq!(reader.check(&["empty"]).await?, true);
    ensure_eq!(reader.multi_get(&["empty", "full"]).await?, ["", "v"]);
    let partial = reader.multi_get_for(&["empty", "missing"], Duration::ZERO);
    let error = fails_as(ErrorKind::Timeout, partial.await)?;
    ensure_eq!(error.missing_keys(), ["missing"]);
    Ok(())
}

async fn every_handle_sees_an_acknowledged_set(cx: &Context) -> Verdict {
    let handles = cx.handles(3).await?;
    for round in 0..200 {
        let value = round.to_string();
        handles[round % 3].set("k", value.as_bytes()).await?;
        ensure_eq!(handles[(round + 1) % 3].try_get("k").await?, some(value));
    }
    Ok(())
}

async fn a_reader_never_sees_an_older_or_a_torn_value(cx: &Context) -> Verdict {
    const LAST: u8 = 60;
    let racer = |n, store: Handle| async move {
        let mut newest = 0;
        while newest < LAST {
            if n == 0 {
                newest += 1;
                store.set("k", &[newest; 20_000]).await?;
                continue;
            }
            let value = store.get("k").await?;
            let version = value.first().copied().unwrap_or(0);
            ensure!(value == vec![version; 20_000], "a torn value was read");
            ensure!(version >= newest, "version {version} came after {newest}");
            newest = version;
        }
        Ok(())
    };
    race(&cx.handles(3).await?, racer).await.map(drop)
}

async fn check_needs_every_key(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    writer.set("a", b"1").await?;
    ensure_eq!(reader.check(&["a", "a"]).await?, true);
    ensure_eq!(reader.check(&["a", "b"]).await?, false);
    ensure_eq!(reader.check(&["b", "a"]).await?, false);
    ensure_eq!(reader.try_get("b").await?, None);
    Ok(())
}

async fn batches_keep_their_order(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    let pairs = [("b", &b"old"[..]), ("a", b"1"), ("b", b"2")];
    writer.multi_set(&pairs).await?;
    ensure_eq!(reader.multi_get(&["b", "a", "b"]).await?, ["2", "1", "2"]);
    Ok(())
}

async fn empty_batches_succeed(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    store.multi_set(&[]).await?;
    store.wait_for(&[], FOREVER).await?;
    store.wait_for(&[], Duration::ZERO).await?;
    ensure_eq!(store.check(&[]).await?, true);
    ensure_eq!(store.multi_get_for(&[], FOREVER).await?.len(), 0);
    Ok(())
}

async fn tasks_that_share_a_handle_get_their_own_replies(cx: &Context) -> Verdict {
    let racer = |n, store: Handle| async move {
        for round in 0..10 {
            let (key, value) = (format!("k{n}"), format!("{n}:{round}"));
            store.set(&key, value.as_bytes()).await?;
            ensure_eq!(store.get(&key).await?, value);
        }
        Ok(())
    };
    race(&vec![cx.open().await?; 64], racer).await.map(drop)
}

async fn a_batch_that_is_read_again_and_again_shows_each_change(cx: &Context) -> Verdict {
    let (writer, reader) = cx.pair().await?;
    let keys = Vec::from_iter((0..200).map(|n| format!("rank/{n:03}")));
    let (keys, mut values) = (
        Vec::from_iter(keys.iter().map(String::as_str)),
        vec![vec![7; 400]; 200],
    );
    let pairs = keys.iter().copied().zip(values.iter().map(Vec::as_slice));
    writer.multi_set(&Vec::from_iter(pairs)).await?;
    for changed in [0, 100, 199] {
        values[changed] = b"new".into();
        writer.set(keys[changed], b"new").await?;
        for _ in 0..8 {
            ensure!(
                reader.multi_get(&keys).await? == values,
                "a stale batch after a set of key {changed}"
            );
        }
    }
    if let Some(deletion) = writer.as_key_deletion() {
        deletion.delete_key(keys[50]).await?;
        ensure!(
            !reader.check(&keys).await?,
            "a batch was whole after a deletion"
        );
    }
    Ok(())
}

use super::prelude::*;
use crate::Deviation;

cases! { "counters":
    a_counter_is_decimal_text: Add,
    the_whole_i64_range_is_exact: Add,
    other_values_are_refused_and_kept: Add,
    loosely_written_integers: Add,
    overflow: Add,
    racing_adds_each_count_once: Add,
}

async fn a_counter_is_decimal_text(cx: &Context) -> Verdict {
    let (first, second) = cx.pair().await?;
    ensure_eq!(first.add("n", 2).await?, 2);
    ensure_eq!(second.add("n", 3).await?, 5);
    ensure_eq!(first.get("n").await?, "5");
    first.set("n", b"-40").await?;
    ensure_eq!(second.add("n", -2).await?, -42);
    ensure_eq!(first.add("zero", 0).await?, 0);
    ensure_eq!(second.try_get("zero").await?, some("0"));
    Ok(())
}

async fn the_whole_i64_range_is_exact(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let mut sum = 0;
    let past_doubles = (1 << 53) + 1;
    for delta in [
        past_doubles,
        -past_doubles,
        i64::MAX,
        -1,
        i64::MIN,
        2,
        i64::MIN,
        1,
    ] {
        sum += delta;
        ensure_eq!(store.add("n", delta).await?, sum);
        ensure_eq!(store.get("n").await?, sum.to_string());
    }
    Ok(())
}

async fn refused(store: &Handle, value: &[u8], delta: i64) -> Verdict {
    store.set("n", value).await?;
    let error = fails_as(ErrorKind::NotAnInteger, store.add("n", delta).await)?;
    ensure!(!error.outcome_unknown(), "{error} leaves the outcome open");
    ensure_eq!(store.try_get("n").await?, some(value));
    Ok(())
}

async fn other_values_are_refused_and_kept(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for value in [
        &b""[..],
        b"abc",
        b"-",
        b"--1",
        b"\xff",
        b"9223372036854775808",
    ] {
        refused(&store, value, 1).await?;
    }
    ensure_eq!(store.add("other", 1).await?, 1);
    Ok(())
}

async fn loosely_written_integers(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    let texts = [
        " 12", "12 ", "12abc", "+5", "007", "-0", "1.9", "0x10", "1e3",
    ];
    for (text, read_as) in texts.into_iter().zip([12, 12, 12, 5, 7, 0, 1, 0, 1]) {
        if cx.deviates(Deviation::LenientIntegers) {
            store.set("n", text.as_bytes()).await?;
            ensure_eq!(store.add("n", 1).await?, read_as + 1, "{text:?} + 1");
        } else {
            refused(&store, text.as_bytes(), 1).await?;
        }
    }
    Ok(())
}

async fn overflow(cx: &Context) -> Verdict {
    let store = cx.open().await?;
    for (start, delta) in [(i64::MAX, 1), (i64::MIN, -1), (-1, i64::MIN)] {
        let text = start.to_string();
        if cx.deviates(Deviation::WrappingAdd) {
            store.set("n", text.as_bytes()).await?;
            ensure_eq!(store.add("n", delta).await?, start.wrapping_add(delta));
        } else {
            refused(&store, text.as_bytes(), delta).await?;
        }
    }
    Ok(())
}

async fn racing_adds_each_count_once(cx: &Context) -> Verdict {
    let racer = |_, store: Handle| async move {
        let mut sums = Vec::new();
        for _ in 0..50 {
            sums.push(store.add("n", 1).await?);
        }
        Ok(sums)
    };
    let mut sums = race(&cx.handles(8).await?, racer).await?.concat();
    sums.sort_unstable();
    ensure!(sums.into_iter().eq(1..=400), "two adds returned one sum");
    Ok(())
}

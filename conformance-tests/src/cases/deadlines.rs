use std::fmt::Debug;
use std::time::Instant;

use store_core::{Error, Result};

use super::prelude::*;

cases! { "deadlines":
    a_timeout_names_the_missing_keys_the_store_and_the_time: Deadline,
    the_handles_timeout_is_the_default: Deadline,
    a_wait_of_zero_looks_once: Deadline,
    huge_timeouts_do_not_overflow: Deadline,
    a_wake_up_at_the_deadline_confuses_no_later_call: Deadline,
}

/// The contract's second of grace, and room for a busy machine.
pub(super) const OVERRUN: Duration = Duration::from_secs(1 + 4);

/// The error of a call that must time out, neither early nor much too late.
pub(super) async fn times_out<T: Debug>(
    timeout: Duration,
    call: impl Future<Output = Result<T>>,
) -> Verdict<Error> {
    let started = Instant::now();
    let error = fails_as(ErrorKind::Timeout, call.await)?;
    let waited = started.elapsed();
    let is_on_time = (timeout..timeout + OVERRUN).contains(&waited);
    ensure!(is_on_time, "a deadline of {timeout:?} took {waited:?}");
    Ok(error)
}

async fn a_timeout_names_the_missing_keys_the_store_and_the_time(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    writer.set("early", b"v").await?;
    let keys = ["early", "never", "late"];
    let timeout = Duration::from_secs(1);
    let (waited, read, written) = tokio::join!(
        times_out(timeout, store.wait_for(&keys, timeout)),
        times_out(timeout, store.multi_get_for(&keys, timeout)),
        writer.set("late", b"v"),
    );
    written?;
    for error in [waited?, read?] {
        ensure_eq!(error.missing_keys(), ["never"]);
        ensure!(!error.outcome_unknown(), "{error} is about a read");
        ensure!(!error.is_unanswered(), "{error} got its answer");
        let text = error.to_string();
        for part in ["never", store.info().url(), "timed out after "] {
            ensure!(text.contains(part), "{text:?} lacks {part:?}");
        }
    }
    Ok(())
}

async fn the_handles_timeout_is_the_default(cx: &Context) -> Verdict {
    let timeout = Duration::from_millis(1500);
    let store = cx.open_with(timeout).await?;
    ensure_eq!(store.info().timeout(), timeout);
    let (read, waited) = tokio::join!(
        times_out(timeout, store.get("k")),
        times_out(timeout, store.wait(&["k"])),
    );
    ensure_eq!(read?.missing_keys(), waited?.missing_keys());
    Ok(store.set("k", b"v").await?)
}

async fn a_wait_of_zero_looks_once(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    times_out(Duration::ZERO, store.wait_for(&["k"], Duration::ZERO)).await?;
    times_out(Duration::ZERO, store.get_for("k", Duration::ZERO)).await?;
    writer.set("k", b"v").await?;
    store.wait_for(&["k"], Duration::ZERO).await?;
    ensure_eq!(store.get_for("k", Duration::ZERO).await?, "v");
    Ok(())
}

async fn huge_timeouts_do_not_overflow(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    let huge = [FOREVER, FOREVER / 2, Duration::from_secs(u32::MAX.into())];
    for (key, timeout) in ["a", "b", "c"].into_iter().zip(huge) {
        let mut reading = Box::pin(store.get_for(key, timeout));
        stays_pending(&mut reading).await?;
        writer.set(key, b"v").await?;
        ensure_eq!(reading.await?, "v");
    }
    Ok(())
}

async fn a_wake_up_at_the_deadline_confuses_no_later_call(cx: &Context) -> Verdict {
    let (writer, store) = cx.pair().await?;
    writer.set("y", b"why").await?;
    for (round, x) in (0..).zip(numbered("x", 100)) {
        let timeout = Duration::from_millis(2);
        let late_set = async {
            // Sweeps the set across the moment of the deadline.
            tokio::time::sleep(Duration::from_micros(round * 40)).await;
            writer.set(&x, b"ex").await
        };
        let (read, written) = tokio::join!(store.get_for(&x, timeout), late_set);
        written?;
        match read {
            Ok(value) => ensure_eq!(value, "ex"),
            failed => drop(fails_as(ErrorKind::Timeout, failed)?),
        }
        ensure_eq!(store.get("y").await?, "why");
        fails_as(ErrorKind::Timeout, store.wait_for(&["z"], timeout).await)?;
    }
    Ok(())
}

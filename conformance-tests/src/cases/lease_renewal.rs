//! Leases over time. Each of these cases takes about one `ttl`.

use std::time::Instant;

use tokio::runtime::{Builder, Runtime};

use super::deadlines::{OVERRUN, times_out};
use super::leases::{LONG_TTL, held_names, hold, is_lost, until_none_is_held};
use super::prelude::*;
use crate::context::optional_hook;

cases! { "leases":
    a_frozen_holder_loses_its_lease_in_time_and_knows_it: Lease needs Leasing,
    a_blocked_runtime_or_a_dropped_handle_loses_none: Lease needs Leasing + NoPrefix,
    a_holder_learns_of_its_loss_without_the_store: Lease needs Leasing + Stall + NoPrefix,
    renewals_outlast_a_cut: Lease needs Leasing + CutConnections + NoPrefix,
    renewals_replace_a_silent_connection: Lease needs Leasing + SilenceConnections + NoPrefix,
    acquiring_replaces_a_silent_connection: Lease needs Leasing + SilenceConnections + NoPrefix,
}

/// For a lease that is meant to run out.
const SHORT_TTL: Duration = Duration::from_millis(500);
/// For one that is not. A busy machine may hold a renewal up for a second.
const STEADY_TTL: Duration = Duration::from_secs(3);

/// The store's shortest `ttl` that is at least `wanted`.
fn ttl_of(store: &Handle, wanted: Duration) -> Verdict<Duration> {
    need::<dyn Leasing>(store)?;
    Ok(wanted.max(store.info().limits().min_lease_ttl.unwrap_or_default()))
}

/// A runtime whose tasks stand still, except during [`run`](Self::run).
struct PausedRuntime(Option<Runtime>);

impl PausedRuntime {
    fn new() -> Verdict<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        Ok(Self(Some(
            runtime.map_err(|cause| Stop::failed(cause.to_string()))?,
        )))
    }

    fn run<T: Send>(&self, work: impl Future<Output = Verdict<T>> + Send) -> Verdict<T> {
        let running = || self.0.as_ref().map(|runtime| runtime.block_on(work));
        let joining = || std::thread::scope(|scope| scope.spawn(running).join());
        let ended =
            tokio::task::block_in_place(joining).map_err(|panic| Stop::panicked(&*panic))?;
        ended.ok_or_else(|| Stop::failed("the runtime is gone".into()))?
    }
}

impl Drop for PausedRuntime {
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

async fn a_frozen_holder_loses_its_lease_in_time_and_knows_it(cx: &Context) -> Verdict {
    let (rival, store) = cx.pair().await?;
    let (ttl, asked) = (ttl_of(&rival, SHORT_TTL)?, Instant::now());
    let frozen = hold(&store, "l", ttl).await?;
    frozen.stop_renewing();
    let granted = Instant::now();
    until_none_is_held(&rival).await?;
    let (at_most, at_least) = (asked.elapsed(), granted.elapsed());
    ensure!(
        is_lost(&frozen),
        "the name was free before its holder had lost it"
    );
    let is_on_time = ttl <= at_most && at_least < ttl + OVERRUN;
    ensure!(is_on_time, "a ttl of {ttl:?} ran out after {at_least:?}");

    let successor = hold(&rival, "l", LONG_TTL).await?;
    ensure!(successor.token() > frozen.token(), "the token did not grow");
    // On a busy machine this may outlast the short ttl, which is all the time that it has.
    let _ = frozen.release().await;
    store.close().await?;
    ensure_eq!(
        held_names(&rival, "").await?,
        ["l"],
        "what a late release left"
    );
    Ok(())
}

/// Watches for longer than `leases` would last without renewals, which must not count as changes.
async fn stay_held(observer: &Handle, leases: &[&Lease], ttl: Duration) -> Verdict {
    let (leasing, timeout) = (need::<dyn Leasing>(observer)?, ttl + ttl / 8);
    let seen = leasing.leases("").await?;
    ensure_eq!(seen.len(), leases.len(), "the leases that are held");
    let watched = times_out(timeout, leasing.leases_changed(&seen, timeout)).await;
    let is_any_lost = leases.iter().any(|lease| is_lost(lease));
    ensure!(!is_any_lost, "a lease was not renewed");
    watched.map(drop)
}

async fn a_blocked_runtime_or_a_dropped_handle_loses_none(cx: &Context) -> Verdict {
    let (observer, runtime) = (cx.open().await?, PausedRuntime::new()?);
    let ttl = ttl_of(&observer, STEADY_TTL)?;
    let (store, blocked) = runtime.run(async {
        let store = cx.open_unshared().await?;
        let lease = hold(&store, "blocked", ttl).await?;
        Ok((store, lease))
    })?;
    let orphan = hold(&cx.open_unshared().await?, "dropped", ttl).await?;
    stay_held(&observer, &[&blocked, &orphan], ttl).await?;
    orphan.release().await?;
    runtime.run(async { Ok(store.close().await?) })?;
    ensure_eq!(held_names(&observer, "").await?.len(), 0, "what is left");
    Ok(())
}

async fn a_holder_learns_of_its_loss_without_the_store(cx: &Context) -> Verdict {
    let (faults, store) = (cx.faults()?, cx.open().await?);
    let ttl = ttl_of(&store, SHORT_TTL)?;
    let lease = hold(&store, "l", ttl).await?;
    cx.hooked(faults.stall().await)?;
    let noticed = tokio::time::timeout(ttl + OVERRUN, lease.lost()).await;
    faults.resume().await?;
    ensure!(
        noticed.is_ok(),
        "a lease outlived its ttl on a stalled store"
    );
    until_none_is_held(&store).await?;
    ensure!(is_lost(&lease), "a lost lease came back");
    Ok(())
}

async fn renewals_outlast_a_cut(cx: &Context) -> Verdict {
    let (faults, store) = (cx.faults()?, cx.open().await?);
    let ttl = ttl_of(&store, STEADY_TTL)?;
    let lease = hold(&store, "l", ttl).await?;
    cx.hooked(faults.cut_connections().await)?;
    stay_held(&cx.open().await?, &[&lease], ttl).await
}

async fn renewals_replace_a_silent_connection(cx: &Context) -> Verdict {
    let (faults, store) = (cx.faults()?, cx.open().await?);
    let ttl = ttl_of(&store, STEADY_TTL)?;
    let lease = hold(&store, "l", ttl).await?;
    optional_hook(faults.silence_connections().await)?;
    stay_held(&cx.open().await?, &[&lease], ttl).await
}

/// A member that has lost its lease has little time to get another.
async fn acquiring_replaces_a_silent_connection(cx: &Context) -> Verdict {
    let (faults, store) = (cx.faults()?, cx.open().await?);
    let ttl = ttl_of(&store, STEADY_TTL)?;
    hold(&store, "l", ttl).await?.release().await?;
    optional_hook(faults.silence_connections().await)?;
    let Ok(held) = tokio::time::timeout(ttl, hold(&store, "l", ttl)).await else {
        return Err(Stop::failed(
            "acquiring stayed on a silent connection for a whole ttl".into(),
        ));
    };
    Ok(held?.release().await?)
}

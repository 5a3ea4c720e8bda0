//! Runs the conformance suite on a live store.

use std::sync::Arc;

use crate::{Error, ErrorKind, Registry, Store, StoreExt, StoreUrl, TcpStore};
use conformance_tests::{Deviation, Fixture, Outcome, Suite, unique_name};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::exit::{Answer, Failure};
use super::output;

pub async fn run(registry: &Registry, mut url: StoreUrl, json: bool) -> Result<Answer, Failure> {
    if url.scheme() == "hash" && url.authority().is_empty() {
        // Without a name, each handle would get a table of its own.
        url = url.with_authority(unique_name());
    }
    let prefix = format!("rankstore-conform-{}", unique_name());
    let url = url.with_prefix(&prefix);
    let scratch = registry.open_url(url.clone()).await?;
    let reported = report(&suite(registry.clone(), &scratch, url), &scratch, json).await;
    let is_clean = scratch
        .as_key_listing()
        .and(scratch.as_key_deletion())
        .is_some()
        || scratch.as_prefix_deletion().is_some();
    if !is_clean {
        eprintln!("rankstore: this store cannot list or delete, so keys remain under {prefix}/");
    }
    scratch.close().await?;
    reported
}

fn suite(registry: Registry, scratch: &Arc<dyn Store>, url: StoreUrl) -> Suite {
    let fresh_store = move || {
        let (registry, url) = (registry.clone(), url.clone().with_prefix(&unique_name()));
        std::future::ready(Ok(Fixture::new(move |timeout| {
            let (registry, url) = (registry.clone(), url.clone().with_timeout(timeout));
            async move { registry.open_url(url).await }
        })))
    };
    let suite = Suite::new("store", fresh_store).expecting(&scratch.capabilities());
    if scratch.backend::<TcpStore>().is_none() {
        return suite;
    }
    let suite = (suite.deviating(Deviation::LenientIntegers)).deviating(Deviation::WrappingAdd);
    match scratch.backend().is_some_and(TcpStore::speaks_c10d) {
        true => suite.deviating(Deviation::PrefixDeletionKeepsQueues),
        false => suite,
    }
}

async fn report(suite: &Suite, scratch: &Arc<dyn Store>, json: bool) -> Result<Answer, Failure> {
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    let mut cases = Vec::new();
    for case in suite.every_case() {
        let name = case.name().trim_start_matches("store::").to_owned();
        let outcome = tokio::task::spawn_blocking(move || case.run()).await;
        let outcome = outcome.map_err(|cause| Error::new(ErrorKind::Io, cause.to_string()))?;
        let (word, count, detail) = match outcome {
            Outcome::Passed => ("passed", &mut passed, None),
            Outcome::Skipped(reason) => ("skipped", &mut skipped, Some(reason)),
            Outcome::Failed(how) => ("failed", &mut failed, Some(how)),
            other => ("failed", &mut failed, Some(format!("{other:?}"))),
        };
        *count += 1;
        clear(scratch).await?;
        if json {
            cases.push(json!({"name": name, "outcome": word, "detail": detail}));
        } else {
            let detail = detail.map_or(String::new(), |detail| format!(": {detail}"));
            output::line(format_args!("{word:<8}{name}{detail}"))?;
        }
    }
    if json {
        let counts =
            json!({"passed": passed, "failed": failed, "skipped": skipped, "cases": cases});
        output::json(&counts)?;
    } else {
        output::line(format_args!(
            "{passed} passed, {failed} failed, {skipped} skipped"
        ))?;
    }
    Ok((failed == 0).into())
}

async fn clear(scratch: &Arc<dyn Store>) -> crate::Result<()> {
    if let Some(deletion) = scratch.as_prefix_deletion() {
        return deletion.delete_prefix("").await.map(drop);
    }
    // Queues cannot be listed, but a case that passes leaves its own empty.
    let (Some(listing), Some(deletion)) = (scratch.as_key_listing(), scratch.as_key_deletion())
    else {
        return Ok(());
    };
    let keys = stream::iter(listing.list_keys("").await?).map(Ok);
    keys.try_for_each_concurrent(256, |key| async move {
        deletion.delete_key(&key).await.map(drop)
    })
    .await
}

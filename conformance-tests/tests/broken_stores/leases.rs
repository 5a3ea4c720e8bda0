//! Sources of leases with one flaw each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use conformance_tests::{Fixture, Outcome, Suite};
use parking_lot::Mutex;
use store_core::backend::{Driven, Driver, LeaseClaim, LeaseSource, outage};
use store_core::{Bytes, Leases, Result, Store, StoreInfo, async_trait};
use store_hash::HashStore;
use tokio::runtime::Handle;

use crate::network::Network;
use crate::{SHORT_PATIENCE, failure, run};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    GrantsTwice,
    WritesAKey,
    FoldsCase,
    StopsAtAPage,
    RenewsOnTheCallersRuntime,
    ExpiresEarly,
    NeverExpires,
    RepeatsTokens,
    IgnoresRelease,
    ReleasesAnothers,
    WatchesOnlyArrivals,
    RenewalChangesToken,
    KeepsItsConnection,
}

struct Held {
    claim: LeaseClaim,
    token: u64,
    end: Instant,
}

#[derive(Default)]
struct Server {
    keys: HashStore,
    leases: Mutex<BTreeMap<String, Held>>,
    last_token: AtomicU64,
    network: Network,
}

#[derive(Clone)]
struct FlawedDriver {
    flaw: Flaw,
    server: Arc<Server>,
    runtime: Handle,
    /// How many cuts and silencings came before it was made.
    faults_before: (u32, u32),
}

impl FlawedDriver {
    fn new(flaw: Flaw, server: Arc<Server>) -> Self {
        let Network {
            cuts, silencings, ..
        } = &server.network;
        Self {
            flaw,
            runtime: Handle::current(),
            faults_before: (cuts.load(SeqCst), silencings.load(SeqCst)),
            server,
        }
    }

    async fn on_leases<T>(
        &self,
        action: impl FnOnce(&mut BTreeMap<String, Held>) -> T,
    ) -> Result<T> {
        let network = &self.server.network;
        // As a connection's task would.
        self.runtime
            .spawn(async {})
            .await
            .map_err(|cause| outage("server", cause))?;
        network.until_flowing().await;
        if network.silencings.load(SeqCst) != self.faults_before.1 {
            std::future::pending::<()>().await;
        }
        if network.cuts.load(SeqCst) != self.faults_before.0
            && self.flaw == Flaw::KeepsItsConnection
        {
            return Err(outage("server", "cut"));
        }
        let mut leases = self.server.leases.lock();
        leases.retain(|_, held| held.end > Instant::now() || self.flaw == Flaw::NeverExpires);
        Ok(action(&mut leases))
    }

    fn end(&self, claim: &LeaseClaim) -> Instant {
        Instant::now()
            + claim.ttl
                / if self.flaw == Flaw::ExpiresEarly {
                    100
                } else {
                    1
                }
    }
}

#[async_trait]
impl LeaseSource for FlawedDriver {
    async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
        let mut own = Self::new(self.flaw, Arc::clone(&self.server));
        match self.flaw {
            Flaw::RenewsOnTheCallersRuntime => own.runtime = self.runtime.clone(),
            Flaw::KeepsItsConnection => own.faults_before = self.faults_before,
            _ => {}
        }
        Ok(Arc::new(own))
    }

    async fn acquire(&self, claim: &LeaseClaim) -> Result<Option<u64>> {
        if self.flaw == Flaw::WritesAKey {
            self.server.keys.set(&claim.name, &claim.value).await?;
        }
        self.on_leases(|leases| {
            let step = u64::from(self.flaw != Flaw::RepeatsTokens);
            let held = leases.entry(claim.name.clone()).or_insert_with(|| Held {
                claim: claim.clone(),
                token: self.server.last_token.fetch_add(step, SeqCst) + 1,
                end: self.end(claim),
            });
            (held.claim.holder == claim.holder || self.flaw == Flaw::GrantsTwice).then(|| {
                held.end = self.end(claim);
                held.token
            })
        })
        .await
    }

    async fn renew(&self, claim: &LeaseClaim) -> Result<bool> {
        self.on_leases(|leases| match leases.get_mut(&claim.name) {
            Some(held) if held.claim.holder == claim.holder => {
                held.end = self.end(claim);
                held.token += u64::from(self.flaw == Flaw::RenewalChangesToken);
                true
            }
            _ => false,
        })
        .await
    }

    async fn release(&self, claim: &LeaseClaim) -> Result<()> {
        let stays = |name: &String, held: &mut Held| match self.flaw {
            Flaw::IgnoresRelease => true,
            Flaw::ReleasesAnothers => *name != claim.name,
            _ => held.claim.holder != claim.holder,
        };
        self.on_leases(|leases| leases.retain(stays)).await
    }

    async fn list(&self, prefix: &str) -> Result<Leases> {
        let matches = |name: &str| match self.flaw {
            Flaw::FoldsCase => name.to_lowercase().starts_with(&prefix.to_lowercase()),
            _ => name.starts_with(prefix),
        };
        let most = if self.flaw == Flaw::StopsAtAPage {
            4
        } else {
            usize::MAX
        };
        self.on_leases(|leases| {
            let listed = leases.iter().filter(|(name, _)| matches(name)).take(most);
            let owned = |(name, held): (&String, &Held)| {
                (name.clone(), held.token, held.claim.value.clone())
            };
            Leases::new(prefix, listed.map(owned))
        })
        .await
    }

    async fn until_change(&self, seen: &Leases) -> Result<()> {
        loop {
            tokio::time::sleep(Duration::from_millis(5)).await;
            if self.flaw != Flaw::WatchesOnlyArrivals
                || LeaseSource::list(self, seen.prefix()).await?.len() > seen.len()
            {
                return Ok(());
            }
        }
    }
}

/// It has as much of keys as the cases on leases need.
#[async_trait]
impl Driver for FlawedDriver {
    async fn read(&self, keys: &[&str]) -> Result<Vec<Option<Bytes>>> {
        Ok(vec![self.server.keys.try_get(keys[0]).await?])
    }

    async fn presence(&self, _: &[&str]) -> Result<Vec<bool>> {
        unreachable!()
    }

    async fn until_present(&self, _: &[&str]) -> Result<()> {
        unreachable!()
    }

    async fn write(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        self.server.keys.multi_set(pairs).await
    }

    async fn add(&self, _: &str, _: i64) -> Result<i64> {
        unreachable!()
    }

    async fn compare_set(&self, _: &str, _: &[u8], _: &[u8]) -> Result<Option<Bytes>> {
        unreachable!()
    }

    fn offer_leases(self: Arc<Self>) -> Option<Arc<dyn LeaseSource>> {
        Some(self)
    }

    async fn leave(&self) -> Result<()> {
        Ok(())
    }
}

fn suite(flaw: Flaw) -> Suite {
    Suite::new("flawed", move || async move {
        let server = Arc::<Server>::default();
        let network = server.network.clone();
        let fixture = Fixture::new(move |timeout| {
            let driver = FlawedDriver::new(flaw, Arc::clone(&server));
            let store = Driven::new(driver, StoreInfo::new("flawed://").with_timeout(timeout));
            std::future::ready(Ok(Arc::new(store) as Arc<dyn Store>))
        });
        Ok(fixture.with_faults(network))
    })
}

const FROZEN: &str = "a_frozen_holder_loses_its_lease_in_time_and_knows_it";
const BLOCKED: &str = "a_blocked_runtime_or_a_dropped_handle_loses_none";

/// Each flaw, the case that catches it, and a part of the complaint.
#[rustfmt::skip]
const CAUGHT: [(Flaw, &str, &str); 19] = [
    (Flaw::GrantsTwice, "a_name_has_one_holder", "two holders"),
    (Flaw::GrantsTwice, "racers_get_a_name_in_turn_with_growing_tokens", "number of holders"),
    (Flaw::WritesAKey, "they_are_not_keys", "read as a key"),
    (Flaw::FoldsCase, "listing_is_literal_and_stays_within_the_prefix", "under \"A\""),
    (Flaw::StopsAtAPage, "listing_goes_past_a_page", "l5"),
    (Flaw::RenewsOnTheCallersRuntime, BLOCKED, "not renewed"),
    (Flaw::ExpiresEarly, FROZEN, "before its holder had lost it"),
    (Flaw::NeverExpires, FROZEN, "hung"),
    (Flaw::RepeatsTokens, "racers_get_a_name_in_turn_with_growing_tokens", "came after"),
    (Flaw::IgnoresRelease, "a_name_has_one_holder", "was refused"),
    (Flaw::IgnoresRelease, "closing_ends_the_handles_own", "what close() left"),
    (Flaw::IgnoresRelease, "a_dropped_lease_or_call_frees_the_name", "hung"),
    (Flaw::ReleasesAnothers, FROZEN, "late release"),
    (Flaw::WatchesOnlyArrivals, "a_watcher_misses_no_last_change", "hung"),
    (Flaw::WatchesOnlyArrivals, FROZEN, "hung"),
    (Flaw::RenewalChangesToken, BLOCKED, "expected Timeout"),
    (Flaw::KeepsItsConnection, "renewals_outlast_a_cut", "not renewed"),
    (Flaw::KeepsItsConnection, "renewals_replace_a_silent_connection", "not renewed"),
    (Flaw::KeepsItsConnection, "acquiring_replaces_a_silent_connection", "stayed on a silent"),
];

// Side by side, since most of their time is spent waiting.
#[test]
fn each_flaw_is_caught() {
    std::thread::scope(|scope| {
        for (flaw, case, complaint) in CAUGHT {
            scope.spawn(move || {
                let suite = match complaint {
                    "hung" => suite(flaw).with_patience(SHORT_PATIENCE),
                    _ => suite(flaw),
                };
                let how = failure(run(suite, &format!("leases::{case}")), flaw);
                assert!(how.contains(complaint), "{flaw:?}: {how}");
            });
        }
    });
}

#[test]
fn the_cases_pass_without_a_flaw() {
    let mut cases = suite(Flaw::None).expecting(&["Leasing"]).cases();
    cases.retain(|case| case.name().starts_with("flawed::leases::"));
    assert!(!cases.is_empty());
    std::thread::scope(|scope| {
        for case in &cases {
            scope.spawn(move || assert_eq!(case.run(), Outcome::Passed, "{}", case.name()));
        }
    });
}

//! Keeping a job off a host by hand.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use store_coord::supervised::amend;
use store_core::text::counted;
use store_core::{Error, ErrorKind, Result, Store};

use crate::policy::membership_name;
use crate::render::{shown, some_of};
use crate::report::{JobReport, NodeState};
use crate::run::Run;

/// All agents read the list with the job's record.
const MOST_DRAINED: usize = 256;
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The host that was `typed`, as the job knows it. Case does not matter, nor does a domain that only one side gives.
fn find_host(report: &JobReport, typed: &str) -> Result<String> {
    let blamed = report
        .history
        .attempts()
        .iter()
        .filter_map(|entry| entry.cause.as_ref()?.host.as_deref());
    let marked = report
        .drained
        .iter()
        .chain(&report.bad_hosts)
        .map(String::as_str);
    let known = BTreeSet::from_iter(
        report
            .agents()
            .map(|(host, _)| host)
            .chain(marked)
            .chain(blamed),
    );
    let typed = typed.trim();
    let plain = |name: &str| name.trim_matches(['[', ']', '.']).to_lowercase();
    let is_short_for = |short: &str, long: &str| {
        long.parse::<std::net::IpAddr>().is_err() && long.split('.').next() == Some(short)
    };
    let is_alike = |host: &&str| {
        let (host, typed) = (plain(host), plain(typed));
        host == typed || is_short_for(&host, &typed) || is_short_for(&typed, &host)
    };
    let list = |hosts: &[&str]| some_of(hosts.iter().map(|host| shown(host)), hosts.len());
    let (id, name) = (shown(&report.summary.id), shown(typed));
    match &Vec::from_iter(known.iter().copied().filter(is_alike))[..] {
        _ if known.contains(typed) => Ok(typed.to_owned()),
        [only] => Ok((*only).to_owned()),
        [] if known.is_empty() => Err(refusal(format!(
            "the job \"{id}\" has no host \"{name}\", nor any other"
        ))),
        [] => Err(refusal(format!(
            "the job \"{id}\" has no host \"{name}\"; it has {}",
            list(&Vec::from_iter(known))
        ))),
        several => Err(refusal(format!(
            "\"{name}\" may mean any of {}",
            list(several)
        ))),
    }
}

/// Adds `host` to those that are `drained`, unless the job cannot do without it.
fn add(report: &JobReport, drained: &mut Vec<String>, host: &str) -> Result<()> {
    if drained.iter().any(|known| known == host) {
        return Ok(());
    }
    let (id, state) = (shown(&report.summary.id), report.summary.state);
    if !state.is_alive() {
        return Err(refusal(format!(
            "the job \"{id}\" has no agents: its state is {}",
            state.name()
        )));
    }
    if drained.len() >= MOST_DRAINED {
        return Err(refusal(format!(
            "the job \"{id}\" has {MOST_DRAINED} drained hosts, and can have no more"
        )));
    }
    drained.push(host.to_owned());
    let left = report.agents().filter(|(host, state)| {
        !matches!(
            state,
            NodeState::Silent | NodeState::Gone | NodeState::Finished
        ) && !drained.iter().any(|known| known == host)
    });
    match left.count() as u64 {
        left if left < report.min_nodes.into() => Err(refusal(format!(
            "without {}, the job \"{id}\" would have {}, and it needs {}; start a spare first",
            shown(host),
            counted(left, "node"),
            report.min_nodes
        ))),
        _ => Ok(()),
    }
}

/// A host that was drained or undrained.
#[derive(Debug)]
pub struct Drain {
    /// Its name in the job.
    pub host: String,
    /// Whether its agent hosts the job's store, and so must stay.
    pub hosts_store: bool,
    /// All hosts of the job that are now drained.
    pub drained: Vec<String>,
}

impl Drain {
    async fn change(
        store: &Arc<dyn Store>,
        report: &JobReport,
        host: String,
        change: impl Fn(&mut Vec<String>, &str) -> Result<()>,
    ) -> Result<Self> {
        let name = membership_name(&report.summary.id);
        let amending = amend(&**store, &name, |drained, state| {
            let mut run = Run::from_state(state);
            run.hosts.forget(&host);
            *state = run.to_state();
            change(drained, &host)
        });
        Ok(Self {
            drained: amending.await?,
            hosts_store: report.summary.run.store_host.as_ref() == Some(&host),
            host,
        })
    }

    /// Has the job leave the host, and keep off it.
    pub async fn begin(store: &Arc<dyn Store>, id: &str, host: &str) -> Result<Self> {
        let report = JobReport::read(store, id).await?;
        let host = find_host(&report, host)?;
        Self::change(store, &report, host, |drained, host| {
            add(&report, drained, host)
        })
        .await
    }

    /// Ends when the job has no workers on the host.
    pub async fn until_idle(&self, store: &Arc<dyn Store>, id: &str) -> Result<()> {
        let is_busy = |(host, state): (&str, NodeState)| {
            host == self.host && matches!(state, NodeState::Running | NodeState::Stopping)
        };
        while JobReport::read(store, id).await?.agents().any(is_busy) {
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    /// Lets the job use the host again, also if it had counted as bad.
    pub async fn undo(store: &Arc<dyn Store>, id: &str, host: &str) -> Result<Self> {
        let report = JobReport::read(store, id).await?;
        let host = find_host(&report, host)?;
        Self::change(store, &report, host, |drained, host| {
            drained.retain(|known| known != host);
            Ok(())
        })
        .await
    }
}

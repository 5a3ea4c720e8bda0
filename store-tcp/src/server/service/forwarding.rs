//! The commands that are on their way to an upstream, each in a task of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, ErrorKind};
use store_hash::machine::Caller;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::peer::{PeerId, SessionId};
use crate::protocol::native::{RefusalKind, Refused};
use crate::server::upstream::{Asker, Outcome, Request, Upstream};

/// A stock client's wait that has not ended by then counts as parked, and its next requests are read.
const TIME_TO_PARK: Duration = Duration::from_millis(50);
/// Clients are not read while requests on their way take more than one part in so many of the memory.
const REQUEST_SHARE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    /// A native client's. Unlike another write, it is called off once nobody can take its item.
    Pop,
    Wait,
    Barrier,
}

pub(super) struct Pending {
    /// It tells this request from an earlier one of the same caller.
    serial: u64,
    pub(super) kind: Kind,
    is_parked: bool,
    task: AbortHandle,
}

/// What a task reports.
pub(in crate::server) struct Progress {
    pub(super) caller: Caller<SessionId>,
    serial: u64,
    /// Without one, it is parked.
    pub(super) outcome: Option<Result<Outcome, Refused>>,
}

pub(super) struct Forwarding {
    pub(super) upstream: Arc<Upstream>,
    pending: BTreeMap<Caller<SessionId>, Pending>,
    /// The memory of each request that is neither done nor parked, whether or not its caller is left.
    unsettled: BTreeMap<u64, usize>,
    pub(super) bytes: usize,
    last_serial: u64,
    report: mpsc::UnboundedSender<Progress>,
    /// The connections that wait for there to be less on its way.
    pub(super) held_back: Vec<PeerId>,
    pub(super) loss: Option<String>,
}

fn refusal(error: Error) -> Refused {
    let kind = match error.kind() {
        _ if error.outcome_unknown() => RefusalKind::Forgotten,
        ErrorKind::NotAnInteger => RefusalKind::NotAnInteger,
        ErrorKind::TooLarge => RefusalKind::TooLarge,
        ErrorKind::Unsupported => RefusalKind::Unsupported,
        _ => RefusalKind::Other,
    };
    Refused::new(kind, format!("the server's upstream says: {error}"))
}

impl Forwarding {
    pub(super) fn new(upstream: Arc<Upstream>, report: mpsc::UnboundedSender<Progress>) -> Self {
        Self {
            upstream,
            pending: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            bytes: 0,
            last_serial: 0,
            report,
            held_back: Vec::new(),
            loss: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.unsettled.len()
    }

    pub(super) fn has(&self, caller: Caller<SessionId>) -> bool {
        self.pending.contains_key(&caller)
    }

    pub(super) fn ids_before(&self, session: SessionId, id: u64) -> Vec<u64> {
        let caller = |request| Caller { session, request };
        let before = self.pending.range(caller(0)..caller(id));
        before.map(|(caller, _)| caller.request).collect()
    }

    /// A stock client's requests are carried out in order.
    pub(super) fn is_busy_with(&self, peer: PeerId) -> bool {
        let caller = |request| Caller {
            session: SessionId::Connection(peer),
            request,
        };
        self.pending
            .range(caller(0)..=caller(u64::MAX))
            .any(|(_, pending)| !pending.is_parked)
    }

    pub(super) fn is_congested(&self, memory_limit: usize) -> bool {
        self.bytes > memory_limit / REQUEST_SHARE
    }

    pub(super) fn start(
        &mut self,
        caller: Caller<SessionId>,
        (request, bytes): (Request, usize),
        asker: Asker,
    ) {
        let kind = match request {
            Request::Wait(_) => Kind::Wait,
            Request::Barrier(..) => Kind::Barrier,
            Request::Pop(_) if asker != Asker::Stock => Kind::Pop,
            _ if request.writes() => Kind::Write,
            _ => Kind::Read,
        };
        self.last_serial += 1;
        let (serial, upstream, report) = (
            self.last_serial,
            Arc::clone(&self.upstream),
            self.report.clone(),
        );
        let task = tokio::spawn(async move {
            let report = |outcome| {
                drop(report.send(Progress {
                    caller,
                    serial,
                    outcome,
                }))
            };
            let parking = async {
                if matches!(kind, Kind::Wait | Kind::Barrier) {
                    tokio::time::sleep(TIME_TO_PARK).await;
                    report(None);
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                outcome = Box::pin(upstream.carry_out(request, asker)) => report(Some(outcome.map_err(refusal))),
                () = parking => {}
            }
        });
        self.bytes += bytes;
        self.unsettled.insert(serial, bytes);
        self.pending.insert(
            caller,
            Pending {
                serial,
                kind,
                is_parked: false,
                task: task.abort_handle(),
            },
        );
    }

    fn settle(&mut self, serial: u64) {
        self.bytes -= self.unsettled.remove(&serial).unwrap_or(0);
    }

    /// Nobody awaits these any more. A write is still carried out.
    pub(super) fn forget(
        &mut self,
        callers: std::ops::RangeInclusive<Caller<SessionId>>,
        is_chosen: impl Fn(Kind) -> bool,
    ) {
        for (_, pending) in Vec::from_iter(
            self.pending
                .extract_if(callers, |_, pending| is_chosen(pending.kind)),
        ) {
            if pending.kind != Kind::Write {
                pending.task.abort();
                self.settle(pending.serial);
            }
        }
    }

    /// Gives the request's kind, if its caller is left for the news.
    pub(super) fn note(&mut self, progress: &Progress) -> Option<Kind> {
        self.settle(progress.serial);
        let pending = (self.pending.get_mut(&progress.caller))
            .filter(|pending| pending.serial == progress.serial)?;
        let kind = pending.kind;
        match progress.outcome {
            None => pending.is_parked = true,
            Some(_) => drop(self.pending.remove(&progress.caller)),
        }
        Some(kind)
    }
}

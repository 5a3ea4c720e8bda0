//! Carries out one command on the upstream, and reports on it.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use store_core::{Error, ErrorKind};
use store_hash::machine::Caller;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::peer::SessionId;
use crate::protocol::native::{RefusalKind, Refused};
use crate::server::upstream::{Asker, NoRoom, Outcome, Request, Upstream};

/// A stock client's wait that has not ended by then counts as parked, and its next requests are read.
const TIME_TO_PARK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    /// A native client's. Unlike another write, it is called off once nobody can take its item.
    Pop,
    Wait,
    Barrier,
}

/// What a task reports.
pub(in crate::server) struct Progress {
    pub(super) caller: Caller<SessionId>,
    pub(super) serial: u64,
    /// Without one, it is parked.
    pub(super) outcome: Option<Result<Outcome, Refused>>,
    /// Whether more of a stock client's values follow.
    pub(super) has_more: bool,
    /// It is given up once the client has read most of its replies.
    pub(super) turn: Option<OwnedSemaphorePermit>,
}

pub(super) struct Task {
    pub(super) upstream: Arc<Upstream>,
    pub(super) caller: Caller<SessionId>,
    pub(super) serial: u64,
    pub(super) turns: Arc<Semaphore>,
    pub(super) report: mpsc::UnboundedSender<Progress>,
}

impl Task {
    fn progress(&self) -> Progress {
        Progress {
            caller: self.caller,
            serial: self.serial,
            outcome: None,
            has_more: false,
            turn: None,
        }
    }

    /// A native client asks for the rest of its values itself. A stock one gets page after page in one reply.
    async fn carry_out(&self, request: Request, asker: Asker) {
        let mut next = Some(request);
        while let Some(request) = next.take() {
            let turn = match request.fetches() {
                true => Arc::clone(&self.turns).acquire_owned().await.ok(),
                false => None,
            };
            let wanted = request.wanted().filter(|_| asker == Asker::Stock);
            let outcome = Box::pin(self.upstream.carry_out(request, asker)).await;
            if let (Some(keys), Ok(page)) = (wanted, &outcome) {
                let rest = keys.get(page.values().len()..);
                next = rest.filter(|rest| !rest.is_empty()).map(Request::get);
            }
            let _ = self.report.send(Progress {
                outcome: Some(outcome.map_err(refusal)),
                has_more: next.is_some(),
                turn,
                ..self.progress()
            });
        }
    }

    pub(super) async fn run(self, request: Request, asker: Asker, kind: Kind) {
        let parking = async {
            if matches!(kind, Kind::Wait | Kind::Barrier) {
                tokio::time::sleep(TIME_TO_PARK).await;
                let _ = self.report.send(self.progress());
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.carry_out(request, asker) => {}
            () = parking => {}
        }
    }
}

fn refusal(error: Error) -> Refused {
    if error.source().is_some_and(|cause| cause.is::<NoRoom>()) {
        return Refused::new(RefusalKind::Full, error.to_string());
    }
    let kind = match error.kind() {
        _ if error.outcome_unknown() => RefusalKind::Forgotten,
        ErrorKind::NotAnInteger => RefusalKind::NotAnInteger,
        ErrorKind::TooLarge => RefusalKind::TooLarge,
        ErrorKind::Unsupported => RefusalKind::Unsupported,
        _ => RefusalKind::Other,
    };
    Refused::new(kind, format!("the server's upstream says: {error}"))
}

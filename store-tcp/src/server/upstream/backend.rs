//! Gives each command a task, which carries it out on the upstream and reports on it.

use std::error::Error as _;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::HashMap;
use store_core::{Bytes, Error, ErrorKind};
use store_proto::server::{Backend, Call, Execution, Origin, Progress, Step};
use store_proto::{Caller, Command, Hello, RefusalKind, Refused, SessionId, Table, Waits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::fetches::{Fetches, NoRoom};
use super::operations::{Operations, OwnedCommand, names};
use super::source::Source;

/// A wait that has not ended by then is reported as waiting, so that a stock client's next requests are read.
const TIME_TO_PARK: Duration = Duration::from_millis(50);

/// The backend that answers from another store.
pub(in crate::server) struct Upstream {
    operations: Arc<Operations>,
    fetches: Arc<Fetches>,
    /// Each of a client's commands whose reply may be large takes one of that client's turns.
    turns: HashMap<SessionId, Weak<Semaphore>>,
    report: mpsc::UnboundedSender<Progress>,
}

impl Upstream {
    /// What comes from the receiver is for [`Service::complete`](store_proto::server::Service::complete).
    pub(in crate::server) fn new(
        source: Arc<Source>,
        max_memory: usize,
        hello: &Hello,
    ) -> (Self, mpsc::UnboundedReceiver<Progress>) {
        let fetches = Arc::new(Fetches::new(max_memory, hello.limits.value_len));
        let (report, progress) = mpsc::unbounded_channel();
        let upstream = Self {
            operations: Arc::new(Operations::new(source, Arc::clone(&fetches))),
            fetches,
            turns: HashMap::new(),
            report,
        };
        (upstream, progress)
    }

    fn turns_of(&mut self, session: SessionId) -> Arc<Semaphore> {
        self.turns
            .get(&session)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                if self.turns.len() == self.turns.capacity() {
                    self.turns.retain(|_, turns| turns.strong_count() > 0);
                    self.turns.reserve(self.turns.len());
                }
                let turns = Arc::new(Semaphore::new(self.fetches.turns_of_a_client()));
                self.turns.insert(session, Arc::downgrade(&turns));
                turns
            })
    }
}

impl Backend for Upstream {
    fn execute<'a>(
        &'a mut self,
        call: &Call<'a>,
        _: &mut Waits,
        _: &mut Vec<Bytes>,
    ) -> Result<Execution<'a>, Refused> {
        let command = (call.command.clone()).map(Bytes::copy_from_slice, |list| {
            Bytes::copy_from_slice(list.0)
        });
        let may_be_large = matches!(command, Command::Get(_) | Command::List(_));
        let task = UpstreamCall {
            operations: Arc::clone(&self.operations),
            caller: call.caller,
            origin: call.origin,
            serial: call.serial,
            turns: may_be_large.then(|| self.turns_of(call.caller.session)),
            report: self.report.clone(),
        };
        let task = tokio::spawn(task.run(command)).abort_handle();
        Ok(Execution::Started(Box::new(move || task.abort())))
    }

    fn tick(&mut self, _: Duration, _: &mut Waits) -> Option<Duration> {
        None
    }

    fn set_max_memory(&mut self, max_memory: usize) {
        self.fetches.set_memory(max_memory);
    }

    fn bytes(&self) -> usize {
        self.fetches.held_bytes()
    }

    fn table(&self) -> Option<&Table> {
        None
    }
}

struct UpstreamCall {
    operations: Arc<Operations>,
    caller: Caller,
    origin: Origin,
    serial: u64,
    turns: Option<Arc<Semaphore>>,
    report: mpsc::UnboundedSender<Progress>,
}

impl UpstreamCall {
    async fn run(self, command: OwnedCommand) {
        let may_wait = matches!(command, Command::Wait(_) | Command::Barrier(..));
        let parking = async {
            if may_wait {
                tokio::time::sleep(TIME_TO_PARK).await;
                self.report(Step::Waiting, None);
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.carry_out(command) => {}
            () = parking => {}
        }
    }

    async fn carry_out(&self, command: OwnedCommand) {
        let mut keys = match (command, self.origin) {
            (Command::Get(keys), Origin::Stock) => names(keys),
            (command, origin) => {
                let turn = self.turn().await;
                let carrying_out = Box::pin(self.operations.carry_out(command.clone(), origin));
                let source = &self.operations.source;
                let reply = match source.quota() {
                    Some(quota) => Box::pin(quota.within(source, &command, carrying_out)).await,
                    None => carrying_out.await.map_err(refusal),
                };
                return self.report(Step::Last(reply), turn);
            }
        };
        // A native client asks for the rest of its values itself. A stock one gets page after page in one reply.
        loop {
            let turn = self.turn().await;
            match self.operations.get(Arc::clone(&keys), self.origin).await {
                Ok(page) if page.values().len() < keys.len() => {
                    keys = keys[page.values().len()..].into();
                    self.report(Step::Part(page), turn);
                }
                last => return self.report(Step::Last(last.map_err(refusal)), turn),
            }
        }
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.turns.clone()?.acquire_owned().await.ok()
    }

    fn report(&self, step: Step, turn: Option<OwnedSemaphorePermit>) {
        let _ = self.report.send(Progress {
            caller: self.caller,
            serial: self.serial,
            step,
            permit: turn.map(|turn| Box::new(turn) as _),
        });
    }
}

pub(super) fn refusal(error: Error) -> Refused {
    if error.source().is_some_and(|cause| cause.is::<NoRoom>()) {
        return Refused::new(RefusalKind::Full, error.to_string());
    }
    let kind = match error.kind() {
        _ if error.outcome_unknown() => RefusalKind::Forgotten,
        ErrorKind::NotAnInteger => RefusalKind::NotAnInteger,
        ErrorKind::TooLarge => RefusalKind::TooLarge,
        ErrorKind::Unsupported => RefusalKind::Unsupported,
        ErrorKind::InvalidArgument => RefusalKind::Invalid,
        _ => RefusalKind::Other,
    };
    Refused::new(kind, format!("the server's upstream says: {error}"))
}

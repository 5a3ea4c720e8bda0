//! What the service does differently in front of an upstream. Its own machine then has only the hello, and a
//! copy of each wait, for the status and the limit on memory.

use std::sync::Arc;
use std::time::Duration;

use store_hash::machine::{Caller, Command};
use tokio::sync::mpsc;

use super::forwarding::Forwarding;
use super::local::Service;
use super::peer::{PeerId, SessionId};
use super::receipts::Receipt;
use super::sessions::Session;
use super::task::{Kind, Progress};
use crate::protocol::native::{RefusalKind, Refused, ReplyHeader};
use crate::protocol::{Fields, HELLO_KEY};
use crate::server::upstream::{Asker, Outcome, Request, Upstream};

impl Service {
    /// What it gives is for [`take_progress`](Self::take_progress).
    pub(in crate::server) fn forward_to(
        &mut self,
        upstream: Arc<Upstream>,
    ) -> mpsc::UnboundedReceiver<Progress> {
        let (report, progress) = mpsc::unbounded_channel();
        self.forwarding = Some(Forwarding::new(upstream, report));
        progress
    }

    #[inline]
    pub(in crate::server) fn forwards(&self, command: &Command<'_, Fields<'_>>) -> bool {
        self.forwarding.is_some()
            && match command {
                Command::Get(keys)
                | Command::Check(keys)
                | Command::Wait(keys)
                | Command::Set(keys) => keys.clone().next() != Some(HELLO_KEY),
                Command::CompareSet(key, ..)
                | Command::Append(key, _)
                | Command::Add(key, _)
                | Command::Delete(key) => *key != HELLO_KEY,
                _ => true,
            }
    }

    /// Its outcome comes later, among the connection's [`take_forwarded`](Self::take_forwarded).
    pub(in crate::server) fn forward<'a>(
        &mut self,
        caller: Caller<SessionId>,
        command: Command<'a, Fields<'a>>,
        asker: Asker,
        now: Duration,
    ) -> Result<(), Refused> {
        if let Some(cause) = self.upstream_loss() {
            let cause = format!("the server has lost its upstream: {cause}");
            return Err(Refused::new(RefusalKind::Other, cause));
        }
        let request = Request::new(command.clone())?;
        // Nothing is ever written here, so these stay parked.
        let _ = match command {
            Command::Wait(_) => self.machine.apply(caller, command, now).map(drop),
            Command::Barrier(key, _) => self
                .machine
                .apply(caller, Command::Wait(std::iter::once(key)), now)
                .map(drop),
            _ => Ok(()),
        };
        if asker != Asker::Stock && self.machine.is_parked(caller) {
            self.admit_wait(caller)?;
        }
        if let Some(forwarding) = &mut self.forwarding {
            forwarding.start(caller, request, asker);
        }
        Ok(())
    }

    /// The memory of the upstream's values that replies and receipts still refer to.
    pub(super) fn fetched_bytes(&self) -> usize {
        (self.forwarding.as_ref()).map_or(0, |forwarding| forwarding.upstream.fetches.held_bytes())
    }

    fn peer_of(&self, session: SessionId) -> Option<PeerId> {
        match session {
            SessionId::Connection(peer) => Some(peer),
            SessionId::Native(key) => self.sessions.get(key).and_then(Session::peer),
        }
    }

    /// The number of requests so far, unless one is on its way.
    pub(in crate::server) fn requests_if_settled(&self) -> Option<u64> {
        (self
            .forwarding
            .as_ref()
            .is_none_or(|forwarding| forwarding.len() == 0))
        .then_some(self.requests)
    }

    /// Whether a connection that has `unanswered` bytes must wait. It is woken when that may have changed.
    #[inline]
    pub(in crate::server) fn holds_back(&mut self, peer: PeerId, unanswered: usize) -> bool {
        let Some(forwarding) = &mut self.forwarding else {
            return false;
        };
        let session =
            (self.peers[peer].session).map_or(SessionId::Connection(peer), SessionId::Native);
        let is_congested =
            forwarding.is_past_its_part(session, unanswered, self.peers.len(), self.memory.limit);
        if is_congested && !std::mem::replace(&mut self.peers[peer].is_held_back, true) {
            forwarding.held_back.push(peer);
        }
        is_congested || forwarding.fills_its_window(session) || forwarding.is_busy_with(peer)
    }

    pub(in crate::server) fn take_forwarded(
        &mut self,
        peer: PeerId,
    ) -> Vec<(u64, Result<Outcome, Refused>)> {
        self.peers[peer]
            .forwarded
            .take()
            .map_or_else(Vec::new, |outcomes| *outcomes)
    }

    pub(in crate::server) fn take_progress(&mut self, progress: Progress, now: Duration) {
        let news = self
            .forwarding
            .as_mut()
            .and_then(|forwarding| forwarding.note(&progress));
        self.resume_held_back();
        let Some(kind) = news else {
            return;
        };
        let Progress {
            caller,
            outcome,
            turn,
            ..
        } = progress;
        let peer = self.peer_of(caller.session);
        if let Some(outcome) = outcome {
            self.machine.cancel(caller);
            if let (SessionId::Native(key), Kind::Write | Kind::Pop | Kind::Barrier) =
                (caller.session, kind)
            {
                self.keep_receipt(key, receipt(caller.request, &outcome), now);
            }
            if let Some(peer) = peer {
                self.peers[peer].turns.extend(turn);
                self.peers[peer]
                    .forwarded
                    .get_or_insert_default()
                    .push((caller.request, outcome));
            }
        }
        peer.iter().for_each(|peer| self.peers[*peer].wake());
    }

    pub(super) fn forget_forwarded(
        &mut self,
        session: SessionId,
        requests: std::ops::RangeInclusive<u64>,
        is_chosen: impl Fn(Kind) -> bool,
    ) {
        if let Some(forwarding) = &mut self.forwarding {
            let caller = |request| Caller { session, request };
            forwarding.forget(
                caller(*requests.start())..=caller(*requests.end()),
                is_chosen,
            );
            self.resume_held_back();
        }
    }

    fn resume_held_back(&mut self) {
        let forwarding = self
            .forwarding
            .as_mut()
            .filter(|forwarding| !forwarding.is_congested(self.memory.limit));
        for peer in forwarding
            .into_iter()
            .flat_map(|forwarding| forwarding.held_back.drain(..))
        {
            if let Some(peer) = self.peers.get_mut(peer) {
                peer.is_held_back = false;
                peer.wake();
            }
        }
    }

    /// A `cause` drops every connection. Later ones get the status, and a refusal of all else.
    pub(in crate::server) fn set_upstream_loss(&mut self, cause: Option<String>) {
        if let Some(forwarding) = &mut self.forwarding {
            for (_, peer) in &mut self.peers {
                peer.has_lost_upstream = cause.is_some();
                peer.wake();
            }
            forwarding.loss = cause;
        }
    }

    pub(in crate::server) fn upstream_loss(&self) -> Option<&str> {
        self.forwarding.as_ref()?.loss.as_deref()
    }
}

/// For a write, whose reply has at most a number and a value.
fn receipt(id: u64, outcome: &Result<Outcome, Refused>) -> Receipt {
    let mut header = ReplyHeader {
        id,
        ..ReplyHeader::default()
    };
    match outcome {
        Ok(Outcome::Number(number)) => header.number = *number,
        Ok(_) => {}
        Err(refused) => header.refused = Some(refused.clone().into()),
    }
    Receipt::new(
        header,
        outcome
            .iter()
            .flat_map(Outcome::values)
            .flatten()
            .next()
            .cloned(),
    )
}

//! What the service does when time passes.

use std::sync::Arc;
use std::time::Duration;

use store_hash::machine::Caller;
use tokio::sync::Notify;

use super::local::Service;
use super::peer::SessionId;
use super::sessions::LONGEST_KEPT;

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

impl Service {
    /// It is notified when [`tick`](Self::tick) is due sooner than that said.
    pub(in crate::server) fn on_earlier_deadline(&self) -> Arc<Notify> {
        Arc::clone(&self.alarm.on_earlier)
    }

    /// Does what is due, and gives the time at which to call again.
    pub(in crate::server) fn tick(&mut self, now: Duration) -> Duration {
        while let Some((_, queue)) = self.unconfirmed_wakes.pop_front_if(|(due, _)| *due <= now) {
            self.machine.pass_on(&queue);
            self.deliver_events(now);
        }
        while let Some((_, session)) = self.sessions.next_to_end().filter(|(end, _)| *end <= now) {
            self.end_session(session);
        }
        self.machine.expire_leases(now);
        self.deliver_events(now);
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.expire_receipts(now);
        }
        let wake = self.unconfirmed_wakes.front().map(|(due, _)| *due);
        let end = self.sessions.next_to_end().map(|(end, _)| end);
        self.alarm.due = wake
            .into_iter()
            .chain(end)
            .chain(self.machine.next_lease_end())
            .fold(self.next_sweep, Duration::min);
        self.alarm.due
    }

    fn expire_receipts(&mut self, now: Duration) {
        let keeping = (self.sessions.iter()).filter(|(_, session)| session.receipts.own_bytes > 0);
        for key in Vec::from_iter(keeping.map(|(key, _)| key)) {
            let session = SessionId::Native(key);
            let is_parked = |request| self.machine.is_parked(Caller { session, request });
            (self.sessions).change_receipts(key, |receipts| {
                receipts.expire(now.saturating_sub(LONGEST_KEPT), now, is_parked);
            });
        }
        self.memory.sweep(true);
    }
}

//! The connections on which a handle's leases are renewed.

use std::sync::Arc;
use std::time::Duration;

use super::source::LeaseSource;
use crate::Result;
use crate::handle::{Deadline, Effect, overdue};
use crate::remote::Cached;

pub(super) struct Connections {
    origin: Arc<dyn LeaseSource>,
    own: Cached<Arc<dyn LeaseSource>>,
}

impl Connections {
    pub(super) fn new(origin: Arc<dyn LeaseSource>) -> Self {
        Self {
            origin,
            own: Cached::default(),
        }
    }

    /// It is for the renewal thread, on whose runtime they must live.
    pub(super) async fn get(&self) -> Result<Arc<Arc<dyn LeaseSource>>> {
        let connect = || Arc::clone(&self.origin).with_own_connections();
        self.own.get(connect).await
    }

    pub(super) fn discard(&self, silent: &Arc<Arc<dyn LeaseSource>>) {
        self.own.discard(silent);
    }

    /// Connections that do not answer within `patience` are replaced.
    pub(super) async fn attempt<T, Sending>(
        &self,
        patience: Duration,
        send: impl FnOnce(Arc<dyn LeaseSource>) -> Sending,
    ) -> Result<T>
    where
        Sending: Future<Output = Result<T>>,
    {
        let deadline = Deadline::after(patience);
        let unanswered = || overdue(&deadline, Effect::Write);
        let Some(source) = deadline.run(self.get()).await.transpose()? else {
            self.own.clear();
            return Err(unanswered());
        };
        let sending = Deadline::after(patience).run(send(Arc::clone(&*source)));
        sending.await.unwrap_or_else(|| {
            self.discard(&source);
            Err(unanswered())
        })
    }

    pub(super) async fn close(&self) {
        if let Some(source) = self.own.take() {
            Deadline::grace().run(source.disconnect()).await;
        }
    }
}

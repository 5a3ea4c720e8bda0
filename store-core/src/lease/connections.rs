//! The connections on which a handle's leases are renewed.

use std::future::ready;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::source::LeaseSource;
use crate::Result;
use crate::call::{Deadline, Effect, overdue};
use crate::remote::Cached;

pub(super) struct RenewalConnections {
    origin: Arc<dyn LeaseSource>,
    own: Cached<Arc<dyn LeaseSource>>,
}

impl RenewalConnections {
    pub(super) fn new(origin: Arc<dyn LeaseSource>) -> Self {
        Self {
            origin,
            own: Cached::default(),
        }
    }

    /// Only the renewal thread calls this, since the connections must live on its runtime.
    async fn get(&self) -> Result<Arc<Arc<dyn LeaseSource>>> {
        let connect = || Arc::clone(&self.origin).with_own_connections();
        self.own.get(connect).await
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
            self.own.abandon();
            return Err(unanswered());
        };
        let sending = Deadline::after(patience).run(send(Arc::clone(&*source)));
        sending.await.unwrap_or_else(|| {
            self.own.discard(&source);
            Err(unanswered())
        })
    }

    pub(super) async fn until_answered<T, Sending>(
        &self,
        patience: Duration,
        send: impl Fn(Arc<dyn LeaseSource>) -> Sending,
    ) -> Result<T>
    where
        Sending: Future<Output = Result<T>>,
    {
        loop {
            match self.attempt(patience, &send).await {
                Err(error) if error.is_unanswered() => {}
                outcome => return outcome,
            }
        }
    }

    /// As [`until_answered`](Self::until_answered), but the first request stays open beside its copies.
    /// So a store that is merely slow gets to answer, and an outage fails it after `reconnect`.
    pub(super) async fn hedge<T, Sending>(
        &self,
        patience: Duration,
        send: impl Fn(Arc<dyn LeaseSource>) -> Sending,
    ) -> Result<T>
    where
        Sending: Future<Output = Result<T>>,
    {
        let (first_source, mut is_replaced) = (OnceLock::new(), false);
        let first = async {
            let source = self.get().await?;
            send(Arc::clone(&**first_source.get_or_init(|| source))).await
        };
        let copies = async {
            tokio::time::sleep(patience).await;
            is_replaced = true;
            match first_source.get() {
                Some(source) => self.own.discard(source),
                None => self.own.abandon(),
            }
            self.until_answered(patience, &send).await
        };
        let answer = tokio::select! {
            answer = first => answer?,
            outcome = copies => return outcome,
        };
        // The first connection works after all, and another may take longer than `patience` to make.
        if is_replaced && let Some(source) = first_source.into_inner() {
            self.own.clear();
            self.own.get(|| ready(Ok(source))).await?;
        }
        Ok(answer)
    }

    pub(super) async fn close(&self) {
        if let Some(source) = self.own.take() {
            Deadline::grace().run(source.disconnect()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use async_trait::async_trait;
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::lease::{LeaseClaim, Leases};
    use crate::{Error, ErrorKind};

    const PATIENCE: Duration = Duration::from_secs(1);

    /// Each connection takes the next of these many seconds to make, or the last.
    struct Dials(&'static [u64], AtomicUsize);

    #[async_trait]
    impl LeaseSource for Dials {
        async fn with_own_connections(self: Arc<Self>) -> Result<Arc<dyn LeaseSource>> {
            let turn = self.1.fetch_add(1, SeqCst).min(self.0.len() - 1);
            sleep(Duration::from_secs(self.0[turn])).await;
            Ok(self)
        }

        async fn acquire(&self, _: &LeaseClaim) -> Result<Option<u64>> {
            unreachable!()
        }

        async fn renew(&self, _: &LeaseClaim) -> Result<bool> {
            unreachable!()
        }

        async fn release(&self, _: &LeaseClaim) -> Result<()> {
            unreachable!()
        }

        async fn list(&self, _: &str) -> Result<Leases> {
            unreachable!()
        }
    }

    fn connections(dials: &'static [u64]) -> RenewalConnections {
        RenewalConnections::new(Arc::new(Dials(dials, AtomicUsize::new(0))))
    }

    #[tokio::test(start_paused = true)]
    async fn a_first_connection_that_is_never_made_is_replaced() {
        let (connections, started) = (connections(&[1000, 0]), Instant::now());
        let answered = connections.hedge(PATIENCE, |_| ready(Ok(started.elapsed())));
        assert_eq!(answered.await.unwrap(), PATIENCE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_was_slow_to_make_is_kept() {
        let (connections, send) = (connections(&[5]), |_| ready(Ok(())));
        connections.hedge(PATIENCE, send).await.unwrap();
        connections.attempt(PATIENCE, send).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_gives_up_its_connection_leaves_that_of_another() {
        let (connections, send) = (connections(&[5]), |_| ready(Ok(())));
        let late = async {
            sleep(PATIENCE * 9 / 2).await;
            connections.attempt(PATIENCE, send).await.unwrap_err();
        };
        let (answered, ()) = tokio::join!(connections.hedge(PATIENCE, send), late);
        answered.unwrap();
        connections.attempt(PATIENCE, send).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn the_refusal_of_a_copy_reaches_the_caller() {
        let (connections, sent) = (connections(&[0]), AtomicUsize::new(0));
        let send = async |_| match sent.fetch_add(1, SeqCst) {
            0 => std::future::pending::<Result<()>>().await,
            _ => Err(Error::new(ErrorKind::Io, "full")),
        };
        let hedging = tokio::time::timeout(10 * PATIENCE, connections.hedge(PATIENCE, send));
        assert_eq!(hedging.await.unwrap().unwrap_err().kind(), ErrorKind::Io);
    }
}

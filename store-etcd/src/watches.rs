//! The one stream on which all of a handle's waiters watch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::backend::Cached;
use store_core::{Error, ErrorKind, Result};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::client::Client;
use crate::members::{MemberConnection, Members};
use crate::messages::{Range, WatchCancel, WatchCreate, WatchReply, WatchRequest};

/// Deleting the namespace wakes no watch.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Watchers {
    /// `grpc-proxy` ignores the ids that we choose, and numbers a stream's watches from 0 as they
    /// come. So we do the same.
    next_id: i64,
    waiting: HashMap<i64, oneshot::Sender<()>>,
    /// Why the stream ended.
    end: Option<Error>,
}

struct WatchStream {
    requests: mpsc::UnboundedSender<WatchRequest>,
    watchers: Arc<Mutex<Watchers>>,
    reader: tokio::task::AbortHandle,
}

impl WatchStream {
    async fn dial(members: Arc<Members>) -> Result<Self> {
        let member = members.current().await?;
        let (requests, outgoing) = mpsc::unbounded_channel();
        let watchers = Arc::<Mutex<Watchers>>::default();
        let to_wake = Arc::clone(&watchers);
        let reader = tokio::spawn(async move {
            let Err(status) = dispatch_events(&member, outgoing, &to_wake).await;
            let mut watchers = to_wake.lock();
            watchers.end = Some(members.failed(&member, &status));
            watchers.waiting.clear();
        });
        Ok(Self {
            requests,
            watchers,
            reader: reader.abort_handle(),
        })
    }

    async fn until_change(
        &self,
        range: &Range,
        start_revision: i64,
        filters: &[i32],
    ) -> Result<()> {
        let (wake, woken) = oneshot::channel();
        let watch_id = {
            let mut watchers = self.watchers.lock();
            watchers.end.clone().map_or(Ok(()), Err)?;
            let watch_id = watchers.next_id;
            watchers.next_id += 1;
            watchers.waiting.insert(watch_id, wake);
            let create = Some(WatchCreate {
                key: range.key.clone(),
                range_end: range.range_end.clone(),
                start_revision,
                filters: filters.to_vec(),
                watch_id,
            });
            // The request is sent under the lock, which keeps the requests in the order of their ids.
            let _ = self.requests.send(WatchRequest {
                create,
                cancel: None,
            });
            watch_id
        };
        let _watch = Watch {
            stream: self,
            watch_id,
        };
        match tokio::time::timeout(RECHECK_INTERVAL, woken).await {
            Ok(Err(_)) => self.watchers.lock().end.clone().map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }
}

impl Drop for WatchStream {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// Cancels the watch when it is dropped.
struct Watch<'a> {
    stream: &'a WatchStream,
    watch_id: i64,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let watch_id = self.watch_id;
        self.stream.watchers.lock().waiting.remove(&watch_id);
        let cancel = Some(WatchCancel { watch_id });
        let _ = self.stream.requests.send(WatchRequest {
            create: None,
            cancel,
        });
    }
}

async fn dispatch_events(
    member: &MemberConnection,
    mut outgoing: mpsc::UnboundedReceiver<WatchRequest>,
    watchers: &Mutex<Watchers>,
) -> Result<std::convert::Infallible, Status> {
    let requests = futures_util::stream::poll_fn(move |context| outgoing.poll_recv(context));
    let mut replies = member
        .stream::<WatchReply>("/etcdserverpb.Watch/Watch", requests)
        .await?;
    while let Some(reply) = replies.message().await? {
        let is_compacted = reply.compact_revision > 0;
        if reply.canceled && !is_compacted && !reply.cancel_reason.is_empty() {
            // An expired token is reported as a lack of permission, so both get a new login.
            return Err(Status::unavailable(format!(
                "a watch was refused: {}",
                reply
                    .cancel_reason
                    .replace("permission denied", "no permission")
            )));
        }
        // After a compaction the waiter reads again, and watches from there.
        if (is_compacted || !reply.events.is_empty())
            && let Some(wake) = watchers.lock().waiting.remove(&reply.watch_id)
        {
            let _ = wake.send(());
        }
    }
    Err(Status::unavailable("the watch stream ended"))
}

/// The stream is opened by the first wait.
#[derive(Default)]
pub(crate) struct Watches(Cached<WatchStream>);

impl Watches {
    /// Ends when it is time to read again: something in `range` may have changed after `revision`, in
    /// a way that `filters` let through.
    pub(crate) async fn until_change(
        &self,
        client: &Client,
        range: &Range,
        revision: i64,
        filters: &[i32],
    ) -> Result<()> {
        let dial = || {
            self.0
                .get(|| WatchStream::dial(Arc::clone(&client.members)))
        };
        let stream = client.reconnection.retry(dial).await?;
        match stream.until_change(range, revision + 1, filters).await {
            Err(error) => {
                self.0.discard(&stream);
                // The read that follows finds out whether the store is there, and still the same.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(20..100))).await;
                if error.kind() == ErrorKind::Unreachable {
                    Ok(())
                } else {
                    Err(error)
                }
            }
            woken => woken,
        }
    }

    pub(crate) fn disconnect(&self) {
        self.0.clear();
    }
}

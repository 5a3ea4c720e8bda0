//! The connections that need a token and have not proved one. The oldest makes room for a new one, so that
//! strangers can neither use up the descriptors nor shut anyone out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::accept::open_file_limit;

/// A whole job connects at once, and each of its clients is here for a round trip.
const MOST: usize = 16_384;
/// They get at most one part in so many of the descriptors.
const SHARE_OF_DESCRIPTORS: u64 = 4;

type Tasks = Arc<Mutex<BTreeMap<u64, (SocketAddr, AbortHandle)>>>;

pub(in crate::server) struct Unproved {
    /// By the order of their arrival.
    tasks: Tasks,
    arrivals: Mutex<u64>,
    most: usize,
}

struct Place(Tasks, u64);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Default for Unproved {
    fn default() -> Self {
        let share = open_file_limit().and_then(|all| (all / SHARE_OF_DESCRIPTORS).try_into().ok());
        Self {
            tasks: Arc::default(),
            arrivals: Mutex::new(0),
            most: share.unwrap_or(MOST).clamp(1, MOST),
        }
    }
}

impl Unproved {
    pub(super) fn len(&self) -> usize {
        self.tasks.lock().len()
    }

    /// Gives the client that has had to make room, if one has.
    pub(super) fn spawn(
        &self,
        peer: SocketAddr,
        handshake: impl Future<Output = ()> + Send + 'static,
    ) -> Option<SocketAddr> {
        let mut arrivals = self.arrivals.lock();
        *arrivals += 1;
        let place = Place(Arc::clone(&self.tasks), *arrivals);
        // The runtime has one thread, so the task cannot end before it is listed.
        let task = tokio::spawn(async move {
            handshake.await;
            drop(place);
        });
        let mut tasks = self.tasks.lock();
        tasks.insert(*arrivals, (peer, task.abort_handle()));
        let (_, (oldest, task)) = (tasks.len() > self.most).then(|| tasks.pop_first())??;
        task.abort();
        Some(oldest)
    }
}

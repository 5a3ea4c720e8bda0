//! How long a relay holds a request, so that others can join it. This does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// On each rank, a thread of PyTorch's NCCL backend checks this key, and then sleeps for a second. No other check
/// is held for long, since it may be a step of the training.
pub(super) const NCCL_POLLED_KEY: &str = "exception_dump";
/// That second, and time for a round trip and for threads that wake late.
const BEAT: Duration = Duration::from_millis(1025);
/// A rank's other calls may share the connection, and wait behind its check.
const LONGEST_HOLD: Duration = Duration::from_millis(200);

const BRIEF_HOLD: Duration = Duration::from_millis(1);
const LATELY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) enum Gathering {
    None,
    /// For a moment, if clients have lately asked together.
    Brief,
    /// Until the next beat since this instant, if that is near. A check that misses the beat is held for
    /// [`LONGEST_HOLD`], which puts off that rank's next one, so within a few seconds all ranks come just before it.
    OnTheBeat(Instant),
}

impl Gathering {
    /// When a batch leaves that begins `now`, unless it leaves at once.
    pub(super) fn end(self, now: Instant, last_merged: Option<Instant>) -> Option<Instant> {
        match self {
            Self::None => None,
            Self::Brief => (now - last_merged? < LATELY).then(|| now + BRIEF_HOLD),
            Self::OnTheBeat(first) => {
                let since_beat = ((now - first).as_nanos() % BEAT.as_nanos()) as u64;
                Some(now + (BEAT - Duration::from_nanos(since_beat)).min(LONGEST_HOLD))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::future::join_all;
    use parking_lot::Mutex;
    use tokio::time::sleep;

    use super::super::batcher::{Batcher, Order};
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn ranks_that_poll_on_their_own_timers_fall_into_step_and_get_no_old_answer() {
        for seed in 0..20 {
            let began = Instant::now();
            let batcher = Batcher::new(Gathering::OnTheBeat(began), Order::InTurn);
            let sends = Arc::new(Mutex::new(Vec::new()));
            let poll = async || {
                let sends = Arc::clone(&sends);
                let send = move |(), askers: Vec<()>| {
                    let sent = Instant::now();
                    sends.lock().push((sent, askers.len()));
                    async move {
                        sleep(Duration::from_millis(2)).await;
                        vec![Ok(sent); askers.len()]
                    }
                };
                batcher.submit((), (), send).await.unwrap()
            };
            let rank = async |rank: u64| {
                let mut rng = fastrand::Rng::with_seed(8 * seed + rank);
                sleep(Duration::from_millis(rng.u64(..1000))).await;
                while began.elapsed() < 20 * BEAT {
                    let asked = Instant::now();
                    let sent = poll().await;
                    let longest = if asked < began + 8 * BEAT { 205 } else { 30 };
                    assert!((asked..asked + Duration::from_millis(longest)).contains(&sent));
                    sleep(Duration::from_millis(rng.u64(1000..1010))).await;
                }
            };
            join_all((0..8).map(rank)).await;
            let mut late = sends.lock().clone();
            late.retain(|(sent, _)| *sent > began + 8 * BEAT);
            let are_whole = late.iter().all(|(_, askers)| *askers == 8);
            assert!(late.len() > 10 && are_whole, "seed {seed}: {late:?}");
        }
    }
}

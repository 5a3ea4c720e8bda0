//! How long a relay holds a request, so that others can join it. This does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// On each rank, a thread of PyTorch's NCCL backend checks this key, and then sleeps for a second. No other check
/// is held for long, since it may be a step of the training.
pub(super) const NCCL_POLLED_KEY: &str = "exception_dump";
/// That second, and time for threads that wake late.
const BEAT: Duration = Duration::from_millis(1025);
/// A rank's other calls may share the connection, and wait behind its check.
const LONGEST_HOLD: Duration = Duration::from_millis(200);

const BRIEF_HOLD: Duration = Duration::from_millis(1);
const LATELY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) enum Gathering {
    None,
    /// For a moment, if clients have lately asked together.
    Brief {
        last_merged: Option<Instant>,
    },
    /// Until the next beat, if that is near. A check that misses the beat is held for [`LONGEST_HOLD`], which puts
    /// off that rank's next one, so within a few seconds all ranks come just before it.
    OnTheBeat {
        since: Instant,
    },
}

fn until_beat(since: Instant, now: Instant) -> Duration {
    BEAT - Duration::from_nanos(((now - since).as_nanos() % BEAT.as_nanos()) as u64)
}

impl Gathering {
    /// When a batch leaves that begins `now`, unless it leaves at once.
    pub(super) fn end(self, now: Instant) -> Option<Instant> {
        match self {
            Self::None => None,
            Self::Brief { last_merged } => (now - last_merged? < LATELY).then(|| now + BRIEF_HOLD),
            Self::OnTheBeat { since } => Some(now + until_beat(since, now).min(LONGEST_HOLD)),
        }
    }

    /// The batch that `began` then is answered `now`.
    pub(super) fn note_answer(&mut self, began: Instant, now: Instant, had_company: bool) {
        match self {
            Self::Brief { last_merged } if had_company => *last_merged = Some(now),
            // The ranks' sleep counts from their answer, however slow the root was.
            Self::OnTheBeat { since } if until_beat(*since, began) <= LONGEST_HOLD => *since = now,
            _ => {}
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
            let round_trip = Duration::from_millis([2, 30, 100][seed as usize % 3]);
            let in_step = began + 8 * (BEAT + round_trip);
            let batcher = Batcher::new(Gathering::OnTheBeat { since: began }, Order::Overlapping);
            let sends = Arc::new(Mutex::new(Vec::new()));
            let poll = async || {
                let sends = Arc::clone(&sends);
                let send = move |(), askers: Vec<()>| {
                    let sent = Instant::now();
                    sends.lock().push((sent, askers.len()));
                    async move {
                        sleep(round_trip).await;
                        vec![Ok(sent); askers.len()]
                    }
                };
                batcher.submit((), (), send).await.unwrap()
            };
            let rank = async |rank: u64| {
                let mut rng = fastrand::Rng::with_seed(8 * seed + rank);
                sleep(Duration::from_millis(rng.u64(..1000))).await;
                while began.elapsed() < 24 * BEAT {
                    let asked = Instant::now();
                    let sent = poll().await;
                    let longest = Duration::from_millis(if asked < in_step { 205 } else { 30 });
                    assert!((asked..asked + longest).contains(&sent), "seed {seed}");
                    sleep(Duration::from_millis(rng.u64(1000..1010))).await;
                }
            };
            join_all((0..8).map(rank)).await;
            let mut late = sends.lock().clone();
            late.retain(|(sent, _)| *sent > in_step);
            let are_whole = late.iter().all(|(_, askers)| *askers == 8);
            assert!(late.len() > 10 && are_whole, "seed {seed}: {late:?}");
        }
    }
}

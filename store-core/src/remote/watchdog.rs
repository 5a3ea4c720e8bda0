//! Tells a connection that has gone silent from a server that is slow.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::call::Deadline;

/// How often silence is looked for, and how long after a new connection the old one may still answer.
const TICK: Duration = Duration::from_secs(1);

/// What [`watchdog`] found to be silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silent {
    /// The server answers a new connection but not the old one, as behind a NAT that forgot it.
    Connection,
    /// The server answers neither connection, so it may only be slow or stopped.
    Server,
}

/// Ends when a connection stays silent. Run it beside the connection, and replace that on
/// [`Silent::Connection`]. It adds no work to a request.
///
/// Once a second it calls `silent_since`, which gives the start of a silence that has lasted
/// suspiciously long. It then runs two probes at once:
///
/// - `ping` ends when the old connection answers, which clears the suspicion. It may stay pending
///   if `silent_since` sees every reply, even one whose caller has left.
/// - `dial` says whether the server answers a new connection, and has `patience` for that. After
///   `false`, the next look dials again.
///
/// A reply that comes meanwhile changes what `silent_since` gives, and the watch goes on.
///
/// ```
/// # use std::future::{pending, ready};
/// # use std::time::{Duration, Instant};
/// # use store_core::backend::{Silent, watchdog};
/// # #[tokio::main] async fn main() {
/// let (patience, since) = (Duration::from_secs(10), Instant::now());
/// let silent = watchdog(patience, || Some(since), pending, || ready(true));
/// assert_eq!(silent.await, Silent::Connection);
/// # }
/// ```
pub async fn watchdog<Pinging, Dialing>(
    patience: Duration,
    mut silent_since: impl FnMut() -> Option<Instant>,
    mut ping: impl FnMut() -> Pinging,
    mut dial: impl FnMut() -> Dialing,
) -> Silent
where
    Pinging: Future<Output = ()>,
    Dialing: Future<Output = bool>,
{
    loop {
        sleep(TICK).await;
        let Some(since) = silent_since() else {
            continue;
        };
        let compare = async {
            match Deadline::after(patience).run(dial()).await {
                Some(true) => {
                    sleep(TICK).await;
                    Some(Silent::Connection)
                }
                Some(false) => None,
                None => Some(Silent::Server),
            }
        };
        let found = tokio::select! {
            biased;
            () = ping() => None,
            found = compare => found,
        };
        if let Some(silent) = found
            && silent_since() == Some(since)
        {
            return silent;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(10);

    fn lasting_silence() -> impl FnMut() -> Option<Instant> {
        let since = Instant::now();
        move || Some(since)
    }

    /// What `watching` finds within a minute, and after how many seconds.
    async fn finding(watching: impl Future<Output = Silent>) -> Option<(Silent, u64)> {
        let minute = Deadline::after(Duration::from_secs(60));
        Some((minute.run(watching).await?, minute.elapsed().as_secs()))
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_blamed_a_second_after_a_new_one_is_answered() {
        let mut answers = [false, false, true].into_iter();
        let dial = || ready(answers.next().unwrap());
        let watching = watchdog(PATIENCE, lasting_silence(), pending, dial);
        assert_eq!(finding(watching).await, Some((Silent::Connection, 4)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_answers_nobody_is_blamed_after_the_patience() {
        let watching = watchdog(PATIENCE, lasting_silence(), pending, pending);
        assert_eq!(finding(watching).await, Some((Silent::Server, 11)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_answers_the_ping_is_kept() {
        let ping = || sleep(TICK / 2);
        let watching = watchdog(PATIENCE, lasting_silence(), ping, || ready(true));
        assert_eq!(finding(watching).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_whose_replies_are_only_late_is_kept() {
        let new_silence = || Some(tokio::time::Instant::now().into_std());
        let watching = watchdog(PATIENCE, new_silence, pending, || ready(true));
        assert_eq!(finding(watching).await, None);
    }
}

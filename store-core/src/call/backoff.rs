use std::time::Duration;

/// Pauses that double up to a cap. Each is shortened at random, so that ranks which started
/// together do not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    next: Duration,
    cap: Duration,
}

impl Backoff {
    /// Starts at `first`, and never pauses for longer than `cap`.
    pub fn new(first: Duration, cap: Duration) -> Self {
        Self {
            next: first.min(cap),
            cap,
        }
    }

    /// The length of the next pause.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next - self.next / 2000 * fastrand::u32(..1000);
        self.next = self.next.saturating_mul(2).min(self.cap);
        pause
    }

    /// Sleeps for the next pause.
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

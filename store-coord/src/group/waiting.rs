//! What a rank checks while it waits, and what it reports when the wait times out.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::{Error, ErrorKind, Result};

use super::rank::Rank;
use super::rendezvous::Rendezvous;

pub(super) const FIRST_CHECK: Duration = Duration::from_secs(1);
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(16);
/// For finding out who is missing. It is used up only if the store or the reporter is slow.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(3);
const RANGES_SHOWN: usize = 20;

impl Rank {
    /// The pauses between checks during a wait. They grow, so that a large job stays quiet.
    pub(super) fn pauses(&self) -> impl Iterator<Item = Duration> + use<> {
        let longest = match self.member.on_progress {
            Some(_) => FIRST_CHECK,
            None => LONGEST_CHECK_INTERVAL,
        };
        std::iter::successors(Some(FIRST_CHECK), move |pause| {
            Some(longest.min(*pause * 2))
        })
    }

    pub(super) async fn periodic_check(&self, rendezvous: &Rendezvous<'_>) -> Result<()> {
        self.check_claim().await?;
        if let Some(report) = &self.member.on_progress {
            let missing = count(&rendezvous.missing_ranks().await?);
            report(self.member.world_size.saturating_sub(missing));
        }
        Ok(())
    }

    /// Runs beside a wait, and ends only if this process is displaced or the store fails.
    pub(super) async fn monitor(&self, rendezvous: &Rendezvous<'_>) -> Result<Infallible> {
        let mut pauses = self.pauses();
        loop {
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_CHECK_INTERVAL)).await;
            self.periodic_check(rendezvous).await?;
        }
    }

    /// The error of a `call` whose deadline has passed. There is no rendezvous if it never got that far.
    pub(super) async fn timed_out(
        &self,
        call: &str,
        rendezvous: Option<&Rendezvous<'_>>,
        deadline: Deadline,
    ) -> Error {
        let diagnosis = async {
            self.check_claim().await?;
            match rendezvous {
                Some(rendezvous) => rendezvous.missing_ranks().await.map(Some),
                None => Ok(None),
            }
        };
        let waited = deadline.elapsed().as_secs_f64();
        let lead = format!(
            "{call} of the group {:?} timed out after {waited:.3}s",
            self.name
        );
        let timeout = |why: &str| Error::new(ErrorKind::Timeout, format!("{lead}: {why}"));
        match Deadline::after(DIAGNOSIS_TIMEOUT).run(diagnosis).await {
            Some(Ok(Some(missing))) if !missing.is_empty() => {
                let verb = if count(&missing) == 1 { "is" } else { "are" };
                let (ranks, size) = (format_ranks(&missing), self.member.world_size);
                let arrived = size.saturating_sub(count(&missing));
                let error = timeout(&format!(
                    "{ranks} {verb} missing ({arrived} of {size} came)"
                ))
                .with_missing_ranks(&Vec::from_iter(missing.into_iter().flatten()));
                match self.cause_at_the_store().await {
                    Some(cause) => error.with_source(cause),
                    None => error,
                }
            }
            Some(Ok(Some(_))) if self.member.rank != 0 => {
                timeout("all came, but rank 0, which gives the word, has left or is slow")
                    .with_missing_ranks(&[0])
            }
            Some(Ok(Some(_))) => timeout("the last rank came only just now"),
            Some(Err(error)) if error.kind() != ErrorKind::Timeout => error,
            _ => timeout("the store does not answer"),
        }
    }

    /// What the store knows of why a wait may be in vain, such as that it is turning ranks away.
    async fn cause_at_the_store(&self) -> Option<String> {
        let never_set = format!("{}never", self.key_prefix);
        let looked = self.store.wait_for(&[&never_set], Duration::ZERO).await;
        Some(std::error::Error::source(&looked.err()?)?.to_string())
    }
}

fn count(runs: &[Range<u32>]) -> u32 {
    runs.iter().map(|run| run.end - run.start).sum()
}

/// Such as "rank 5", or "ranks 1, 2, 8-15".
fn format_ranks(runs: &[Range<u32>]) -> String {
    let shown = runs.iter().take(RANGES_SHOWN).map(|run| match run.len() {
        3.. => format!("{}-{}", run.start, run.end - 1),
        _ => Vec::from_iter(run.clone().map(|rank| rank.to_string())).join(", "),
    });
    let mut text = Vec::from_iter(shown).join(", ");
    let more = count(runs.get(RANGES_SHOWN..).unwrap_or_default());
    if more > 0 {
        text += &format!(" and {more} more");
    }
    format!("{} {text}", if count(runs) == 1 { "rank" } else { "ranks" })
}

#[cfg(test)]
mod tests {
    use super::format_ranks;

    #[test]
    fn ranks_are_formatted_briefly() {
        assert_eq!(format_ranks(std::slice::from_ref(&(5..6))), "rank 5");
        assert_eq!(format_ranks(&[1..3, 8..11, 12..13]), "ranks 1, 2, 8-10, 12");
        let odd = Vec::from_iter((1..100).step_by(2).map(|rank| rank..rank + 1));
        assert!(format_ranks(&odd).ends_with("37, 39 and 30 more"));
    }
}

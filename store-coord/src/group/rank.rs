//! One process's claim to a rank, and what it does while it waits.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::internal::nonce;
use store_core::{Error, ErrorKind, Result, Store};

use super::Member;
use super::meeting::Meeting;
use crate::records::stem;

pub(super) const FIRST_CHECK: Duration = Duration::from_secs(1);
const RAREST_CHECK: Duration = Duration::from_secs(16);
/// For finding out who is missing. It is used up only if the store or the reporter is slow.
const DIAGNOSIS: Duration = Duration::from_secs(3);
const RANGES_SHOWN: usize = 20;

pub(super) struct Rank {
    pub(super) store: Arc<dyn Store>,
    pub(super) name: String,
    pub(super) stem: String,
    pub(super) member: Member,
    pub(super) timeout: Duration,
    /// Tells this process from any other that has or had its rank.
    pub(super) nonce: String,
}

impl Rank {
    pub(super) fn new(store: Arc<dyn Store>, name: &str, member: Member) -> Self {
        Self {
            timeout: member.timeout.unwrap_or(store.info().timeout()),
            store,
            name: name.to_owned(),
            stem: stem("group", name),
            member,
            nonce: nonce(),
        }
    }

    fn claim_key(&self) -> String {
        format!("{}claim/{}", self.stem, self.member.rank)
    }

    pub(super) async fn claim(&self) -> Result<()> {
        self.store
            .set(&self.claim_key(), self.nonce.as_bytes())
            .await
    }

    pub(super) async fn check_claim(&self) -> Result<()> {
        match self.store.try_get(&self.claim_key()).await? {
            Some(claimant) if claimant != self.nonce => {
                let (rank, name) = (self.member.rank, &self.name);
                let message =
                    format!("a newer process has claimed rank {rank} of the group {name:?}");
                Err(Error::new(ErrorKind::Superseded, message))
            }
            _ => Ok(()),
        }
    }

    /// The pauses between checks during a wait. They grow, so that a large job stays quiet.
    pub(super) fn pauses(&self) -> impl Iterator<Item = Duration> + use<> {
        let rarest = match self.member.on_progress {
            Some(_) => FIRST_CHECK,
            None => RAREST_CHECK,
        };
        std::iter::successors(Some(FIRST_CHECK), move |pause| Some(rarest.min(*pause * 2)))
    }

    pub(super) async fn check_in(&self, meeting: &Meeting<'_>) -> Result<()> {
        self.check_claim().await?;
        if let Some(report) = &self.member.on_progress {
            let missing = meeting.census().await?.len() as u32;
            report(self.member.world_size.saturating_sub(missing));
        }
        Ok(())
    }

    /// Runs beside a wait, and ends only if this process is displaced or the store fails.
    pub(super) async fn keep_watch(&self, meeting: &Meeting<'_>) -> Result<Infallible> {
        let mut pauses = self.pauses();
        loop {
            tokio::time::sleep(pauses.next().unwrap_or(RAREST_CHECK)).await;
            self.check_in(meeting).await?;
        }
    }

    /// The error of a `call` whose deadline has passed. There is no meeting if it never got that far.
    pub(super) async fn timed_out(
        &self,
        call: &str,
        meeting: Option<&Meeting<'_>>,
        deadline: Deadline,
    ) -> Error {
        let diagnosis = async {
            self.check_claim().await?;
            match meeting {
                Some(meeting) => meeting.census().await.map(Some),
                None => Ok(None),
            }
        };
        let waited = deadline.elapsed().as_secs_f64();
        let lead = format!(
            "{call} of the group {:?} timed out after {waited:.3}s",
            self.name
        );
        let timeout = |why: &str| Error::new(ErrorKind::Timeout, format!("{lead}: {why}"));
        match Deadline::after(DIAGNOSIS).run(diagnosis).await {
            Some(Ok(Some(missing))) if !missing.is_empty() => {
                let verb = if missing.len() == 1 { "is" } else { "are" };
                let (ranks, size) = (spell_out(&missing), self.member.world_size);
                let arrived = (size as usize).saturating_sub(missing.len());
                timeout(&format!(
                    "{ranks} {verb} missing ({arrived} of {size} came)"
                ))
                .with_missing_ranks(&missing)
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

    pub(super) fn named<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.with_store(self.store.info().url()))
    }
}

/// Such as "rank 5", or "ranks 1, 2, 8-15".
fn spell_out(ranks: &[u32]) -> String {
    let runs = Vec::from_iter(ranks.chunk_by(|rank, next| rank + 1 == *next));
    let shown = runs.iter().take(RANGES_SHOWN).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        few => Vec::from_iter(few.iter().map(u32::to_string)).join(", "),
    });
    let mut text = Vec::from_iter(shown).join(", ");
    let more: usize = runs.iter().skip(RANGES_SHOWN).map(|run| run.len()).sum();
    if more > 0 {
        text += &format!(" and {more} more");
    }
    format!("{} {text}", if ranks.len() == 1 { "rank" } else { "ranks" })
}

#[cfg(test)]
mod tests {
    use super::spell_out;

    #[test]
    fn ranks_are_spelled_out_briefly() {
        assert_eq!(spell_out(&[5]), "rank 5");
        assert_eq!(spell_out(&[1, 2, 8, 9, 10, 12]), "ranks 1, 2, 8-10, 12");
        let odd = Vec::from_iter((1..100).step_by(2));
        assert!(spell_out(&odd).ends_with("37, 39 and 30 more"));
    }
}

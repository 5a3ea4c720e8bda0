//! What a rank checks while it waits, and what it reports when the wait times out.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use store_core::backend::Deadline;
use store_core::text::{ListStyle, format_ranks};
use store_core::{Error, ErrorKind, Result};

use super::rank::Rank;
use super::rendezvous::Rendezvous;

pub(super) const FIRST_CHECK: Duration = Duration::from_secs(1);
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(16);
/// The time for finding out which ranks are missing. It is used up only if the store or the reporter is slow.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(3);

/// The pauses between checks during a wait. They grow, so that a large job stays quiet.
pub(super) fn pauses(rank: &Rank) -> impl Iterator<Item = Duration> + use<> {
    let longest = match rank.member.on_progress {
        Some(_) => FIRST_CHECK,
        None => LONGEST_CHECK_INTERVAL,
    };
    std::iter::successors(Some(FIRST_CHECK), move |pause| {
        Some(longest.min(*pause * 2))
    })
}

pub(super) async fn periodic_check(rendezvous: &Rendezvous<'_>) -> Result<()> {
    let rank = rendezvous.rank;
    rank.check_claim().await?;
    if let Some(report) = &rank.member.on_progress {
        let missing = count(&rendezvous.missing_ranks().await?);
        report(rank.member.world_size.saturating_sub(missing));
    }
    Ok(())
}

/// Runs beside a wait, and ends only if this process is displaced or the store fails.
pub(super) async fn monitor(rendezvous: &Rendezvous<'_>) -> Result<Infallible> {
    let mut pauses = pauses(rendezvous.rank);
    loop {
        tokio::time::sleep(pauses.next().unwrap_or(LONGEST_CHECK_INTERVAL)).await;
        periodic_check(rendezvous).await?;
    }
}

/// The error of a `call` whose deadline has passed. There is no rendezvous if it never got that far.
pub(super) async fn timed_out(
    rank: &Rank,
    call: &str,
    rendezvous: Option<&Rendezvous<'_>>,
    deadline: Deadline,
) -> Error {
    let diagnosis = async {
        rank.check_claim().await?;
        match rendezvous {
            Some(rendezvous) => rendezvous.missing_ranks().await.map(Some),
            None => Ok(None),
        }
    };
    let waited = deadline.elapsed().as_secs_f64();
    let lead = format!(
        "{call} of the group {:?} timed out after {waited:.3}s",
        rank.name
    );
    let timeout = |why: &str| Error::new(ErrorKind::Timeout, format!("{lead}: {why}"));
    match Deadline::after(DIAGNOSIS_TIMEOUT).run(diagnosis).await {
        Some(Ok(Some(missing))) if !missing.is_empty() => {
            let verb = if count(&missing) == 1 { "is" } else { "are" };
            let (ranks, size) = (as_text(&missing), rank.member.world_size);
            let arrived = size.saturating_sub(count(&missing));
            let error = timeout(&format!(
                "{ranks} {verb} missing ({arrived} of {size} came)"
            ))
            .with_missing_ranks(&Vec::from_iter(missing.into_iter().flatten()));
            match cause_at_the_store(rank).await {
                Some(cause) => error.with_source(cause),
                None => error,
            }
        }
        Some(Ok(Some(_))) if rank.member.rank != 0 => {
            timeout("all came, but rank 0, which gives the word, has left or is slow")
                .with_missing_ranks(&[0])
        }
        Some(Ok(Some(_))) => timeout("the last rank came only just now"),
        Some(Err(error)) if error.kind() != ErrorKind::Timeout => error,
        _ => timeout("the store does not answer"),
    }
}

/// What the store knows of why a wait may be in vain, such as that it is turning ranks away.
async fn cause_at_the_store(rank: &Rank) -> Option<String> {
    let never_set = format!("{}never", rank.key_prefix);
    let looked = rank.store.wait_for(&[&never_set], Duration::ZERO).await;
    Some(std::error::Error::source(&looked.err()?)?.to_string())
}

fn count(runs: &[Range<u32>]) -> u32 {
    runs.iter().map(|run| run.end - run.start).sum()
}

fn as_text(runs: &[Range<u32>]) -> String {
    let runs = runs
        .iter()
        .map(|run| u64::from(run.start)..=u64::from(run.end) - 1);
    format_ranks(&Vec::from_iter(runs), ListStyle::Prose)
}

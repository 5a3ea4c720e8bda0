//! What the dashboard has read of a store.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use store_job::{JobReport, JobSummary, Time, list_jobs};

use crate::{Result, Store, StoreUrl};

/// Of the jobs that have ended, only the latest are shown with their attempts.
const ENDED_REPORTS: usize = 10;
const READS_AT_ONCE: usize = 32;

#[derive(Clone)]
pub struct Overview {
    /// The store's URL, without secrets, and without the timeout that the command gives it.
    pub store: String,
    pub read_at: Time,
    /// The living jobs first, and among equals the latest.
    pub jobs: Vec<JobSummary>,
    /// Of the first of those.
    pub reports: Vec<JobReport>,
    /// Why the store could not be read since.
    pub trouble: Option<String>,
}

impl Overview {
    /// With an `id`, it has only that job, and needs no list of the store's keys.
    pub async fn read(store: &Arc<dyn Store>, url: &StoreUrl, id: Option<&str>) -> Result<Self> {
        let (jobs, reports) = match id {
            Some(id) => {
                let report = JobReport::read(store, id).await?;
                (vec![report.summary.clone()], vec![report])
            }
            None => {
                let mut jobs = list_jobs(store).await?;
                jobs.sort_by_key(JobSummary::relevance);
                let living = jobs.partition_point(|job| job.state.is_alive());
                let shown = stream::iter(jobs.iter().take(living + ENDED_REPORTS));
                let reading = shown.map(|job| JobReport::try_read(store, &job.id));
                let reports: Vec<_> = reading.buffered(READS_AT_ONCE).try_collect().await?;
                // A report is newer than the list, and the page must not contradict itself.
                for (job, report) in jobs.iter_mut().zip(&reports) {
                    report
                        .iter()
                        .for_each(|report| job.clone_from(&report.summary));
                }
                (jobs, reports.into_iter().flatten().collect())
            }
        };
        Ok(Self {
            store: url.clone().without_option("timeout").to_string(),
            read_at: Time::now(),
            jobs,
            reports,
            trouble: None,
        })
    }
}

//! Lists and removes a store's torchrun jobs, shows their history and stacks, and drains their hosts.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use store_job::{
    Drain, History, JobSummary, Stacks, jobs_table, list_jobs, no_such_job, only_job, remove_job,
    shown,
};

use super::args::{HostArgs, JobArgs};
use super::exit::{self, Answer, Failure};
use super::{existing, output};
use crate::backend::Deadline;
use crate::{Error, ErrorKind, Registry, Result, Store, StoreUrl};

pub async fn list(
    registry: &Registry,
    url: StoreUrl,
    remove: Option<&str>,
    json: bool,
) -> Result<Answer, Failure> {
    let store = existing::open(registry, url).await?;
    let mut answer = Answer::Yes;
    match remove {
        Some(id) if remove_job(&store, id).await? => {}
        Some(id) => {
            exit::report(&no_such_job(&store, id).await);
            answer = Answer::No;
        }
        None => match list_jobs(&store).await? {
            jobs if json => output::json(&jobs.iter().map(JobSummary::to_json).collect())?,
            jobs if jobs.is_empty() => {}
            jobs => output::line(jobs_table(&jobs))?,
        },
    }
    store.close().await?;
    Ok(answer)
}

/// Gives the store, and the id of the job that is meant.
async fn open(
    registry: &Registry,
    args: &JobArgs,
    timeout: Option<Duration>,
) -> Result<(Arc<dyn Store>, String)> {
    let store = existing::open(registry, args.store.url_for_a_look(timeout)?).await?;
    let id = match &args.job {
        Some(id) => Some(id.clone()),
        None => only_job(&store).await?,
    };
    let none = || {
        Error::new(ErrorKind::InvalidArgument, "no torchrun job is there")
            .with_store(store.info().url())
    };
    let id = id.ok_or_else(none)?;
    Ok((store, id))
}

pub async fn history(
    registry: &Registry,
    args: JobArgs,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let (store, id) = open(registry, &args, timeout).await?;
    match History::read(&store, &id).await? {
        history if args.json => output::json(&history.to_json())?,
        history => output::line(history)?,
    }
    store.close().await?;
    Ok(Answer::Yes)
}

pub async fn stacks(
    registry: &Registry,
    args: JobArgs,
    rank: Option<u32>,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let (store, id) = open(registry, &args, timeout).await?;
    match Stacks::read(&store, &id, rank).await? {
        stacks if args.json => output::json(&stacks.to_json())?,
        stacks => output::line(stacks)?,
    }
    store.close().await?;
    Ok(Answer::Yes)
}

pub async fn drain(
    registry: &Registry,
    args: HostArgs,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let (store, id) = open(registry, &args.job, timeout).await?;
    let deadline = Deadline::after(args.job.store.url(timeout)?.timeout()?);
    let drain = Drain::begin(&store, &id, &args.host).await?;
    let host = shown(&drain.host);
    let Some(idle) = deadline.run(drain.until_idle(&store, &id)).await else {
        let cause = format!("{host} is drained, but its workers have not ended yet");
        return Err(Error::timeout(deadline.elapsed()).with_source(cause).into());
    };
    idle?;
    let mut text = format!(
        "{host} is drained, and has no workers of job {}",
        shown(&id)
    );
    if drain.hosts_store {
        text += ". Its agent hosts the job's store, so leave that running";
    }
    conclude(&*store, &drain, &id, args.job.json, text).await
}

pub async fn undrain(
    registry: &Registry,
    args: HostArgs,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let (store, id) = open(registry, &args.job, timeout).await?;
    let drain = Drain::undo(&store, &id, &args.host).await?;
    let text = format!("job {} may use {}", shown(&id), shown(&drain.host));
    conclude(&*store, &drain, &id, args.job.json, text).await
}

async fn conclude(
    store: &dyn Store,
    drain: &Drain,
    id: &str,
    json: bool,
    text: String,
) -> Result<Answer, Failure> {
    match json {
        true => output::json(
            &json!({"job": id, "host": drain.host, "hosts_store": drain.hosts_store, "drained": drain.drained}),
        )?,
        false => output::line(text)?,
    }
    store.close().await?;
    Ok(Answer::Yes)
}

//! Lists and removes a store's torchrun jobs.

use serde_json::json;
use store_core::text::escaped;
use store_job::{job_states, remove_job};

use super::exit::{Answer, Failure};
use super::{existing, output};
use crate::{Registry, StoreUrl};

pub async fn run(
    registry: &Registry,
    url: StoreUrl,
    remove: Option<&str>,
    json: bool,
) -> Result<Answer, Failure> {
    let store = existing::open(registry, url).await?;
    let mut answer = Answer::Yes;
    match remove {
        Some(id) => answer = remove_job(&store, id).await?.into(),
        None if json => {
            let jobs = job_states(&store).await?.into_iter();
            output::json(
                &jobs
                    .map(|(id, state)| json!({"id": id, "state": state.name()}))
                    .collect(),
            )?;
        }
        None => {
            for (id, state) in job_states(&store).await? {
                output::line(format!("{:9}  {}", state.name(), escaped(&id)))?;
            }
        }
    }
    store.close().await?;
    Ok(answer)
}

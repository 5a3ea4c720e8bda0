//! The commands that make one call.

use std::ffi::OsString;
use std::io::Read;
use std::time::{Duration, Instant};

use store_core::internal::borrowed;

use crate::{KeyCounting, KeyDeletion, KeyListing, Store, StoreExt};

use super::args::{Data, Target};
use super::exit::{Answer, Failure};
use super::output;

pub async fn run(command: Data, timeout: Option<Duration>) -> Result<Answer, Failure> {
    let url = target(&command).url(timeout)?;
    let input = match &command {
        Data::Set { value, .. } => value_or_stdin(value)?,
        _ => Vec::new(),
    };
    let opening = Instant::now();
    let store = crate::registry().open_url(url).await?;
    // One deadline covers connecting and waiting together.
    let left = store.info().timeout().saturating_sub(opening.elapsed());
    let answer = call(&*store, command, &input, left).await;
    let closed = store.close().await;
    let answer = answer?;
    closed?;
    Ok(answer)
}

fn target(command: &Data) -> &Target {
    match command {
        Data::Set { store, .. }
        | Data::Get { store, .. }
        | Data::Add { store, .. }
        | Data::Cas { store, .. }
        | Data::Wait { store, .. }
        | Data::Check { store, .. }
        | Data::Delete { store, .. }
        | Data::Count { store }
        | Data::Keys { store, .. }
        | Data::Capabilities { store, .. } => store,
    }
}

pub fn value_or_stdin(value: &OsString) -> Result<Vec<u8>, Failure> {
    if value != "-" {
        return Ok(value.as_encoded_bytes().to_vec());
    }
    let mut input = Vec::new();
    let read = std::io::stdin().read_to_end(&mut input);
    read.map_err(|cause| Failure::io("cannot read standard input", cause))?;
    Ok(input)
}

async fn call(
    store: &dyn Store,
    command: Data,
    input: &[u8],
    timeout: Duration,
) -> Result<Answer, Failure> {
    match command {
        Data::Set { key, .. } => store.set(&key, input).await?,
        Data::Get { key, .. } => output::value(&store.get_for(&key, timeout).await?)?,
        Data::Add { key, delta, .. } => output::line(store.add(&key, delta).await?)?,
        Data::Cas {
            key,
            expected,
            desired,
            ..
        } => {
            let (expected, desired) = (expected.as_encoded_bytes(), desired.as_encoded_bytes());
            let after = store.compare_set(&key, expected, desired).await?;
            after.as_deref().map(output::value).transpose()?;
            return Ok((after.as_deref() == Some(desired)).into());
        }
        Data::Wait { keys, .. } => store.wait_for(&borrowed(&keys), timeout).await?,
        Data::Check { keys, .. } => return Ok(store.check(&borrowed(&keys)).await?.into()),
        Data::Delete { key, .. } => {
            let deletion = store.capability::<dyn KeyDeletion>()?;
            return Ok(deletion.delete_key(&key).await?.into());
        }
        Data::Count { .. } => {
            output::line(store.capability::<dyn KeyCounting>()?.num_keys().await?)?;
        }
        Data::Keys { prefix, json, .. } => {
            let listing = store.capability::<dyn KeyListing>()?;
            output::list(&listing.list_keys(&prefix.unwrap_or_default()).await?, json)?;
        }
        Data::Capabilities { json, .. } => output::list(&store.capabilities(), json)?,
    }
    Ok(Answer::Yes)
}

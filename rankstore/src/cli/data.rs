//! The commands that make one call.

use std::ffi::OsString;
use std::io::Read;
use std::time::{Duration, Instant};

use store_core::backend::{borrowed, off_runtime};

use crate::{
    Error, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Leasing, PrefixDeletion, Registry,
    Store, StoreExt,
};

use super::args::{Data, Target};
use super::exit::{Answer, Failure};
use super::{existing, output};

const SHORT_INPUT: usize = 1 << 20;

pub async fn run(
    registry: &Registry,
    command: Data,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let url = target(&command).url(timeout)?;
    if let Data::Clear { prefix, all, .. } = &command {
        check_clearing(prefix.as_deref().unwrap_or_default(), *all, url.prefix())?;
    }
    let input = match &command {
        // A short value is whole before the store is needed, however slowly it comes.
        Data::Set { value, .. } if value == "-" => read_stdin(Vec::new(), SHORT_INPUT)?,
        Data::Set { value, .. } => value.as_encoded_bytes().to_vec(),
        _ => Vec::new(),
    };
    let opening = Instant::now();
    let store = match command {
        Data::Set { .. } | Data::Add { .. } | Data::Cas { .. } => registry.open_url(url).await?,
        Data::Get { .. } | Data::Wait { .. } => existing::open_once_created(registry, url).await?,
        _ => existing::open(registry, url).await?,
    };
    // One deadline covers connecting and waiting together.
    let left = store.info().timeout().saturating_sub(opening.elapsed());
    let answer = call(&*store, command, input, left).await;
    let closed = store.close().await;
    let answer = answer?;
    closed?;
    Ok(answer)
}

/// An unset variable in a script must not empty a whole store.
fn check_clearing(prefix: &str, all: bool, of_url: Option<&str>) -> Result<(), Error> {
    let message = match (prefix, all, of_url) {
        ("", false, None) => {
            "an empty prefix deletes everything in the store; add --all to do that"
        }
        (_, true, _) if !prefix.is_empty() => "give either a prefix or --all",
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::InvalidArgument, message))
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
        | Data::Clear { store, .. }
        | Data::Count { store }
        | Data::Keys { store, .. }
        | Data::Leases { store, .. }
        | Data::Capabilities { store, .. } => store,
    }
}

pub fn value_or_stdin(value: &OsString) -> Result<Vec<u8>, Failure> {
    if value != "-" {
        return Ok(value.as_encoded_bytes().to_vec());
    }
    Ok(read_stdin(Vec::new(), usize::MAX)?)
}

/// Reads on until the end, or until `input` is longer than `limit`.
fn read_stdin(mut input: Vec<u8>, limit: usize) -> Result<Vec<u8>, Error> {
    let wanted = limit.saturating_add(1).saturating_sub(input.len());
    let read = std::io::stdin().take(wanted as u64).read_to_end(&mut input);
    read.map_err(|cause| {
        Error::new(ErrorKind::Io, "cannot read standard input").with_source(cause)
    })?;
    Ok(input)
}

async fn rest_of_stdin(start: Vec<u8>, store: &dyn Store) -> Result<Vec<u8>, Error> {
    let limit = store.info().limits().max_value_len.unwrap_or(usize::MAX);
    let input = off_runtime(move || read_stdin(start, limit)).await?;
    if input.len() > limit {
        let message = format!("standard input is past the limit of {limit} bytes for a value");
        return Err(Error::new(ErrorKind::TooLarge, message).with_store(store.info().url()));
    }
    Ok(input)
}

async fn call(
    store: &dyn Store,
    command: Data,
    input: Vec<u8>,
    timeout: Duration,
) -> Result<Answer, Failure> {
    match command {
        Data::Set { key, value, .. } if value == "-" && input.len() > SHORT_INPUT => {
            store.set(&key, &rest_of_stdin(input, store).await?).await?;
        }
        Data::Set { key, .. } => store.set(&key, &input).await?,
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
        Data::Clear { prefix, .. } => {
            let deletion = store.capability::<dyn PrefixDeletion>()?;
            output::line(deletion.delete_prefix(&prefix.unwrap_or_default()).await?)?;
        }
        Data::Count { .. } => {
            output::line(store.capability::<dyn KeyCounting>()?.num_keys().await?)?;
        }
        Data::Keys { prefix, json, .. } => {
            let listing = store.capability::<dyn KeyListing>()?;
            output::list(&listing.list_keys(&prefix.unwrap_or_default()).await?, json)?;
        }
        Data::Leases { prefix, json, .. } => {
            let leasing = store.capability::<dyn Leasing>()?;
            let leases = leasing.leases(&prefix.unwrap_or_default()).await?;
            output::list(&Vec::from_iter(leases.iter().map(|(name, ..)| name)), json)?;
        }
        Data::Capabilities { json, .. } => output::list(&store.capabilities(), json)?,
    }
    Ok(Answer::Yes)
}

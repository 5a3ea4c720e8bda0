//! The commands that join a group and make one call.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Bytes, Error, ErrorKind, Group, Member, Registry, Result, Store, StoreUrl, TcpStore};

use super::args::{Collective, GroupArgs};
use super::data::value_or_stdin;
use super::exit::{Answer, Failure};
use super::output;

pub async fn run(
    registry: &Registry,
    command: Collective,
    timeout: Option<Duration>,
) -> Result<Answer, Failure> {
    let (Collective::Barrier { place }
    | Collective::Gather { place, .. }
    | Collective::Broadcast { place, .. }) = &command;
    let (url, member) = resolve(place, timeout)?;
    let value = match &command {
        Collective::Gather { value, .. } => value_or_stdin(value)?,
        Collective::Broadcast { value, .. } if member.rank() == 0 => {
            let missing = || Error::new(ErrorKind::InvalidArgument, "rank 0 must give a VALUE");
            value_or_stdin(value.as_ref().ok_or_else(missing)?)?
        }
        _ => Vec::new(),
    };
    let progress = Progress::default();
    let is_hosted_by_rank_0 = matches!(url.scheme(), "tcp" | "env")
        && url.rank()?.is_some()
        && url.option("serve").is_none();
    let opened = join(registry, url, &place.name, progress.attach(member)).await;
    let (store, joined) = opened
        .inspect_err(|_| progress.erase())
        .map_err(|error| match error.kind() {
            ErrorKind::Unreachable if is_hosted_by_rank_0 => {
                let message = "rank 0, which should host the store, is missing";
                Error::new(ErrorKind::Timeout, message).with_source(error)
            }
            _ => error,
        })?;
    let called = async {
        let mut group = joined?;
        let values = match command {
            Collective::Barrier { .. } => group.barrier().await.map(|()| Vec::new()),
            Collective::Gather { .. } => group.all_gather(&value).await,
            Collective::Broadcast { .. } => {
                group.broadcast(0, &value).await.map(|value| vec![value])
            }
        };
        Ok::<_, Error>((values?, group))
    };
    let called = called.await;
    progress.erase();
    let (values, group) = match called {
        Ok(done) => done,
        Err(error) => {
            let status = super::exit::report(&error);
            crate::give_up(&*store).await;
            return Err(Failure::Reported(status));
        }
    };
    let printed = print(&command, &values);
    leave(group, &store).await;
    printed.map(|()| Answer::Yes)
}

fn resolve(place: &GroupArgs, timeout: Option<Duration>) -> Result<(StoreUrl, Member)> {
    let mut url = place.store.member_url(timeout)?;
    let member = Member::or_env(
        place.rank.or(url.rank()?),
        place.world_size.or(url.world_size()?),
    )?;
    match url.scheme() {
        "hash" if member.world_size() > 1 => {
            let message = "hash:// lives in one process, so ranks cannot meet there";
            return Err(Error::new(ErrorKind::BadUrl, message));
        }
        "env" => url = store_tcp::with_rank(url, member.rank(), Some(member.world_size())),
        _ => {}
    }
    store_tcp::label_as_rank(member.rank());
    Ok((url, member))
}

/// A quick rank can reach the host of the call before, just as that stops. It then starts over.
async fn join(
    registry: &Registry,
    url: StoreUrl,
    name: &str,
    member: Member,
) -> Result<(Arc<dyn Store>, Result<Group>)> {
    let started = Instant::now();
    let open = async |url: StoreUrl| match registry.open_url(url.clone()).await {
        Err(error) if is_gone(&error) => registry.open_url(url).await,
        opened => opened,
    };
    let mut store = open(url.clone()).await?;
    let timeout = store.info().timeout();
    loop {
        let left = || timeout.saturating_sub(started.elapsed());
        let joining = member
            .clone()
            .with_timeout(left())
            .join(Arc::clone(&store), name);
        let mut joined = joining.await;
        if left().is_zero() || !joined.as_ref().is_err_and(is_gone) {
            joined
                .iter_mut()
                .for_each(|group| group.set_timeout(timeout));
            return Ok((store, joined));
        }
        crate::give_up(&*store).await;
        let mut url = url.clone();
        if timeout != Duration::MAX {
            url = url.with_timeout(left());
        }
        store = open(url).await?;
    }
}

fn is_gone(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionLost | ErrorKind::StoreReset
    )
}

/// The call is done, so nothing here fails it.
async fn leave(mut group: Group, store: &Arc<dyn Store>) {
    let tcp = store.backend::<TcpStore>();
    if tcp.is_some_and(|tcp| tcp.hosted_addr().is_some()) {
        // The store is not closed, since that would wait for ranks that have connected for their next call.
        let _ = group.leave_last().await;
        return;
    }
    if tcp.is_some() {
        // Closing has no short limit here, since a rank that hosts waits for this.
        let _ = group.close().await;
    } else {
        crate::close_briefly(&mut group).await;
    }
    let _ = store.close().await;
}

fn print(command: &Collective, values: &[Bytes]) -> Result<(), Failure> {
    match command {
        Collective::Gather { json, .. } => {
            let texts = values.iter().map(|value| String::from_utf8_lossy(value));
            output::list(&Vec::from_iter(texts), *json)
        }
        _ => values.iter().try_for_each(|value| output::value(value)),
    }
}

/// A line on a terminal that says how many ranks have arrived.
#[derive(Default)]
struct Progress {
    is_shown: Arc<AtomicBool>,
}

const ERASE_LINE: &str = "\r\x1b[K";

impl Progress {
    fn attach(&self, member: Member) -> Member {
        if !io::stderr().is_terminal() {
            return member;
        }
        let (is_shown, size) = (Arc::clone(&self.is_shown), member.world_size());
        member.with_progress(move |arrived| {
            is_shown.store(true, Ordering::Relaxed);
            let _ = write!(
                io::stderr(),
                "{ERASE_LINE}{arrived} of {size} ranks have arrived"
            );
        })
    }

    fn erase(&self) {
        if self.is_shown.load(Ordering::Relaxed) {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}

//! The commands that join a group and make one call.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankstore::backend::Deadline;
use rankstore::{Bytes, Error, ErrorKind, Group, Member, Result, Store, StoreUrl, TcpStore};

use crate::args::{Collective, Place};
use crate::data::value_or_stdin;
use crate::exit::{Answer, Failure};
use crate::output;

pub async fn run(command: Collective, timeout: Option<Duration>) -> Result<Answer, Failure> {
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
    let (store, joined) = join(url, &place.name, progress.attach(member)).await?;
    let called = async {
        let mut group = joined?;
        group.set_timeout(store.info().timeout());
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
            // A host lingers here, so that the others learn the cause too.
            let _ = store.close().await;
            return Err(error.into());
        }
    };
    let printed = print(&command, &values);
    leave(group, &store).await;
    printed.map(|()| Answer::Yes)
}

fn resolve(place: &Place, timeout: Option<Duration>) -> Result<(StoreUrl, Member)> {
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
        // So that rank 0 hosts at MASTER_ADDR, wherever its rank came from.
        "env"
            if std::env::var("RANKSTORE_URL")
                .unwrap_or_default()
                .trim()
                .is_empty() =>
        {
            url = url
                .with_option("rank", member.rank())
                .with_option("world_size", member.world_size());
        }
        _ => {}
    }
    Ok((url, member))
}

/// A quick rank can reach the host of the call before, just as that stops. It then starts over.
async fn join(
    url: StoreUrl,
    name: &str,
    member: Member,
) -> Result<(Arc<dyn Store>, Result<Group>)> {
    let started = Deadline::after(Duration::MAX);
    loop {
        let is_late = |timeout| started.elapsed() >= timeout;
        let store = match rankstore::registry().open_url(url.clone()).await {
            Err(error) if is_gone(&error) && !is_late(Duration::from_secs(10)) => continue,
            opened => opened?,
        };
        let timeout = store.info().timeout();
        let member = member
            .clone()
            .with_timeout(timeout.saturating_sub(started.elapsed()));
        match member.join(Arc::clone(&store), name).await {
            Err(error) if is_gone(&error) && !is_late(timeout) => drop(store.close().await),
            joined => return Ok((store, joined)),
        }
    }
}

fn is_gone(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionLost | ErrorKind::StoreReset
    )
}

/// The call is done, so nothing here fails it.
async fn leave(group: Group, store: &Arc<dyn Store>) {
    let tcp = store.backend::<TcpStore>();
    if tcp.is_some_and(|tcp| tcp.hosted_addr().is_some()) {
        // Not `close`, which would wait for ranks that have connected for their next call.
        let _ = group.leave_last().await;
        return;
    }
    if tcp.is_some() {
        let _ = group.leave().await;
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

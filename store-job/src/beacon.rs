//! Finds at once that an agent's process has ended, whatever the job's store is.
//!
//! Each agent listens on a port, its *beacon*, which says the agent's id and nothing else. The few nodes before it
//! each keep a connection there. If that is closed in good order and a new one is refused, the agent's own machine
//! has said that the process is gone. A cut connection is just made again, and a machine that says nothing is left to
//! the `ttl`.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use store_coord::Generation;
use store_coord::supervised::Speaker;
use store_core::backend::Deadline;
use store_core::{Result, Store, StoreExt};
use store_tcp::keepalive;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket, lookup_host};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::meeting::Meeting;

/// Each node watches so many after it. Of more neighbours that die together, the last ones cost the `ttl`.
const WATCHED: u32 = 4;
/// Anyone can connect, and must not use up the agent's descriptors.
const MOST_CONNECTIONS: usize = 64;
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
/// A process that is ending may still take a connection, so the first tries follow each other closely.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(5)];

/// One agent's beacon, and its connections to those of others.
#[derive(Default)]
pub(crate) struct Beacons {
    /// By this machine's address. None closes before the agent has left, since that would read as its death.
    ports: HashMap<IpAddr, u16>,
    serving: JoinSet<()>,
    watching: JoinSet<()>,
}

impl Beacons {
    /// Tells the new attempt of this node's beacon, and watches its neighbours there instead of the last one's.
    pub(crate) async fn begin(
        &mut self,
        generation: &Generation,
        meeting: &Meeting,
        id: &str,
        speaker: Speaker,
    ) {
        self.watching = JoinSet::new();
        let address = self.listen(meeting, id).await;
        let address =
            address.inspect_err(|error| tracing::debug!("this node has no beacon: {error}"));
        let own = json!(address.ok().map(|address| (address, id))).to_string();
        let (store, node, size) = (generation.store(), generation.rank(), generation.size());
        self.watching.spawn(async move {
            if let Err(error) = watch_neighbours(&*store, &own, node, size, &speaker).await {
                tracing::debug!("this node watches no beacon: {error}");
            }
        });
    }

    async fn listen(&mut self, meeting: &Meeting, id: &str) -> io::Result<SocketAddr> {
        let ip = own_address(meeting).await?;
        if let Some(port) = self.ports.get(&ip) {
            return Ok((ip, *port).into());
        }
        let listener = TcpListener::bind((ip, 0)).await?;
        let address = listener.local_addr()?;
        self.ports.insert(ip, address.port());
        self.serving.spawn(serve(listener, id.into()));
        Ok(address)
    }
}

/// The address from which this machine reaches node 0. Connecting a UDP socket sends nothing.
async fn own_address(meeting: &Meeting) -> io::Result<IpAddr> {
    let first = match meeting.outer_address {
        Some(ip) => Some((ip, meeting.port).into()),
        None => lookup_host((&*meeting.host, meeting.port)).await?.next(),
    };
    let first: SocketAddr = first.ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr = match first {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(first).await?;
    Ok(socket.local_addr()?.ip())
}

async fn watch_neighbours(
    store: &dyn Store,
    own: &str,
    node: u32,
    size: u32,
    speaker: &Speaker,
) -> Result<()> {
    let key = |node: u32| format!("rankstore/beacon/{}", node % size);
    store.set(&key(node), own.as_bytes()).await?;
    let keys = Vec::from_iter(
        (1..size)
            .take(WATCHED as usize)
            .map(|step| key(node + step)),
    );
    let beacons = store.multi_get(&keys).await?.into_iter();
    let beacons = beacons.filter_map(|beacon| serde_json::from_slice(&beacon).ok());
    let watch = async |(address, id): (SocketAddr, String)| {
        until_dead(address, &id).await;
        speaker.report_death(&id);
    };
    join_all(beacons.map(watch)).await;
    Ok(())
}

async fn serve(listener: TcpListener, id: Arc<str>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(PAUSES[1]).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MOST_CONNECTIONS {
            let id = Arc::clone(&id);
            connections.spawn(async move {
                stream.write_all(id.as_bytes()).await?;
                until_closed(&mut stream).await
            });
        }
    }
}

/// It fails unless the other end closes the connection in good order.
async fn until_closed(stream: &mut TcpStream) -> io::Result<()> {
    keepalive::enable(&*stream, keepalive::DEFAULT_IDLE)?;
    match stream.read(&mut [0]).await? {
        0 => Ok(()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

async fn connect(address: SocketAddr, id: &str) -> io::Result<TcpStream> {
    let (mut stream, mut greeting) = (TcpStream::connect(address).await?, vec![0; id.len()]);
    stream.read_exact(&mut greeting).await?;
    (greeting == id.as_bytes())
        .then_some(stream)
        .ok_or(io::ErrorKind::InvalidData.into())
}

/// A refusal alone is no proof: a firewall refuses too, and the address may lead to another machine from here.
async fn until_dead(address: SocketAddr, id: &str) {
    let (mut was_closed, mut pause) = (false, PAUSES[0]);
    loop {
        match Deadline::after(TIME_TO_CONNECT)
            .run(connect(address, id))
            .await
        {
            Some(Ok(mut stream)) => {
                (was_closed, pause) = (until_closed(&mut stream).await.is_ok(), PAUSES[0])
            }
            Some(Err(error)) if was_closed && error.kind() == io::ErrorKind::ConnectionRefused => {
                return;
            }
            Some(Err(_)) => pause = (2 * pause).min(PAUSES[1]),
            None => was_closed = false,
        }
        sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinHandle;

    use super::*;

    const ID: &str = "0123";

    /// Gives a watch of a beacon that has ended these connections, each after a greeting, and has then closed its port.
    async fn watch_after(cuts: &[(&str, bool)]) -> JoinHandle<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let watch = tokio::spawn(until_dead(listener.local_addr().unwrap(), ID));
        for (greeting, is_orderly) in cuts {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(!watch.is_finished());
            stream.write_all(greeting.as_bytes()).await.unwrap();
            if !is_orderly {
                stream.set_zero_linger().unwrap();
            }
        }
        watch
    }

    #[tokio::test]
    async fn a_beacon_that_closes_and_then_refuses_is_dead() {
        let cuts = [true, false, true, true].map(|is_orderly| (ID, is_orderly));
        watch_after(&cuts).await.await.unwrap();
    }

    #[tokio::test]
    async fn a_refusal_after_a_reset_or_after_a_stranger_proves_nothing() {
        for cut in [(ID, false), ("9999", true)] {
            let watch = watch_after(&[cut]).await;
            tokio::time::pause();
            sleep(100 * PAUSES[1]).await;
            tokio::time::resume();
            assert!(!watch.is_finished());
        }
    }
}

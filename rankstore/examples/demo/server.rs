//! Stands in for the service that a real backend would talk to.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rankstore::backend::{add_to_counter, compare_matches, nonce};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::protocol::{Request, receive, send};

type Map = HashMap<String, Vec<u8>>;

/// Serves on a free loopback port, until the set of tasks is dropped.
pub fn start() -> io::Result<(JoinSet<()>, SocketAddr)> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (address, mut task) = (socket.local_addr()?, JoinSet::new());
    task.spawn(accept(socket.listen(1024)?));
    Ok((task, address))
}

async fn accept(listener: TcpListener) {
    let (map, epoch, mut clients) = (watch::Sender::new(Map::new()), nonce(), JoinSet::new());
    while let Ok((stream, _)) = listener.accept().await {
        while clients.try_join_next().is_some() {}
        clients.spawn(serve(stream, map.clone(), epoch.clone()));
    }
}

/// It tells every waiter of every change, which is simple, and slow with many waiters.
fn update<T: Default>(map: &watch::Sender<Map>, change: impl FnOnce(&mut Map) -> T) -> T {
    let mut outcome = T::default();
    map.send_modify(|map| outcome = change(map));
    outcome
}

async fn serve(mut stream: TcpStream, map: watch::Sender<Map>, epoch: String) -> io::Result<()> {
    let stream = &mut stream;
    loop {
        match receive(stream).await? {
            Request::Epoch => send(stream, &epoch).await?,
            Request::Read(keys) => {
                let values = Vec::from_iter(keys.iter().map(|key| map.borrow().get(key).cloned()));
                send(stream, &values).await?;
            }
            Request::Presence(keys) => {
                let present = Vec::from_iter(keys.iter().map(|key| map.borrow().contains_key(key)));
                send(stream, &present).await?;
            }
            Request::Wait(keys) => {
                let mut changes = map.subscribe();
                let all = changes.wait_for(|map| keys.iter().all(|key| map.contains_key(key)));
                let came = timeout(Duration::from_secs(1), all).await.is_ok();
                send(stream, &came).await?;
            }
            Request::Write(pairs) => send(stream, &update(&map, |map| map.extend(pairs))).await?,
            Request::Add(key, delta) => {
                let sum = update(&map, |map| {
                    let sum = add_to_counter(&key, map.get(&key).map(Vec::as_slice), delta).ok()?;
                    map.insert(key, sum.to_string().into());
                    Some(sum)
                });
                send(stream, &sum).await?;
            }
            Request::CompareSet(key, expected, desired) => {
                let after = update(&map, |map| {
                    if compare_matches(map.get(&key).map(Vec::as_slice), &expected) {
                        map.insert(key.clone(), desired);
                    }
                    map.get(&key).cloned()
                });
                send(stream, &after).await?;
            }
            Request::Delete(key) => {
                send(stream, &update(&map, |map| map.remove(&key).is_some())).await?;
            }
            Request::Expire(key, after) => {
                let (exists, map) = (map.borrow().contains_key(&key), map.clone());
                if exists {
                    tokio::spawn(async move {
                        sleep(after).await;
                        update(&map, |map| map.remove(&key))
                    });
                }
                send(stream, &exists).await?;
            }
        }
    }
}

//! Loads on a server, in the requests that stock clients send.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bench::{Client, Watched, field, list, opcode, request};
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use rankstore::{Group, Store};
use tokio::io::AsyncReadExt;

use crate::contenders::Side;

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu: f64,
    pub wall: f64,
    pub mib: f64,
}

pub async fn measure(server: Watched, load: impl Future) -> Usage {
    server.reset_peak();
    let (resident, cpu, started) = (server.mib("VmRSS"), server.cpu_seconds(), Instant::now());
    let _kept = load.await;
    Usage {
        wall: started.elapsed().as_secs_f64(),
        cpu: server.cpu_seconds() - cpu,
        mib: server.mib("VmHWM") - resident + server.unmapped_mib(),
    }
}

pub async fn connect(server: SocketAddr, count: usize) -> Vec<Client> {
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(Client::connect(server).await);
    }
    clients
}

/// Handles of our own client, each with its session.
pub async fn open_many(server: SocketAddr, count: usize) -> Vec<Arc<dyn Store>> {
    let url = format!("tcp://{server}");
    let opening = stream::iter(0..count).map(|_| rankstore::open(&url));
    opening.buffer_unordered(64).try_collect().await.unwrap()
}

/// Gives each a task, and keeps what they give until all are done.
pub async fn together<T: Send + 'static>(
    tasks: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
) -> Vec<T> {
    let finished = join_all(Vec::from_iter(tasks.into_iter().map(tokio::spawn))).await;
    finished.into_iter().map(Result::unwrap).collect()
}

pub fn value_of(rank: usize) -> Vec<u8> {
    (rank as u32).to_le_bytes().repeat(32)
}

pub async fn all_gather(
    server: SocketAddr,
    process: Watched,
    ranks: usize,
    is_shuffled: bool,
) -> Usage {
    let keys = Vec::from_iter((0..ranks).map(|rank| format!("gather/{rank}")));
    let values: Arc<[_]> = (0..ranks).map(|rank| field(value_of(rank))).collect();
    let clients = connect(server, ranks)
        .await
        .into_iter()
        .enumerate()
        .map(|(rank, mut client)| {
            let mut order = Vec::from_iter(0..ranks);
            if is_shuffled {
                fastrand::Rng::with_seed(rank as u64).shuffle(&mut order);
            }
            let (set, values) = (
                request(opcode::SET, &keys[rank], &values[rank]),
                Arc::clone(&values),
            );
            let mut on_all = list(opcode::WAIT, order.iter().map(|rank| &keys[*rank]));
            async move {
                client.send(&set).await;
                client.exchange(&on_all, &[0]).await;
                on_all[0] = opcode::MULTI_GET;
                client.send(&on_all).await;
                let mut reply = vec![0; 256 * values[0].len()];
                for ranks in order.chunks(256) {
                    let reply = &mut reply[..ranks.len() * values[0].len()];
                    client.0.read_exact(reply).await.unwrap();
                    assert!(
                        reply
                            .chunks(values[0].len())
                            .eq(ranks.iter().map(|rank| &values[*rank]))
                    );
                }
                client
            }
        });
    measure(process, together(Vec::from_iter(clients))).await
}

pub async fn one_large_value(server: SocketAddr, process: Watched) -> Usage {
    let value: Arc<[u8]> = field(Vec::from_iter((0..1 << 20).map(|index| index as u8))).into();
    let mut clients = connect(server, 256).await;
    let wait = list(opcode::WAIT, ["large"].iter());
    clients[0]
        .exchange(
            &[request(opcode::SET, "large", &value), wait.clone()].concat(),
            &[0],
        )
        .await;
    let readers = clients.into_iter().map(|mut client| {
        let (wait, value) = (wait.clone(), Arc::clone(&value));
        async move {
            client.exchange(&wait, &[0]).await;
            client
                .exchange(&request(opcode::GET, "large", &[]), &value)
                .await;
            client
        }
    });
    measure(process, together(readers)).await
}

/// The times are for one request, in microseconds.
pub async fn add_and_get(server: SocketAddr, process: Watched, side: Side, depth: usize) -> Usage {
    const CONNECTIONS: usize = 64;
    let each = if depth == 1 { 2000 } else { 8192 };
    let mut clients = Vec::new();
    for number in 0..CONNECTIONS {
        let (key, is_redis) = (format!("counter/{number}"), side == Side::Redis);
        let mut client = if is_redis {
            Client::bare(server).await
        } else {
            Client::connect(server).await
        };
        let resp_key = format!("${}\r\n{key}\r\n", key.len());
        let step = |index: usize| {
            let (sum, text) = (index as i64 / 2 + 1, (index / 2 + 1).to_string());
            match (is_redis, index.is_multiple_of(2)) {
                (false, true) => (
                    request(opcode::ADD, &key, &1_i64.to_le_bytes()),
                    sum.to_le_bytes().into(),
                ),
                (false, false) => (request(opcode::GET, &key, &[]), field(text)),
                (true, true) => (
                    format!("*3\r\n$6\r\nINCRBY\r\n{resp_key}$1\r\n1\r\n").into(),
                    format!(":{sum}\r\n").into(),
                ),
                (true, false) => (
                    format!("*2\r\n$3\r\nGET\r\n{resp_key}").into(),
                    format!("${}\r\n{text}\r\n", text.len()).into(),
                ),
            }
        };
        let exchanges = Vec::from_iter((0..each).step_by(depth).map(|first| {
            let (requests, replies): (Vec<Vec<u8>>, Vec<Vec<u8>>) =
                (first..first + depth).map(step).unzip();
            (requests.concat(), replies.concat())
        }));
        clients.push(async move {
            for (requests, replies) in &exchanges {
                client.exchange(requests, replies).await;
            }
            (client, exchanges)
        });
    }
    let (usage, scale) = (
        measure(process, together(clients)).await,
        1e6 / (CONNECTIONS * each) as f64,
    );
    Usage {
        cpu: usage.cpu * scale,
        wall: usage.wall * scale,
        ..usage
    }
}

pub const CROWD: usize = 16_000;

pub async fn barriers(server: SocketAddr, process: Watched) -> Usage {
    let load = async {
        let connecting = (0..64).map(|_| connect(server, CROWD / 64));
        together(
            together(connecting)
                .await
                .into_iter()
                .flatten()
                .map(async |mut client| {
                    for barrier in 0..5 {
                        let arrival = request(
                            opcode::BARRIER,
                            &format!("barrier/{barrier}"),
                            &(CROWD as i64).to_le_bytes(),
                        );
                        client.exchange(&arrival, &[0]).await;
                    }
                    client
                }),
        )
        .await
    };
    measure(process, load).await
}

/// The groups, and the seconds that ranks who have connected take to join.
pub async fn group_join(server: SocketAddr, ranks: u32) -> (Vec<Group>, f64) {
    let stores = open_many(server, ranks as usize).await;
    let started = Instant::now();
    let joins = (0..ranks).zip(stores);
    let joins = joins
        .map(|(rank, store)| async move { Group::join(store, "g", rank, ranks).await.unwrap() });
    let groups = together(joins).await;
    let seconds = started.elapsed().as_secs_f64();
    assert!(groups.iter().all(|group| group.id() == groups[0].id()));
    (groups, seconds)
}

/// The seconds that the call takes, once the group has formed.
pub async fn group_all_gather(server: SocketAddr, ranks: u32) -> f64 {
    let (groups, _) = group_join(server, ranks).await;
    let expected: Arc<[_]> = (0..ranks as usize).map(value_of).collect();
    let started = Instant::now();
    let _groups = together(groups.into_iter().map(|mut group| {
        let expected = Arc::clone(&expected);
        async move {
            let all = group
                .all_gather(&expected[group.rank() as usize])
                .await
                .unwrap();
            assert!(all[..] == expected[..]);
            group
        }
    }))
    .await;
    started.elapsed().as_secs_f64()
}

/// The microseconds for each add.
pub async fn tasks_adding(server: SocketAddr) -> f64 {
    const EACH: i64 = 3000;
    let store = rankstore::open(&format!("tcp://{server}")).await.unwrap();
    let started = Instant::now();
    let sums = together((0..64).map(|_| {
        let store = Arc::clone(&store);
        async move {
            let mut sums = Vec::new();
            for _ in 0..EACH {
                sums.push(store.add("n", 1).await.unwrap());
            }
            sums
        }
    }));
    let (mut sums, elapsed) = (sums.await.concat(), started.elapsed());
    sums.sort_unstable();
    assert!(sums.into_iter().eq(1..=64 * EACH));
    elapsed.as_secs_f64() * 1e6 / (64 * EACH) as f64
}

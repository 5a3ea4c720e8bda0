//! `soak [SECONDS]`: waves of 10,000 connections that wait, cancel and vanish. Afterwards the server's
//! memory and descriptors must be back at their level.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bench::{Client, Watched, field, list, opcode, request};
use serde_json::Value;
use test_support::{Process, Served, eventually};

const CONNECTIONS: usize = 10_000;

fn status(admin: &str) -> Value {
    let lines = Process::spawn(bench::rankstore().args(["status", admin, "--json"])).succeed();
    serde_json::from_str(&lines[0]).unwrap()
}

async fn wave(server: SocketAddr, admin: &str, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS {
        clients.push(Client::connect(server).await);
    }
    let wait = |rng: &mut fastrand::Rng, client: usize| {
        let keys = (0..rng.usize(1..20)).map(|key| format!("{seed}/{}/{key}", client % 5000));
        list(opcode::WAIT, keys)
    };
    for _ in 0..3 {
        for (number, client) in clients.iter_mut().enumerate() {
            client.send(&wait(&mut rng, number)).await;
        }
        for client in &mut clients {
            client.exchange(&[opcode::CANCEL_WAIT], &[1]).await;
        }
    }
    for (number, client) in clients.iter_mut().enumerate() {
        let last_words = match number % 4 {
            0 => request(
                opcode::BARRIER,
                &format!("barrier/{}", number % 100),
                &i64::MAX.to_le_bytes(),
            ),
            1 => request(opcode::SET, "half", &field([0; 4096])[..rng.usize(..4000)]),
            _ => wait(&mut rng, number),
        };
        client.send(&last_words).await;
    }
    eventually("they wait", || {
        status(admin)["waiting_clients"] == CONNECTIONS / 4 * 3
    });
    rng.shuffle(&mut clients);
    for mut client in clients {
        // The others vanish with a reset.
        if rng.bool() {
            tokio::io::AsyncWriteExt::shutdown(&mut client.0)
                .await
                .unwrap();
        }
    }
    eventually("they are gone", || status(admin)["connections"] == 0);
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let seconds = std::env::args()
        .nth(1)
        .map_or(300, |text| text.parse().expect("seconds"));
    bench::allow_connections(CONNECTIONS as u64);
    let served = Served::with(bench::rankstore(), "--admin 127.0.0.1:0");
    let admin = served.process.next_line().replace("admin on ", "");
    let (server, process) = (
        ([127, 0, 0, 1], served.port).into(),
        Watched(served.process.id()),
    );
    let report = |when: &str| {
        let (resident, descriptors) = (process.mib("VmRSS"), process.descriptors());
        let memory = status(&admin)["memory"].take();
        let held = ["waits", "buffers"].map(|part| memory[part].as_u64().unwrap());
        println!(
            "{when}: {resident:.1} MiB resident, {descriptors} descriptors, {held:?} bytes in waits and buffers"
        );
        (resident, descriptors, held)
    };
    let (_, descriptors, held) = report("at the start");
    let (started, mut waves) = (Instant::now(), 0);
    // The allocator keeps what the first waves needed, so that is the level to come back to.
    let mut level = f64::INFINITY;
    while started.elapsed() < Duration::from_secs(seconds) || waves < 4 {
        wave(server, &admin, waves).await;
        waves += 1;
        if waves == 3 {
            level = report("after 3 waves").0;
        }
    }
    eventually("the descriptors are back", || {
        process.descriptors() == descriptors
    });
    let (resident, _, still_held) = report(&format!("after {waves} waves"));
    assert_eq!(still_held, held);
    assert!(resident <= level * 1.15, "memory has grown");
}

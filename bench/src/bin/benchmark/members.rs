//! What a large membership costs as it forms, rests and replaces a member.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bench::Watched;
use rankstore::{Generation, Membership};
use test_support::{Process, Proxy};

use crate::contenders::{Contenders, Side};
use crate::load::{open_many, together};
use crate::report::{median, three_digits};

const SIZES: [u32; 2] = [1250, 12_500];
/// A handle has a second connection for its leases, and all must fit the limit on descriptors.
const MEMBERS_PER_HANDLE: usize = 2;
/// The default `ttl`.
const REST: Duration = Duration::from_secs(10);

async fn join_all(members: Vec<Membership>) -> (Vec<Membership>, Vec<Generation>) {
    let joins = members.into_iter().map(async |mut member| {
        let generation = member.join().await.unwrap();
        (member, generation)
    });
    together(joins).await.into_iter().unzip()
}

/// The outcome, the CPU seconds of the server and of this process, and the wall time.
async fn timed<T>(server: Watched, step: impl Future<Output = T>) -> (T, [f64; 3]) {
    let cpu = || [server, Watched(std::process::id())].map(Watched::cpu_seconds);
    let (before, started) = (cpu(), Instant::now());
    let outcome = step.await;
    let (after, wall) = (cpu(), started.elapsed().as_secs_f64());
    (outcome, [after[0] - before[0], after[1] - before[1], wall])
}

async fn costs(address: SocketAddr, server: Watched, size: u32) -> [[f64; 3]; 4] {
    let stores = open_many(address, size as usize / MEMBERS_PER_HANDLE + 1).await;
    let (lost, proxy) = (size / 2, Proxy::start(address).await);
    let behind_proxy = open_many(proxy.address(), 1).await.remove(0);
    let member = |number: u32| {
        let shared = &stores[number as usize / MEMBERS_PER_HANDLE];
        let store = Arc::clone(if number == lost {
            &behind_proxy
        } else {
            shared
        });
        let member = Membership::new(store, "large", size..=size).unwrap();
        member.with_label(format!("node-{number}"))
    };
    let check = |generations: &[Generation], number| {
        let places = generations.iter().map(|each| (each.number(), each.rank()));
        assert!(
            places.eq((0..size).map(|rank| (number, rank))),
            "a false death"
        );
    };

    let ((mut members, mut first), forming) =
        timed(server, join_all((0..size).map(member).collect())).await;
    check(&first, 1);
    let (ending, resting) = timed(server, tokio::time::timeout(REST, first[0].ended())).await;
    assert!(ending.is_err(), "a false death: {ending:?}");

    proxy.set_stalled(true);
    let _silent = std::mem::replace(&mut members[lost as usize], member(size));
    first.remove(lost as usize);
    let (_, noticing) = timed(server, first[0].ended()).await;
    let replacing = async {
        let causes = together(
            first
                .into_iter()
                .map(async |generation| generation.ended().await),
        );
        assert!(
            causes
                .await
                .iter()
                .all(|cause| cause.missing_ranks() == [lost])
        );
        join_all(members).await
    };
    let ((_members, second), replacing) = timed(server, replacing).await;
    check(&second, 2);
    [
        forming,
        resting.map(|seconds| seconds / REST.as_secs_f64()),
        noticing,
        replacing,
    ]
}

/// The life of the process that has the members. One that ends takes its leases' renewals with it.
pub fn run_members(address: &str, server: &str, size: &str) {
    let server = Watched(server.parse().unwrap());
    let costs = crate::run(costs(
        address.parse().unwrap(),
        server,
        size.parse().unwrap(),
    ));
    println!("{}", serde_json::to_string(&costs).unwrap());
}

pub fn report(servers: &Contenders, runs: usize) {
    let sample = |size: u32| -> [[f64; 3]; 4] {
        servers.with_server(Side::Ours, |address, server| {
            let mut members = Command::new(std::env::current_exe().unwrap());
            members.args([
                "members".into(),
                address.to_string(),
                server.0.to_string(),
                size.to_string(),
            ]);
            serde_json::from_str(&Process::spawn(&mut members).next_line()).unwrap()
        })
    };
    let samples = Vec::from_iter((0..runs).map(|_| SIZES.map(sample)));
    println!("\n| A membership on `tcp://` | Of 1,250 | Of 12,500 | Growth |\n|---|--:|--:|--:|");
    let figures = ["the server's CPU", "the members' CPU", "wall"];
    let steps = [
        ("Forming", 0..3),
        ("A second at rest", 0..2),
        ("Noticing a silent one", 2..3),
        ("Replacing it", 0..3),
    ];
    for (step, (name, shown)) in steps.into_iter().enumerate() {
        for figure in shown {
            let [few, many] =
                [0, 1].map(|size| median(samples.iter().map(|run| run[size][step][figure])));
            let [few, many, growth] = [few, many, many / few].map(three_digits);
            println!(
                "| {name}: {} | {few} s | {many} s | {growth}x |",
                figures[figure]
            );
        }
    }
}

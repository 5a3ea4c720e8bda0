//! Tenants see nothing of each other, and cannot take what is another's.

use std::sync::Arc;
use std::time::Duration;

use store_core::{ErrorKind, Result, Store, StoreExt};
use store_tcp::{Barrier, Server, ServerBuilder, Tenants};
use test_support::{assert_fails, eventually, patiently};

use crate::native::status;
use crate::{open, try_open};

const MIB: usize = 1 << 20;
const MOMENT: Duration = Duration::from_millis(50);

/// Each one's token is its name.
fn tenants(all: &[(&str, Option<usize>)]) -> Tenants {
    let mut tenants = Tenants::default();
    (all.iter()).for_each(|(name, quota)| tenants.add(name, name, *quota).unwrap());
    tenants
}

fn start(builder: ServerBuilder, all: &[(&str, Option<usize>)]) -> Server {
    builder.tenants(tenants(all)).bind("127.0.0.1:0").unwrap()
}

/// The handle keeps the upstream's data alive.
fn with_upstream() -> (ServerBuilder, Arc<dyn Store>) {
    let registry = test_support::registry(&[store_hash::register]);
    let url = format!("hash://{}", store_core::backend::nonce());
    let data = patiently(registry.open(&url)).unwrap();
    (
        Server::builder().upstream(registry, url.parse().unwrap()),
        data,
    )
}

fn url(server: &Server, token: &str) -> String {
    format!("tcp://:{token}@{}", server.local_addr())
}

/// Gives how many writes there were room for.
async fn fill<Write: Future<Output = Result<()>>>(write: impl Fn(usize) -> Write) -> usize {
    for number in 0..1000 {
        if let refused @ Err(_) = write(number).await {
            assert_fails(refused, ErrorKind::Io, "quota");
            return number;
        }
    }
    panic!("the quota does not hold");
}

#[test]
fn nothing_shows_one_tenant_anything_of_another() {
    for builder in [Server::builder(), with_upstream().0] {
        let builder = builder.allow("127.0.0.1").unwrap();
        let server = start(builder, &[("secret", Some(MIB)), ("sec", None)]);
        patiently(async {
            let owner = open(format!("{}?rank=77&world_size=99", url(&server, "secret"))).await;
            owner.set("secret/key", b"v").await.unwrap();
            (owner
                .as_queues()
                .unwrap()
                .queue_push("secret/queue", b"v")
                .await)
                .unwrap();
            let mut lease = None;
            if let Some(leasing) = owner.as_leasing() {
                lease = (leasing
                    .acquire_lease("secret/lease", b"", Duration::from_secs(600))
                    .await)
                    .unwrap();
            }
            let barrier = owner.extension::<dyn Barrier>().unwrap();
            let waiting = async {
                tokio::select! {
                    _ = owner.get("secret/awaited") => {}
                    _ = barrier.barrier("secret/barrier", 2, Duration::MAX) => {}
                }
            };
            let looking = async {
                while status(&owner).await.awaited.is_empty() {}
                assert!(try_open(url(&server, "wrong")).await.is_err());
                // The second is the tenant `default`.
                for other in [url(&server, "sec"), server.url()] {
                    look_in_vain(open(other).await).await;
                }
            };
            tokio::select! {
                () = waiting => panic!("another tenant has ended a wait"),
                () = looking => {}
            }
            assert_eq!(owner.get("secret/key").await.unwrap(), "v");
            let queues = owner.as_queues().unwrap();
            assert_eq!(queues.queue_len("secret/queue").await.unwrap(), 1);
            assert_eq!(status(&owner).await.leases, u64::from(lease.is_some()));
        });
    }
}

async fn look_in_vain(other: Arc<dyn Store>) {
    let seen = status(&other).await;
    let json = serde_json::to_string(&seen).unwrap();
    assert!(
        !json.contains("secret") && seen.ranks.clients == 0,
        "{json}"
    );
    let counts = [
        seen.keys,
        seen.queues,
        seen.leases,
        seen.waiting_clients,
        seen.memory.data,
    ];
    assert_eq!((counts, seen.ranks_joined), ([0; 5], 0));
    assert_eq!(
        [seen.connections, seen.connections_accepted, seen.sessions],
        [1; 3]
    );
    assert!(seen.dropped.values().all(|count| *count == 0) && seen.tenants.len() == 1);

    let listed = other.as_key_listing().unwrap().list_keys("").await.unwrap();
    let counted = other.as_key_counting().unwrap().num_keys().await.unwrap();
    assert_eq!((listed, counted), (vec![], 0));
    for name in ["secret/key", "secret/queue", "../secret/data/secret/key"] {
        assert_fails(
            other.wait_for(&[name], MOMENT).await,
            ErrorKind::Timeout,
            name,
        );
    }
    let popped = other.as_queues().unwrap().queue_try_pop("secret/queue");
    assert_eq!(popped.await.unwrap(), None);
    if let Some(leasing) = other.as_leasing() {
        assert!(leasing.leases("").await.unwrap().is_empty());
        let lease = leasing.acquire_lease("secret/lease", b"", Duration::from_secs(600));
        assert!(lease.await.unwrap().is_some());
    }
    other.set("secret/awaited", b"").await.unwrap();
    let barrier = other.extension::<dyn Barrier>().unwrap();
    assert!(barrier.barrier("secret/barrier", 2, MOMENT).await.is_err());
    (other.as_prefix_deletion().unwrap().delete_prefix("").await).unwrap();
}

#[test]
fn a_tenant_without_a_quota_cannot_take_the_memory_of_another() {
    let server = start(
        Server::builder().max_memory(4 * MIB),
        &[("busy", None), ("quiet", None)],
    );
    patiently(async {
        for token in ["busy", "quiet"] {
            let store = open(url(&server, token)).await;
            let set = async |number: usize| store.set(&number.to_string(), &[0; 100 << 10]).await;
            assert_eq!(fill(&set).await, 18);
        }
    });
}

#[test]
fn a_tenant_cannot_take_the_last_connections() {
    let server = start(
        Server::builder().max_connections(16),
        &[("busy", None), ("quiet", None)],
    );
    patiently(async {
        let mut held = Vec::new();
        for _ in 0..14 {
            held.push(open(url(&server, "busy")).await);
        }
        assert!(
            try_open(format!("{}?timeout=0.3", url(&server, "busy")))
                .await
                .is_err()
        );
        assert!(status(&held[0]).await.dropped["connections"] > 0);
        open(url(&server, "quiet"))
            .await
            .set("k", b"v")
            .await
            .unwrap();
    });
}

#[test]
fn a_quota_holds_in_an_upstream_for_every_kind_of_write_and_over_a_restart() {
    const VALUE: &[u8] = &[7; 100 << 10];
    for kind in ["set", "append", "compare_set", "push"] {
        let (builder, _data) = with_upstream();
        let write = async |store: &Arc<dyn Store>, number: usize| match kind {
            "set" => store.set(&format!("k{number}"), VALUE).await,
            "append" => store.as_appending().unwrap().append("k", VALUE).await,
            "push" => store.as_queues().unwrap().queue_push("k", VALUE).await,
            _ => (store.compare_set(&format!("k{number}"), b"", VALUE).await).map(drop),
        };
        let [first, second] = [(); 2].map(|()| builder.clone());
        let server = start(first, &[("team", Some(MIB))]);
        patiently(async {
            let store = open(url(&server, "team")).await;
            // What is overwritten or taken does not add up.
            for _ in 0..20 {
                let queues = store.as_queues().unwrap();
                queues.queue_push("k", VALUE).await.unwrap();
                queues.queue_pop("k").await.unwrap();
                store.set("k", VALUE).await.unwrap();
            }
            store
                .as_key_deletion()
                .unwrap()
                .delete_key("k")
                .await
                .unwrap();
            assert_eq!(fill(|number| write(&store, number)).await, 9, "{kind}");
            let seen = status(&store).await;
            assert!((900 << 10..1 << 20).contains(&seen.tenants[0].used_bytes));
            assert_eq!(seen.refused_writes, 1);

            let replica = start(second, &[("team", Some(MIB))]);
            let there = open(url(&replica, "team")).await;
            assert_fails(write(&there, 99).await, ErrorKind::Io, "quota");
            (there.as_prefix_deletion().unwrap().delete_prefix("k").await).unwrap();
            assert_eq!(fill(|number| write(&there, number)).await, 9, "{kind}");
            (there.as_prefix_deletion().unwrap().delete_prefix("k").await).unwrap();
            // The first server finds that room at its next count.
            while write(&store, 0).await.is_err() {
                tokio::time::sleep(MOMENT).await;
            }
        });
    }
}

#[test]
fn new_tenants_take_the_place_of_the_old_and_those_who_stay_keep_their_data() {
    for builder in [Server::builder(), with_upstream().0] {
        let all = [("stays", Some(8 * MIB)), ("goes", None), ("rotates", None)];
        // Its shell may have a tenant's token in the variable.
        let server = start(builder.token("rotates").unwrap(), &all);
        patiently(async {
            let mut stores = Vec::new();
            for (token, _) in all {
                stores.push(open(url(&server, token)).await);
                stores[stores.len() - 1]
                    .set("k", &[7; 2 * MIB])
                    .await
                    .unwrap();
            }
            let mut changed = tenants(&[("stays", Some(MIB)), ("comes", None)]);
            changed.add("rotates", "new", None).unwrap();
            server.set_tenants(changed).await.unwrap();

            for revoked in &stores[1..] {
                let read = revoked.try_get("k").await.map(drop);
                assert_fails(read, ErrorKind::CredentialsRefused, "token");
            }
            let old = try_open(url(&server, "rotates")).await.map(drop);
            assert_fails(old, ErrorKind::CredentialsRefused, "token");
            let rotated = open(url(&server, "new")).await;
            assert_eq!(rotated.get("k").await.unwrap().len(), 2 * MIB);
            assert!(
                !open(url(&server, "comes"))
                    .await
                    .check(&["k"])
                    .await
                    .unwrap()
            );

            // It is past its new quota, and can still read, and make room.
            let stays = &stores[0];
            assert_fails(
                stays.set("more", &[7; 20 << 10]).await,
                ErrorKind::Io,
                "quota",
            );
            assert_eq!(stays.get("k").await.unwrap().len(), 2 * MIB);
            stays
                .as_key_deletion()
                .unwrap()
                .delete_key("k")
                .await
                .unwrap();
            stays.set("more", &[7; 20 << 10]).await.unwrap();
            assert_eq!(status(stays).await.connections_accepted, 1);

            assert_fails(
                server.set_tenants(Tenants::default()).await,
                ErrorKind::InvalidArgument,
                "no tenant",
            );
            assert!(stays.check(&["more"]).await.unwrap());
        });
    }
}

#[test]
fn new_tenants_are_not_promised_the_memory_that_an_old_one_still_holds() {
    let builder = Server::builder().max_memory(8 * MIB);
    let server = start(builder, &[("old", Some(7 * MIB))]);
    patiently(async {
        let old = open(url(&server, "old")).await;
        old.set("k", &vec![7; 3 * MIB]).await.unwrap();
        let changed = tenants(&[("old", Some(MIB)), ("new", Some(7 * MIB))]);
        let outcome = server.set_tenants(changed.clone()).await;
        let text = assert_fails(outcome, ErrorKind::InvalidArgument, "new needs 7.0 MiB");
        assert!(text.contains("beside the 3.0 MiB"), "{text}");
        old.set("k", b"").await.unwrap();
        server.set_tenants(changed).await.unwrap();
    });
}

#[test]
fn a_new_tenant_gets_its_equal_part_once_an_old_one_has_freed_it() {
    let server = start(Server::builder().max_memory(8 * MIB), &[("old", None)]);
    let (old, new) = (url(&server, "old"), url(&server, "new"));
    let set = |url: &String, len| {
        patiently(async { open(url.clone()).await.set("k", &vec![7; len]).await })
    };
    set(&old, 6 * MIB).unwrap();
    patiently(server.set_tenants(tenants(&[("old", None), ("new", None)]))).unwrap();
    assert!(set(&new, 2 * MIB).is_err());
    set(&old, 0).unwrap();
    eventually("the new one has room", || set(&new, 2 * MIB).is_ok());
}

#[test]
fn version_1_of_the_layout_in_an_upstream_opens() {
    let (builder, data) = with_upstream();
    patiently(async {
        let pairs = [
            ("tenants/team/data/k", &b"v"[..]),
            ("tenants/team/queues/q", b"900000"),
        ];
        data.multi_set(&pairs).await.unwrap();
        (data
            .as_queues()
            .unwrap()
            .queue_push("tenants/team/data/q", b"item")
            .await)
            .unwrap();
    });
    let server = start(builder, &[("team", Some(MIB))]);
    patiently(async {
        let store = open(url(&server, "team")).await;
        assert_eq!(store.get("k").await.unwrap(), "v");
        assert_fails(
            store.set("k", &[7; 100 << 10]).await,
            ErrorKind::Io,
            "quota",
        );
        assert_eq!(
            store.as_queues().unwrap().queue_pop("q").await.unwrap(),
            "item"
        );
        store.set("k", &[7; 100 << 10]).await.unwrap();
    });
}

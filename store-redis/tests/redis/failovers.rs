//! A replica takes over, or drops out, and no acknowledged write is lost in silence.

use std::path::Path;
use std::time::Duration;

use store_core::ErrorKind::{CredentialsRefused, StoreReset, Timeout};
use store_core::{Store, StoreExt};
use test_support::{
    Loss, PATIENCE, Proxy, RedisNode, RedisService, Signal, assert_fails, eventually, hold,
    keeps_lease, under_load,
};

use crate::{open, registry};

const USER_WITHOUT_INFO: &str =
    "user job on >hunter2 ~rankstore:* resetchannels &rankstore:* +@all -@dangerous";
/// The default user, and one who may not run `INFO`.
const LOGINS: [&str; 2] = ["", "job:hunter2@"];

fn replica_of(program: &Path, master: &RedisNode) -> RedisNode {
    let port = master.daemon.port;
    let settings = format!("replicaof 127.0.0.1 {port}\n{USER_WITHOUT_INFO}");
    let replica = RedisNode::start(program, "", |_| settings.clone());
    replica.until("INFO replication", "master_link_status:up");
    // A new replica gets no writes until its first acknowledgement.
    master.run::<()>("INCR replicas");
    replica.until("GET replicas", &master.run::<String>("GET replicas"));
    replica
}

/// A master and its replica behind one address, as a managed service has them.
pub async fn behind_one_address(program: &Path) -> (RedisNode, RedisNode, Proxy) {
    let master = RedisNode::start(program, "", |_| USER_WITHOUT_INFO.into());
    let replica = replica_of(program, &master);
    let proxy = Proxy::start(master.daemon.address()).await;
    (master, replica, proxy)
}

pub async fn until_called(server: &RedisNode, command: &str) {
    while server.calls(command) == 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// It ends while the old master still has its role, which the sentinels take ten seconds later.
fn fail_over(redis: &RedisService) {
    let old_port = redis.masters[0].daemon.port;
    redis.sentinels[0].until("SENTINEL FAILOVER main", "OK");
    eventually("the sentinels name a new master", || {
        redis.sentinels.iter().all(|sentinel| {
            let (_, port): (String, u16) = sentinel.run("SENTINEL get-master-addr-by-name main");
            port != old_port
        })
    });
}

pub async fn a_planned_failover_loses_nothing(program: &Path) {
    // Of two replicas, one goes on confirming the old master's writes. A lone one becomes a master without any.
    for replicas in [2, 1] {
        let redis = RedisService::with_sentinels(program, 60_000);
        (redis.replicas[replicas..].iter()).for_each(|replica| replica.daemon.kill());
        // The sentinel that leads the failover is not in the URL.
        let leader = format!("{},", redis.sentinels[0].daemon.address());
        let url = redis.url.replace(&leader, "");
        let disrupt = || {
            fail_over(&redis);
            redis.cut_connections();
        };
        under_load(&registry(), &url, Loss::None, disrupt).await;
    }
}

pub async fn a_reader_leaves_a_master_that_was_replaced(program: &Path) {
    let redis = RedisService::with_sentinels(program, 60_000);
    let (reader, master) = (open(&redis.url).await, &redis.masters[0]);
    // So the sentinels can neither demote it nor close its connections.
    master.run::<()>("ACL SETUSER default -slaveof -replicaof -client");
    fail_over(&redis);
    open(&redis.url).await.set("k", b"v").await.unwrap();
    while reader.try_get("k").await.unwrap().is_none() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    master.until("INFO replication", "role:master");
}

pub async fn a_takeover_in_a_cluster_loses_nothing(program: &Path) {
    let redis = RedisService::cluster(program, true);
    let take_over = || {
        for replica in &redis.replicas {
            replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
        }
        (redis.masters.iter()).for_each(|master| master.until("INFO replication", "role:slave"));
    };
    under_load(&registry(), &redis.url, Loss::None, take_over).await;
}

pub async fn every_kind_of_write_follows_the_address_to_a_promoted_replica(program: &Path) {
    let scenario = async |login: &str| {
        let (_master, replica, proxy) = behind_one_address(program).await;
        let store = open(&format!("redis://{login}{}", proxy.address())).await;
        let (queues, deletion) = (store.as_queues().unwrap(), store.as_key_deletion().unwrap());
        store.set("doomed", b"").await.unwrap();
        queues.queue_push("q", b"item").await.unwrap();
        let waited = store.wait_for(&["late"], Duration::from_millis(100)).await;
        assert_fails(waited, Timeout, "late");
        let released = hold(&*store, "released", PATIENCE).await;
        replica.run::<()>("REPLICAOF NO ONE");
        proxy.redirect(replica.daemon.address());

        let (sum, item, deleted, release, _lease) = tokio::join!(
            store.add("n", 1),
            queues.queue_try_pop("q"),
            deletion.delete_key("doomed"),
            released.release(),
            hold(&*store, "held", PATIENCE),
        );
        release.unwrap();
        assert_eq!((sum.unwrap(), deleted.unwrap()), (1, true));
        assert_eq!(item.unwrap().unwrap(), "item");
        let observer = open(&format!("redis://{}", replica.daemon.address())).await;
        let listing = observer.as_key_listing().unwrap();
        assert_eq!(listing.list_keys("").await.unwrap(), ["n"]);
        let queues = observer.as_queues().unwrap();
        assert_eq!(queues.queue_len("q").await.unwrap(), 0);
        let leases = observer.as_leasing().unwrap().leases("").await.unwrap();
        assert!(leases.get("held").is_some() && leases.len() == 1);

        // The old master is still up, and a wait must not listen there.
        tokio::select! {
            waited = store.wait(&["late"]) => panic!("{waited:?}"),
            () = until_called(&replica, "subscribe") => {}
        }
    };
    futures_util::future::join_all(LOGINS.map(scenario)).await;
}

pub async fn a_handle_whose_own_write_is_gone_is_reset(program: &Path) {
    for login in LOGINS {
        let (master, replica, proxy) = behind_one_address(program).await;
        let url = format!("redis://{login}{}?replicas=0", proxy.address());
        let (writer, reader) = (open(&url).await, open(&url).await);
        reader.add("n", 1).await.unwrap();
        replica.until("GET rankstore:v1:{00}:k:n", "1");
        replica.run::<()>("REPLICAOF NO ONE");
        assert_eq!(writer.add("n", 1).await.unwrap(), 2);
        assert_eq!(reader.get("n").await.unwrap(), "2");
        assert_eq!(master.calls("wait"), 0);
        proxy.redirect(replica.daemon.address());
        master.daemon.kill();

        // New writes outnumber the lost one, and must not hide it.
        for sum in 2..5 {
            assert_eq!(reader.add("n", 1).await.unwrap(), sum);
        }
        assert_fails(writer.try_get("n").await, StoreReset, "failover");

        // The loss is not held against the new master later.
        replica.run::<()>("SAVE");
        replica.restart();
        replica.until("REPLICAOF NO ONE", "OK");
        assert_eq!(reader.add("n", 1).await.unwrap(), 5);
    }
}

/// How often `server` is asked to wait for its replicas during a hundred writes in a row.
async fn waits_of_100_writes(store: &dyn Store, server: &RedisNode) -> u64 {
    let before = server.calls("wait");
    for _ in 0..100 {
        store.add("n", 1).await.unwrap();
    }
    server.calls("wait") - before
}

pub async fn writes_go_on_as_a_replica_comes_stalls_and_dies(program: &Path) {
    let master = RedisNode::start(program, "", |_| String::new());
    let store = open(&format!("redis://{}?reconnect=0", master.daemon.address())).await;
    assert_eq!(waits_of_100_writes(&*store, &master).await, 0);
    assert!(master.calls("info") < 20);
    let ttl = Duration::from_secs(8);
    let lease = hold(&*store, "l", ttl).await;

    let replica = replica_of(program, &master);
    while waits_of_100_writes(&*store, &master).await < 100 {}
    replica.daemon.signal(Signal::STOP);
    assert!(waits_of_100_writes(&*store, &master).await < 50);
    replica.daemon.signal(Signal::CONT);
    while waits_of_100_writes(&*store, &master).await < 100 {}
    replica.daemon.kill();
    assert!(waits_of_100_writes(&*store, &master).await < 50);
    keeps_lease(&*store, &lease, Duration::ZERO).await;
}

pub async fn writes_stop_while_no_replica_or_sentinel_vouches_for_the_master(program: &Path) {
    let redis = RedisService::with_sentinels(program, 60_000);
    let store = open(&format!("{}reconnect=1s", redis.url)).await;
    store.set("k", b"v").await.unwrap();
    (redis.sentinels[1..].iter()).for_each(|sentinel| sentinel.daemon.kill());
    redis.replicas[0].daemon.kill();
    store.set("k", b"v").await.unwrap();
    redis.replicas[1].daemon.kill();
    let error = store.add("n", 1).await.unwrap_err();
    assert!(error.outcome_unknown() && error.to_string().contains("no replica"));
    assert_eq!(store.get("k").await.unwrap(), "v");
    redis.sentinels[1].restart();
    store.set("k", b"v").await.unwrap();
}

pub async fn a_user_who_may_not_wait_for_replicas_is_told_at_opening(program: &Path) {
    let (master, _replica, proxy) = behind_one_address(program).await;
    master.run::<()>("ACL SETUSER job -wait +info");
    let url = format!("redis://job:hunter2@{}", proxy.address());
    let opened = registry().open(&url).await;
    assert_fails(opened, CredentialsRefused, "replicas=0");
    open(&format!("{url}?replicas=0")).await;
}

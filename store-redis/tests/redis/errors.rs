use std::path::Path;

use store_core::ErrorKind::{self, BadUrl, CredentialsRefused, Unreachable};
use store_core::StoreExt;
use test_support::{Certificates, RedisService, assert_fails, reserve_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::{open, registry};

pub async fn refuses(url: &str, kind: ErrorKind, part: &str) {
    let text = assert_fails(registry().open(url).await, kind, part);
    assert!(!text.contains("hunter"), "{text}");
}

pub async fn credentials(program: &Path) {
    let redis = RedisService::with_sentinels(program, 60_000);
    let master = redis.masters[0].daemon.address();
    for login in ["", ":hunter3@", "nobody:hunter2@"] {
        refuses(
            &format!("redis://{login}{master}"),
            CredentialsRefused,
            "password",
        )
        .await;
    }
    refuses(
        &redis.url.replace("hunter2", "hunter3"),
        CredentialsRefused,
        "password",
    )
    .await;
    refuses(
        &redis.url.replace("main", "mian"),
        BadUrl,
        "no master named \"mian\"",
    )
    .await;
    for sentinel in &redis.sentinels {
        sentinel.run::<()>("ACL SETUSER default >hunter4");
    }
    refuses(&redis.url, CredentialsRefused, "sentinel_password").await;
    open(&format!("{}sentinel_password=hunter4", redis.url)).await;
}

pub async fn a_user_needs_only_the_documented_permissions(program: &Path) {
    let redis = RedisService::single(program);
    let server = &redis.masters[0];
    let url = format!("redis://job:hunter%2F@{}?ttl=1h", server.daemon.address());
    server.run::<()>("ACL SETUSER job on >hunter/ ~rankstore:* +@all -@dangerous");
    refuses(&url, CredentialsRefused, "permission").await;
    // Without INFO, which only adds to what a handle can tell.
    server.run::<()>("ACL SETUSER job &rankstore:*");
    let store = open(&url).await;
    let waiter = std::sync::Arc::clone(&store);
    let waiting = tokio::spawn(async move { waiter.get("k").await });
    server.until("INFO stats", "pubsub_channels:1");
    store.add("k", 7).await.unwrap();
    assert_eq!(waiting.await.unwrap().unwrap(), "7");
    let listed = store.as_key_listing().unwrap().list_keys("").await;
    assert_eq!(listed.unwrap(), ["k"]);
    let leasing = store.as_leasing().unwrap();
    let none = leasing.leases("").await.unwrap();
    let watching = leasing.leases_changed(&none, test_support::PATIENCE);
    let acquiring = async {
        while !server.run::<bool>("EXISTS rankstore:v1:{00}:l:watched") {
            tokio::task::yield_now().await;
        }
        test_support::hold(&*store, "l", test_support::PATIENCE).await
    };
    assert_eq!(tokio::join!(watching, acquiring).0.unwrap().len(), 1);
}

pub async fn tls(program: &Path) {
    let redis = RedisService::with_tls(program);
    let (ours, other) = (
        redis.certificates.as_ref().unwrap(),
        Certificates::generate(),
    );
    let daemon = &redis.masters[0].daemon;
    let secure = format!(":hunter2@127.0.0.1:{}", daemon.second_port);
    for (options, kind, part) in [
        (other.options(), CredentialsRefused, "certificate"),
        (format!("ca={}", ours.ca), CredentialsRefused, "TLS failed"),
        (format!("ca={}", ours.key), BadUrl, "no CERTIFICATE"),
        (
            "ca=/no/such.pem".into(),
            BadUrl,
            "/no/such.pem: No such file",
        ),
    ] {
        refuses(&format!("rediss://{secure}?{options}"), kind, part).await;
    }
    refuses(
        &format!("redis://{secure}?timeout=1"),
        Unreachable,
        "need TLS",
    )
    .await;
}

pub async fn a_server_that_is_down(program: &Path) {
    let (_reserved, port) = reserve_port();
    for (scheme, path) in [
        ("redis", ""),
        ("redis+cluster", ""),
        ("redis+sentinel", "/main"),
    ] {
        let url = format!("{scheme}://:hunter2@127.0.0.1:{port}{path}?timeout=1");
        refuses(&url, Unreachable, "Connection refused").await;
    }
    let redis = RedisService::single(program);
    let patient = open(&format!("{}timeout=1", redis.url)).await;
    let hasty = open(&format!("{}reconnect=200ms", redis.url)).await;
    redis.masters[0].daemon.kill();
    assert_fails(patient.try_get("k").await, ErrorKind::Timeout, "refused");
    assert_fails(hasty.get("k").await, ErrorKind::ConnectionLost, "refused");
    assert!(!hasty.add("n", 1).await.unwrap_err().outcome_unknown());
}

pub async fn the_wrong_kind_of_server(program: &Path) {
    let cluster = RedisService::cluster(program, false);
    let node = cluster.masters[0].daemon.address();
    refuses(
        &format!("redis://{node}"),
        BadUrl,
        &format!("write redis+cluster://{node}"),
    )
    .await;

    let redis = RedisService::with_sentinels(program, 60_000);
    let [master, replica, sentinel] =
        [&redis.masters, &redis.replicas, &redis.sentinels].map(|nodes| nodes[0].daemon.address());
    for _ in 0..10 {
        open(&format!(
            "redis+sentinel://:hunter2@{replica},{sentinel}/main"
        ))
        .await;
    }
    refuses(
        &format!("redis://{sentinel}"),
        BadUrl,
        "write redis+sentinel://",
    )
    .await;
    refuses(
        &format!("redis+cluster://:hunter2@{master}"),
        BadUrl,
        "write redis://",
    )
    .await;
    refuses(
        &format!("redis://:hunter2@{master}/99"),
        BadUrl,
        "no such database",
    )
    .await;
    refuses(
        &format!("redis://:hunter2@{replica}?timeout=1"),
        Unreachable,
        "a replica",
    )
    .await;
}

pub async fn a_web_server_is_not_taken_for_an_outage(_: &Path) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let serving = async {
        let (mut client, _) = listener.accept().await.unwrap();
        client.read_u8().await.unwrap();
        let refusal = b"HTTP/1.1 400 Bad Request\r\n\r\n";
        client.write_all(refusal).await.unwrap();
        client.shutdown().await.unwrap();
        client
    };
    let opening = refuses(&url, ErrorKind::CorruptData, "this is not Redis");
    tokio::join!(serving, opening);
}

pub async fn a_full_server_refuses_writes_and_keeps_its_data(program: &Path) {
    let redis = RedisService::single(program);
    let store = open(&redis.url).await;
    store.add("n", 1).await.unwrap();
    redis.masters[0].run::<()>("CONFIG SET maxmemory 1");
    for refused in [
        store.set("k", b"v").await,
        store.add("n", 1).await.map(drop),
    ] {
        assert!(!refused.as_ref().unwrap_err().outcome_unknown());
        assert_fails(refused, ErrorKind::Io, "maxmemory");
    }
    assert_eq!(store.get("n").await.unwrap(), "1");
    assert_eq!(store.try_get("k").await.unwrap(), None);
    let deletion = store.as_prefix_deletion().unwrap();
    assert_eq!(deletion.delete_prefix("").await.unwrap(), 1);
}

pub async fn bad_urls(_: &Path) {
    let (_reserved, port) = reserve_port();
    for (url, part) in [
        ("redis://HOST,HOST", "redis+cluster://"),
        ("redis://HOST/job", "?prefix="),
        ("redis://hunter2@HOST", ":PASSWORD@"),
        ("redis://HOST?ttl=5ms", "at least 1s"),
        ("redis://HOST?namespace={a}", "braces"),
        ("redis://HOST?replicas=-1", "replicas"),
        ("redis://HOST?tll=1h", "ttl"),
        ("rediss://HOST?tls=false", "contradicts"),
        ("rediss://HOST?cert=a.pem", "give both"),
        ("redis+cluster://HOST/2", "only database 0"),
        ("redis+sentinel://HOST", "/NAME"),
        (
            "redis+sentinel://HOST/m&sentinel_password=hunter2",
            "out of place",
        ),
        (
            "redis+sentinel://HOST/m?prefix=a?sentinel_password=hunter2",
            "out of place",
        ),
    ] {
        refuses(
            &url.replace("HOST", &format!("127.0.0.1:{port}")),
            BadUrl,
            part,
        )
        .await;
    }
}

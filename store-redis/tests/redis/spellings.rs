//! URLs as other Redis clients take them.

use std::path::Path;

use store_core::ErrorKind::{BadUrl, Unreachable};
use store_core::StoreExt;
use test_support::{Certificates, RedisNode, RedisService, assert_fails, reserve_port};

use crate::errors::refuses;
use crate::{open, registry};

pub async fn other_clients_urls_open_the_same_store(program: &Path) {
    let redis = RedisService::with_tls(program);
    open(&redis.url).await.set("k", b"v").await.unwrap();
    let certificates = redis.certificates.as_ref().unwrap();
    let (Certificates { ca, cert, key, .. }, ours) = (certificates, certificates.options());
    let theirs = format!("ssl_ca_certs={ca}&ssl_certfile={cert}&ssl_keyfile={key}");
    let daemon = &redis.masters[0].daemon;
    let (plain, secure) = (
        daemon.address(),
        format!("127.0.0.1:{}", daemon.second_port),
    );
    for url in [
        format!("valkey://:hunter2@{plain}/3"),
        format!("valkeys://:hunter2@{secure}/3?{ours}"),
        format!("redis://:hunter2@{plain}?db=3&ssl=False&protocol=3"),
        format!("redis://{plain}/3?db=3&username=default&password=hunter2"),
        format!("redis://:hunter2@{secure}/3?ssl=True&{theirs}"),
        format!("rediss://:hunter2@{secure}/3?ssl_cert_reqs=CERT_REQUIRED&{ours}"),
        format!("rediss://:hunter2@{secure}/3?ssl_cert_reqs=required&ssl_check_hostname=1&{ours}"),
    ] {
        let store = open(&url).await;
        assert_eq!(store.try_get("k").await.unwrap().unwrap(), "v", "{url}");
        assert!(!store.info().url().contains("hunter"));
    }
    for (scheme, rest) in [
        ("valkeys", ""),
        ("rediss+cluster", ""),
        ("rediss+sentinel", "/main"),
    ] {
        refuses(
            &format!("{scheme}://{plain}{rest}?tls=false"),
            BadUrl,
            "contradicts",
        )
        .await;
    }
    let url = format!("rediss+cluster://:hunter2@{secure}?{ours}");
    refuses(&url, BadUrl, "write rediss://").await;
}

pub async fn a_unix_socket(program: &Path) {
    let server = RedisNode::start(program, "hunter2", |_| "unixsocket redis.sock".into());
    let path = server.daemon.folder().join("redis.sock");
    let path = path.display();
    let networked = open(&format!("redis://:hunter2@{}/2", server.daemon.address())).await;
    for (url, key) in [
        (format!("unix://:hunter2@{path}?db=2"), "a"),
        (format!("unix://default@{path}?db=2&password=hunter2"), "b"),
    ] {
        let store = open(&url).await;
        let (got, set) = tokio::join!(store.get(key), networked.set(key, b"v"));
        set.unwrap();
        assert_eq!(got.unwrap(), "v");
    }
    let missing = format!("unix://{path}et?timeout=100ms");
    refuses(&missing, Unreachable, "redis.socket: No such file").await;
    refuses(&format!("unix://{path}?ssl=true"), BadUrl, "no TLS").await;
    refuses("unix://redis.sock", BadUrl, "unix:///PATH").await;
}

pub async fn what_cannot_be_followed_shows_our_spelling(_: &Path) {
    let (_reserved, port) = reserve_port();
    for (url, part) in [
        ("rediss://HOST?ssl_cert_reqs=none", "ca=FILE"),
        ("rediss://HOST?ssl_check_hostname=false", "ca=FILE"),
        ("rediss://HOST?ssl_password=hunter2", "key=FILE"),
        ("rediss://HOST?ssl=false", "contradicts"),
        ("redis://HOST?ssl=true&tls=false", "ssl contradicts tls"),
        ("redis://HOST?socket_timeout=5", "write timeout="),
        ("redis://HOST?retry_on_timeout=true", "write reconnect="),
        ("redis://HOST?decode_responses=True", "leave it out"),
        ("redis://HOST?protocol=2", "RESP3"),
        ("redis://HOST/1?db=2", "two databases"),
        ("redis://:hunter2@HOST?password=hunter3", "two passwords"),
        ("redis+cluster://HOST?db=1", "only database 0"),
        ("redis://HOST/hunter2", "?prefix="),
        ("redis://HOST?db=hunter2", "?prefix="),
    ] {
        refuses(
            &url.replace("HOST", &format!("127.0.0.1:{port}")),
            BadUrl,
            part,
        )
        .await;
    }
    let mistyped = registry()
        .open(&format!("redis://127.0.0.1:{port}?tll=1h"))
        .await;
    let listed = assert_fails(mistyped, BadUrl, "ttl");
    assert!(
        !listed.contains("ssl") && !listed.contains("socket"),
        "{listed}"
    );
}

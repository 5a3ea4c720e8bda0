use std::path::Path;
use std::time::Duration;

use store_core::ErrorKind::{self, BadUrl, CredentialsRefused, Unreachable};
use store_core::StoreExt;
use test_support::{Certificates, EtcdCluster, assert_fails, reserve_port};

use crate::{open, registry};

async fn refuses(url: &str, kind: ErrorKind, part: &str) {
    let text = assert_fails(registry().open(url).await, kind, part);
    assert!(!text.contains("hunter"), "{text}");
}

pub async fn credentials(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &["--bcrypt-cost", "4"]);
    let url = |login: &str| etcd.url().replace("://", &format!("://{login}"));
    let early = open(&url("job:hunter2@")).await;
    for command in [
        "user add root:root",
        "user grant-role root root",
        "user add job:hunter2",
        "role add job",
        "role grant-permission job --prefix readwrite rankstore/",
        "user grant-role job job",
        "auth enable",
    ] {
        etcd.control(command);
    }
    for login in ["", "job:hunter3@", "nobody:hunter2@"] {
        refuses(&url(login), CredentialsRefused, "password").await;
    }
    let elsewhere = format!("{}namespace=other", url("job:hunter2@"));
    refuses(&elsewhere, CredentialsRefused, "permission").await;

    let store = open(&url("job:hunter2@")).await;
    for key in ["a", "b"] {
        let setting = async {
            store
                .wait_for(&[key], Duration::from_millis(100))
                .await
                .unwrap_err();
            early.set(key, b"v").await
        };
        tokio::try_join!(store.get(key), setting).unwrap();
        // This voids the user's tokens.
        etcd.control("--user root:root auth disable");
        etcd.control("auth enable");
    }
}

pub async fn tls(program: &Path) {
    let (ours, other) = (Certificates::generate(), Certificates::generate());
    let etcd = EtcdCluster::with_tls(program, &ours);
    let url = etcd.url();
    let store = open(&format!("{url}{}", ours.options())).await;
    assert_eq!(store.add("n", 1).await.unwrap(), 1);
    refuses(
        &format!("{url}{}", other.options()),
        CredentialsRefused,
        "certificate",
    )
    .await;
    refuses(&format!("{url}timeout=1"), Unreachable, "tls=true").await;
    let without_cert = registry()
        .open(&format!("{url}timeout=1&ca={}", ours.ca))
        .await;
    assert!(without_cert.unwrap_err().to_string().contains("cert"));
}

pub async fn a_cluster_that_is_down(program: &Path) {
    let (_reserved, port) = reserve_port();
    let url = format!("etcd://job:hunter2@127.0.0.1:{port}?timeout=1");
    refuses(&url, Unreachable, "Connection refused").await;

    let etcd = EtcdCluster::start(program, 3, &[]);
    let store = open(&format!(
        "etcd://{}?reconnect=8s",
        etcd.members[0].address()
    ))
    .await;
    etcd.members[1..].iter().for_each(|member| member.kill());
    assert_fails(store.get("k").await, ErrorKind::ConnectionLost, "no leader");
}

pub async fn bad_urls(_: &Path) {
    let (_reserved, port) = reserve_port();
    for (url, part) in [
        ("etcd://HOST/job", "?prefix=job"),
        ("etcd://hunter2@HOST", "USER:PASSWORD@"),
        ("etcd://HOST?namespace=", "namespace"),
        ("etcd://HOST?namespace=a/v1/k", "/v1"),
        ("etcd://HOST?ttl=1h", "unknown option"),
    ] {
        refuses(
            &url.replace("HOST", &format!("127.0.0.1:{port}")),
            BadUrl,
            part,
        )
        .await;
    }
}

pub async fn endpoints_written_for_etcdctl(_: &Path) {
    let (_reserved, port) = reserve_port();
    let host = format!("127.0.0.1:{port}");
    for (written, right) in [
        ("http://HOST", "HOST"),
        ("HTTP://HOST/", "HOST"),
        ("https://HOST", "HOST?tls=true"),
        ("http://HOST/,http://HOST", "HOST,HOST"),
        ("HOST, https://HOST", "HOST,HOST?tls=true"),
        ("http://HOST?prefix=job", "HOST?prefix=job"),
        ("https://HOST?timeout=1", "HOST?timeout=1&tls=true"),
        ("job:hunter2@http://HOST", "USER:PASSWORD@HOST"),
    ] {
        let url = format!("etcd://{written}").replace("HOST", &host);
        let text = assert_fails(registry().open(&url).await, BadUrl, "http://");
        let right = format!("write etcd://{right}").replace("HOST", &host);
        assert!(text.ends_with(&right), "{text}");
    }
    for written in [
        "http://job:hunter2@HOST",
        "http://job:hunter2%40HOST",
        "http://job:hunter2",
        "http://HOST,password=hunter2",
        "http://HOST?password=hunter2",
    ] {
        let url = format!("etcd://{written}").replace("HOST", &host);
        refuses(&url, BadUrl, "write ").await;
    }
}

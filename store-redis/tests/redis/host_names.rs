//! Sentinels and clusters give out IP addresses, while certificates are for names.

use std::path::Path;

use store_core::{ErrorKind, StoreExt};
use test_support::{Certificates, RedisNode, assert_fails, reserve_port};

use crate::{open, registry};

pub async fn under_a_sentinel(program: &Path) {
    let [named, numbered, stranger] =
        Certificates::for_hosts([&["localhost"], &["127.0.0.1"], &["stranger.test"]]);
    for (certificates, is_trusted) in [(&named, true), (&numbered, true), (&stranger, false)] {
        let master = RedisNode::with_tls(program, "", certificates, "");
        let port = master.daemon.second_port;
        let settings = format!("sentinel monitor main 127.0.0.1 {port} 1\ntls-replication yes");
        let sentinel = RedisNode::with_tls(program, "", &named, &settings);
        let (port, options) = (sentinel.daemon.second_port, named.options());
        let url = format!("redis+sentinel://localhost:{port}/main?{options}");
        if is_trusted {
            assert_eq!(open(&url).await.add("n", 1).await.unwrap(), 1);
        } else {
            let opened = registry().open(&url).await;
            assert_fails(opened, ErrorKind::CredentialsRefused, "announce");
        }
    }
}

pub async fn in_a_cluster(program: &Path) {
    let certificates = Certificates::for_hosts([&["localhost"], &["second.test"]]);
    let buses = [reserve_port(), reserve_port()];
    let [first, second] = [0, 1].map(|index| {
        let bus = buses[index].1;
        let settings = format!("cluster-enabled yes\ncluster-port {bus}\ntls-cluster yes");
        RedisNode::with_tls(program, "", &certificates[index], &settings)
    });
    first.run::<()>("CLUSTER ADDSLOTSRANGE 0 8191");
    second.run::<()>("CLUSTER ADDSLOTSRANGE 8192 16383");
    let (port, bus) = (first.daemon.second_port, buses[0].1);
    second.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}"));
    for node in [&first, &second] {
        node.until("CLUSTER INFO", "cluster_state:ok");
    }
    let url = format!(
        "redis+cluster://localhost:{port}?{}",
        certificates[0].options()
    );
    let opened = registry().open(&url).await;
    assert_fails(opened, ErrorKind::CredentialsRefused, "second.test");

    second.run::<()>("CONFIG SET cluster-announce-hostname second.test");
    first.until("CLUSTER NODES", "second.test");
    let store = open(&url).await;
    let (got, set) = tokio::join!(store.get("k"), store.set("k", b"v"));
    set.unwrap();
    assert_eq!(got.unwrap(), "v");
}

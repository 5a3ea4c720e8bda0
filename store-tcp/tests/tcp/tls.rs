//! Mutual TLS between our client and our server.

use store_core::{ErrorKind, StoreExt};
use store_tcp::Server;
use test_support::{Certificates, assert_fails, patiently, reserve_port};

use crate::raw::Raw;
use crate::{open, server, try_open};

#[test]
fn each_mismatch_is_named() {
    let (ours, other) = (Certificates::generate(), Certificates::generate());
    let secure = Server::builder()
        .tls(&ours.ca, &ours.cert, &ours.key)
        .bind("127.0.0.1:0")
        .unwrap();
    let (plain, url) = (server(), secure.url());
    let files = |ca: &str, cert: &str, key: &str| format!("{url}?ca={ca}&cert={cert}&key={key}");
    patiently(async {
        for (url, kind, part) in [
            (
                url.clone(),
                ErrorKind::Unreachable,
                "requires TLS, and this client is plain",
            ),
            (
                format!("{}?{}", plain.url(), ours.options()),
                ErrorKind::Unreachable,
                "the other is plain",
            ),
            (
                files(&other.ca, &ours.cert, &ours.key),
                ErrorKind::CredentialsRefused,
                "invalid peer certificate",
            ),
            (
                files(&ours.ca, &other.cert, &other.key),
                ErrorKind::CredentialsRefused,
                "refused our certificate",
            ),
            (
                files(&ours.ca, &ours.cert, &other.key),
                ErrorKind::BadUrl,
                "key does not belong",
            ),
            (
                files(&ours.key, &ours.cert, &ours.key),
                ErrorKind::BadUrl,
                "no CERTIFICATE",
            ),
            (
                files("/no/ca.pem", &ours.cert, &ours.key),
                ErrorKind::BadUrl,
                "/no/ca.pem",
            ),
        ] {
            assert_fails(try_open(url).await, kind, part);
        }
    });
    assert_eq!(Raw::validated(&secure).receive(4), b"RSL\x7f");
}

#[test]
fn a_host_and_its_peer_may_share_one_self_signed_certificate_and_no_stranger_gets_in() {
    let (shared, other) = (Certificates::self_signed(), Certificates::self_signed());
    let (_reserved, port) = reserve_port();
    patiently(async {
        let url = format!("tcp://127.0.0.1:{port}?{}", shared.options());
        let (host, peer) = (open(format!("{url}&rank=0")).await, open(&url).await);
        tokio::try_join!(peer.get("k"), host.set("k", b"v")).unwrap();
        let stranger = format!(
            "tcp://127.0.0.1:{port}?ca={}&cert={}&key={}",
            shared.ca, other.cert, other.key
        );
        assert_fails(
            try_open(stranger).await,
            ErrorKind::CredentialsRefused,
            "refused",
        );
        // The peer's leaving must not pass for a broken connection, or this would linger.
        tokio::try_join!(host.close(), peer.close()).unwrap();
    });
}

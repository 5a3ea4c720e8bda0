use std::time::Duration;

use futures_util::future::join_all;
use store_coord::{Contributions, Delivery, FanIn};
use store_core::{ErrorKind, Result};
use test_support::assert_fails;

use crate::Site;

async fn handle(site: &Site, fan_in: u32) -> FanIn {
    FanIn::new(site.open().await, "f", fan_in).unwrap()
}

fn concatenate(all: Contributions) -> Result<Vec<u8>> {
    Ok(all
        .values()
        .flat_map(|values| values["v"].to_vec())
        .collect())
}

async fn send(rounds: &FanIn, round: u64, sender: &str, value: &str) -> Delivery {
    rounds
        .send(round, sender, &[("v", value.as_bytes()), ("other", b"")])
        .await
        .unwrap()
}

pub(crate) async fn a_resend_counts_once_and_a_late_sender_is_told(site: &Site) {
    let (server, senders) = (handle(site, 3).await, handle(site, 3).await);
    for (sender, value) in [("a", "old"), ("b", "B"), ("a", "A")] {
        assert_eq!(send(&senders, 7, sender, value).await, Delivery::Sent);
    }
    let hasty = server.clone().with_timeout(Duration::from_secs(1));
    assert_fails(
        hasty.serve(7, concatenate).await,
        ErrorKind::Timeout,
        r#"2 of 3 senders: {"a", "b"}"#,
    );
    let (served, _) = tokio::join!(server.serve(7, concatenate), send(&senders, 7, "c", "C"));
    let served = served.unwrap();
    assert_eq!(served.value, "ABC");

    assert_eq!(send(&senders, 7, "d", "D").await, Delivery::Missed);
    assert_eq!(senders.recv(7).await.unwrap(), served);
    assert_eq!(
        server
            .serve(7, |_| panic!("it has a result"))
            .await
            .unwrap(),
        served
    );
}

pub(crate) async fn lowering_the_fan_in_completes_the_open_round(site: &Site) {
    let (server, senders) = (handle(site, 3).await, handle(site, 3).await);
    let sending = async {
        for round in 0..2 {
            assert_eq!(send(&senders, round, "a", "A").await, Delivery::Sent);
            assert_eq!(send(&senders, round, "b", "B").await, Delivery::Sent);
            if round == 0 {
                let hasty = senders.clone().with_timeout(Duration::ZERO);
                assert_fails(hasty.recv(0).await, ErrorKind::Timeout, "round 0");
                senders.set_fan_in(2).await.unwrap();
            }
            assert_eq!(senders.recv(round).await.unwrap().senders, ["a", "b"]);
        }
    };
    let serving = async {
        for round in 0..2 {
            assert_eq!(server.serve(round, concatenate).await.unwrap().value, "AB");
        }
    };
    tokio::join!(serving, sending);
}

pub(crate) async fn racing_senders_agree_and_old_rounds_go(site: &Site) {
    let (store, server) = (site.open().await, handle(site, 3).await.with_rounds_kept(2));
    let senders =
        join_all(["a", "b", "c", "d", "e"].map(async |name| (name, handle(site, 3).await))).await;
    for round in 0..12 {
        let sending = join_all(senders.iter().map(async |(name, rounds)| {
            let delivery = send(rounds, round, name, name).await;
            let result = rounds.recv(round).await.unwrap();
            assert!(delivery == Delivery::Sent || !result.senders.contains(&name.to_string()));
            result
        }));
        let (served, received) = tokio::join!(server.serve(round, concatenate), sending);
        let served = served.unwrap();
        assert_eq!(
            (served.senders.len(), &served.value[..]),
            (3, served.senders.concat().as_bytes())
        );
        assert!(received.iter().all(|result| *result == served));
    }
    assert_eq!(send(&server, 0, "f", "f").await, Delivery::Missed);
    if store.as_key_deletion().is_some() {
        assert_fails(server.recv(9).await, ErrorKind::Expired, "from 10 on");
    }
    if let Some(counting) = store.as_key_counting() {
        assert_eq!(counting.num_keys().await.unwrap(), 1 + 2 * 3);
    }
}

pub(crate) async fn a_late_sender_finds_the_open_round(site: &Site) {
    let (server, late) = (
        handle(site, 1).await.with_rounds_kept(1),
        handle(site, 1).await,
    );
    assert_eq!(late.open_round().await.unwrap(), 0);
    for round in [0, 1, 2, 10] {
        let sending = async {
            // Only the server's call tells of a round that does not follow the last.
            while late.open_round().await.unwrap() != round {
                tokio::task::yield_now().await;
            }
            assert_eq!(send(&late, round, "a", "A").await, Delivery::Sent);
        };
        let serving = server.serve_async(round, async |all| {
            assert_eq!(late.open_round().await.unwrap(), round + 1);
            concatenate(all)
        });
        tokio::join!(serving, sending).0.unwrap();
    }
    server.serve(10, concatenate).await.unwrap();
    assert_eq!(late.open_round().await.unwrap(), 11);
}

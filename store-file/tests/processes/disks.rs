//! A disk that fills up and one that is read-only, as a small mount that only the worker sees.

use std::path::Path;
use std::process::Command;

use store_core::{ErrorKind, StoreExt, StoreUrl};
use test_support::{Peer, Process};

use crate::place::{Place, registry};
use crate::worker;

pub fn in_a_private_mount_namespace(unshare: &Path, scheme: &str) {
    let place = Place::new(scheme);
    let mut command = Command::new(unshare);
    command
        .args(Peer::UNSHARE_FLAGS)
        .args(worker::arguments("disks", &place.url, 0));
    assert_eq!(Process::spawn(&mut command).succeed(), ["checked"]);
}

pub async fn fill_and_freeze(url: &str) {
    let parsed: StoreUrl = url.parse().unwrap();
    let path = parsed.file_path().unwrap();
    let folder = path.parent().unwrap();
    let mount = |arguments: &[&str]| {
        Process::spawn(Command::new("mount").args(arguments).arg(folder)).succeed();
    };
    let names_place_and = |cause: &str, error: store_core::Error| {
        let text = error.to_string();
        let (message, _url) = text.split_once("(store").unwrap();
        assert!(
            message.contains(folder.to_str().unwrap()) && message.contains(cause),
            "{text}"
        );
        assert_eq!(error.kind(), ErrorKind::Io);
    };
    mount(&["-t", "tmpfs", "-o", "size=512k", "small"]);

    let store = registry().open(url).await.unwrap();
    let value = vec![7; 30_000];
    let mut stored = Vec::new();
    let full = loop {
        let key = stored.len().to_string();
        match store.set(&key, &value).await {
            Ok(()) => stored.push(key),
            Err(error) => break error,
        }
    };
    names_place_and(
        if parsed.scheme() == "file" {
            "No space left"
        } else {
            "disk is full"
        },
        full,
    );
    assert!(stored.len() > 3);
    let expected = vec![value; stored.len()];
    assert!(store.multi_get(&stored).await.unwrap() == expected);
    assert_eq!(
        store.try_get(&stored.len().to_string()).await.unwrap(),
        None
    );

    mount(&["-o", "remount,size=8m"]);
    store.set("after", b"v").await.unwrap();
    store.close().await.unwrap();

    mount(&["-o", "remount,ro"]);
    for url in [url, &format!("{url}-new")] {
        names_place_and(
            "Read-only file system",
            registry().open(url).await.unwrap_err(),
        );
    }
    mount(&["-o", "remount,rw"]);
    let store = registry().open(url).await.unwrap();
    assert!(store.multi_get(&stored).await.unwrap() == expected);
    println!("checked");
}

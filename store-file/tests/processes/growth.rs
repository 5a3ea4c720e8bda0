//! What the files and the reading of them cost, in bytes.

use std::fs::{self, File};

use store_core::{Store, StoreExt};
use test_support::patiently;

use crate::place::Place;
use crate::worker;

pub fn write_ahead_log() {
    const ADDS: usize = 1500;
    let place = Place::new("sqlite");
    let log = format!("{}-wal", place.path.display());
    patiently(async { place.open("").await.close().await.unwrap() });
    // A connection that has read keeps the log from being removed.
    let idle = rusqlite::Connection::open(&place.path).unwrap();
    idle.pragma_query(None, "user_version", |_| Ok(())).unwrap();
    let mut workers = [(); 8].map(|()| worker::spawn("add", &place.url, ADDS));
    workers.iter_mut().for_each(|worker| worker.say("go"));
    let (mut longest, mut sums) = (0, Vec::new());
    for worker in workers.iter().cycle().take(8 * ADDS) {
        sums.push(worker.next_line().parse::<usize>().unwrap());
        longest = longest.max(fs::metadata(&log).unwrap().len());
    }
    sums.sort_unstable();
    assert!(sums.into_iter().eq(1..=8 * ADDS));
    // The adds write 49 MB. The log's limit is 8 MiB, and doubles if a reader is held up.
    assert!(longest < 20 << 20, "the log reached {longest} bytes");
}

pub fn torn_tail() {
    const TAIL: u64 = 2 << 20;
    let place = Place::new("file");
    patiently(async {
        let store = place.open("").await;
        store.set("kept", b"yes").await.unwrap();
        store.set("torn", &vec![7; 4 << 20]).await.unwrap();
        store.close().await.unwrap();
    });
    let file = File::options().write(true).open(&place.path).unwrap();
    file.set_len(TAIL).unwrap();
    let mut reader = worker::spawn("read", &place.url, 50);
    reader.say("go");
    let read: u64 = reader.succeed()[0].parse().unwrap();
    assert!((TAIL..TAIL * 3 / 2).contains(&read), "it read {read} bytes");
}

/// Prints how many bytes the process has read by the end.
pub async fn read_repeatedly(store: &dyn Store, times: usize) {
    for _ in 0..times {
        assert_eq!(store.get("kept").await.unwrap(), "yes");
    }
    let counters = fs::read_to_string("/proc/self/io").unwrap();
    let mut lines = counters.lines();
    println!("{}", lines.find_map(|l| l.strip_prefix("rchar: ")).unwrap());
}

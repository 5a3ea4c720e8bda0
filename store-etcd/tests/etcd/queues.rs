use std::path::Path;

use test_support::{EtcdCluster, Proxy};

use crate::open;

/// How many of `keys` lie in the ranges that `requests` name under `prefix`. etcd walks its index
/// over a whole range, deleted keys included, whatever the limit.
fn keys_visited(requests: &[u8], prefix: &str, keys: &[&str]) -> usize {
    // A range's start and end are fields 1 and 2, each with a length of one byte.
    let field = |at: usize, tag: u8| {
        let [found, len, rest @ ..] = requests.get(at..)? else {
            return None;
        };
        let text = rest.get(..usize::from(*len))?;
        (*found == tag && text.starts_with(prefix.as_bytes())).then_some(text)
    };
    let ranges = (0..requests.len()).filter_map(|at| {
        let start = field(at, 0x0a)?;
        Some(start..field(at + 2 + start.len(), 0x12)?)
    });
    let rank = |bound: &[u8]| keys.partition_point(|key| key.as_bytes() < bound);
    let counts = ranges.map(|range| rank(range.end) - rank(range.start));
    counts.sum()
}

pub async fn draining_visits_keys_in_proportion(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let proxy = Proxy::start(etcd.members[0].address()).await;
    let store = open(&format!("etcd://{}", proxy.address())).await;
    let queues = store.as_queues().unwrap();
    let mut costs = Vec::new();
    for (queue, items) in [("a", 200), ("b", 2000)] {
        for item in (0..items).map(|item| item.to_string()) {
            queues.queue_push(queue, item.as_bytes()).await.unwrap();
        }
        let prefix = format!("rankstore/v1/q/1/{queue}/");
        let keys = etcd.control(&format!("get --prefix --keys-only {prefix}"));
        let draining = async {
            for item in (0..items).map(|item| item.to_string()) {
                assert_eq!(queues.queue_pop(queue).await.unwrap(), item);
            }
        };
        let requests = proxy.record(draining).await.concat();
        let visited = keys_visited(&requests, &prefix, &Vec::from_iter(keys.split_whitespace()));
        assert!(visited >= items);
        costs.push((visited, requests.len()));
    }
    let (few, many) = (costs[0], costs[1]);
    assert!(many.0 < 12 * few.0 && many.1 < 12 * few.1, "{costs:?}");
}

pub async fn items_keep_their_order_across_gaps_and_late_pushes(program: &Path) {
    let etcd = EtcdCluster::start(program, 1, &[]);
    let (store, rival) = (open(&etcd.url()).await, open(&etcd.url()).await);
    let put = |position: u64| {
        etcd.control(&format!(
            "put rankstore/v1/q/1/q/{position:016x} {position}"
        ));
    };
    let [queues, rival] = [&store, &rival].map(|store| store.as_queues().unwrap());
    for _ in 0..400 {
        store.set("filler", b"").await.unwrap();
    }
    [10, 11, 12, 300, 301, 302].into_iter().for_each(put);
    for item in ["10", "11", "12", "300"] {
        assert_eq!(queues.queue_pop("q").await.unwrap(), item);
    }
    for item in ["301", "302"] {
        assert_eq!(rival.queue_pop("q").await.unwrap(), item);
    }
    // A pusher that read its revision long ago may put an item before those that were taken.
    [5, 303].into_iter().for_each(put);
    for item in ["5", "303"] {
        assert_eq!(queues.queue_pop("q").await.unwrap(), item);
    }
    assert_eq!(queues.queue_try_pop("q").await.unwrap(), None);
}

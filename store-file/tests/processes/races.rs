use std::collections::HashSet;

use test_support::{Process, Signal, patiently};

use crate::place::Place;
use crate::worker;

/// Asserts that the sums which the workers printed are 1 to `total`, each once.
pub fn assert_exact(workers: Vec<Process>, total: u32) {
    let lines = workers.into_iter().flat_map(Process::succeed);
    let mut sums: Vec<u32> = lines.map(|line| line.parse().unwrap()).collect();
    sums.sort_unstable();
    assert!(sums.into_iter().eq(1..=total));
}

pub fn create_and_count(scheme: &str) {
    for _ in 0..3 {
        let place = Place::new(scheme);
        let mut workers: Vec<_> = (0..16)
            .map(|_| worker::spawn("count", &place.url, 16))
            .collect();
        workers.iter_mut().for_each(|worker| worker.say("go"));
        assert_exact(workers, 16 * 200);
    }
}

pub fn kill_writers(scheme: &str) {
    let place = Place::new(scheme);
    let mut rng = fastrand::Rng::with_seed(9);
    let mut acknowledged = Vec::new();
    for round in 0..15 {
        let writers = [0, 1, 2].map(|n| {
            let mut writer = worker::spawn("write", &place.url, round * 3 + n);
            writer.say("go");
            writer
        });
        // Some die before their first write, perhaps while they create or recover the file. The
        // others run on while their lines are read, so the moment falls anywhere in a write.
        for writer in writers {
            let mut sums: Vec<_> = (0..rng.usize(..40).saturating_sub(8))
                .map(|_| writer.next_line())
                .collect();
            writer.signal(Signal::KILL);
            let (_, rest, errors) = writer.finish();
            assert_eq!(errors, [""; 0]);
            sums.extend(rest);
            acknowledged.push(sums);
        }
    }
    patiently(async {
        let store = place.open("").await;
        for (writer, sums) in acknowledged.iter().enumerate() {
            for serial in 0..sums.len() {
                let value = store
                    .try_get(&format!("{writer}/{serial}"))
                    .await
                    .unwrap()
                    .unwrap();
                assert!(
                    value == worker::value_of(serial),
                    "{writer}/{serial} changed"
                );
            }
            let in_flight = store
                .try_get(&format!("{writer}/{}", sums.len()))
                .await
                .unwrap();
            assert!(in_flight.is_none_or(|value| value == worker::value_of(sums.len())));
        }
        let sums: Vec<i64> = acknowledged
            .concat()
            .iter()
            .map(|sum| sum.parse().unwrap())
            .collect();
        assert!(sums.len() > 100);
        // A lost add would have its sum handed out again.
        assert_eq!(HashSet::<_>::from_iter(&sums).len(), sums.len());
        let total = store.add("n", 0).await.unwrap();
        let at_most = (sums.len() + acknowledged.len()) as i64;
        assert!((*sums.iter().max().unwrap()..=at_most).contains(&total));
    });
}

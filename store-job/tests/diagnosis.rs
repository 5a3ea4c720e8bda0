//! A job's diagnosis, from a real server.

use std::sync::Arc;

use store_coord::Membership;
use store_coord::supervised::Reopen;
use store_core::{Registry, StoreExt};
use store_job::{Diagnosis, Job, JobSettings, dial_tcp};
use store_tcp::Server;
use store_tcp::status::Status;

#[tokio::test]
async fn every_absent_rank_is_named_however_scattered_the_waiting_ones_are() {
    const WORKERS: u32 = 24;
    let server = Server::builder().bind("127.0.0.1:0").unwrap();
    let mut registry = Registry::new();
    store_tcp::register(&mut registry);
    let store = registry.open(&server.url()).await.unwrap();
    let reopen: Reopen = Arc::new(|| unreachable!("the store loses no data"));
    let membership = Membership::new(Arc::clone(&store), "job", 1..=1).unwrap();
    let mut job = Job::new(membership, JobSettings::default(), reopen, dial_tcp()).unwrap();
    job.join().await.unwrap();
    job.set_ranks(0, WORKERS - 1);

    let mut waits = tokio::task::JoinSet::new();
    for rank in (0..WORKERS).step_by(2) {
        let url = format!("{}?rank={rank}&serve=false", server.url());
        let worker = registry.open(&url).await.unwrap();
        waits.spawn(async move { worker.get("job/attempt-1/never").await });
    }

    // The note and the waits reach the server in their own time.
    let diagnosing = async {
        loop {
            let status = Status::of(&*store).await.unwrap();
            let diagnosis = Diagnosis::read(&registry, &store, "job", Some(&status));
            let diagnosis = diagnosis.await.unwrap();
            let waiting = status.awaited.iter();
            let waiting = waiting.filter(|group| group.pattern.contains("never"));
            let waiting: u64 = waiting.map(|group| group.waiters.who.clients).sum();
            if diagnosis.report.world_size() == WORKERS && waiting == u64::from(WORKERS / 2) {
                break diagnosis;
            }
        }
    };
    let diagnosis = tokio::time::timeout(test_support::PATIENCE, diagnosing).await;
    let absent = Vec::from_iter(diagnosis.unwrap().awaited);
    assert_eq!(absent, Vec::from_iter((1..WORKERS).step_by(2)));
}

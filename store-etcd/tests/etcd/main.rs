//! What the conformance suite cannot know about etcd.

mod disruptions;
mod errors;
mod storage;

use std::sync::Arc;

use store_core::{Registry, Store};
use test_support::{Peer, Tests};

fn registry() -> Registry {
    test_support::registry(&[store_etcd::register])
}

async fn open(url: &str) -> Arc<dyn Store> {
    registry().open(url).await.unwrap()
}

fn main() -> std::process::ExitCode {
    let mut tests = Tests::default();
    test_support::add_async!(tests, Peer::Etcd:
        disruptions::the_leader_dies,
        disruptions::the_leader_hangs,
        disruptions::a_write_whose_answer_is_lost_is_applied_once,
        disruptions::a_wait_outlasts_the_compaction_of_its_revision,
        disruptions::a_write_outlasts_its_lease,
        disruptions::sixty_four_handles_add_to_one_counter,
        errors::credentials,
        errors::tls,
        errors::a_cluster_that_is_down,
        errors::bad_urls,
        storage::version_1_opens_whole,
        storage::closing_leaves_only_data,
        storage::the_largest_key_and_value_fit_together,
        storage::thousands_of_waiters_share_one_connection,
    );
    tests.main()
}

//! What the conformance suite cannot know about Redis.

mod disruptions;
mod errors;
mod sharing;

use std::sync::Arc;

use store_core::{Registry, Store};
use test_support::{Peer, Tests};

fn registry() -> Registry {
    test_support::registry(&[store_redis::register])
}

async fn open(url: &str) -> Arc<dyn Store> {
    registry().open(url).await.unwrap()
}

fn main() -> std::process::ExitCode {
    let mut tests = Tests::default();
    test_support::add_async!(tests, Peer::Redis:
        disruptions::cut_connections,
        disruptions::a_write_whose_answer_is_lost_is_applied_once,
        disruptions::a_silent_connection_is_replaced,
        disruptions::writes_that_await_replicas_hold_up_no_read,
        disruptions::slots_move,
        disruptions::a_clusters_master_dies,
        disruptions::the_sentinels_master_dies,
        disruptions::the_sentinels_master_hangs_and_replicas_lose_nothing,
        disruptions::a_write_without_enough_replicas_says_so,
        disruptions::scripts_are_flushed_and_the_server_restarts_with_its_data,
        errors::credentials,
        errors::a_user_needs_only_the_documented_permissions,
        errors::tls,
        errors::a_server_that_is_down,
        errors::the_wrong_kind_of_server,
        errors::a_web_server_is_not_taken_for_an_outage,
        errors::a_full_server_refuses_writes_and_keeps_its_data,
        errors::bad_urls,
        sharing::all_data_is_in_the_namespace_and_strangers_are_not_seen,
        sharing::version_1_opens_whole,
        sharing::a_jobs_keys_spread_over_the_masters,
        sharing::a_live_job_outlasts_a_full_server_and_a_shorter_ttl,
        sharing::receipts_do_not_pile_up,
        sharing::thousands_of_waiters_share_two_connections_and_leave_no_subscription,
        sharing::a_finished_job_expires_and_a_live_one_does_not,
    );
    tests.main()
}

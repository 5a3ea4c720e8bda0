//! What the conformance suite cannot know about Redis.

mod disruptions;
mod errors;
mod host_names;
mod leases;
mod limits;
mod restarts;
mod sharing;
mod spellings;

/// The tests that run on Redis 6 too, under names of their own.
mod redis_6 {
    pub use crate::disruptions::a_write_whose_answer_is_lost_is_applied_once;
    pub use crate::disruptions::the_sentinels_master_dies;
    pub use crate::errors::a_full_server_refuses_writes_and_keeps_its_data;
    pub use crate::errors::tls;
    pub use crate::leases::a_full_server_renews_and_releases_but_grants_none;
    pub use crate::limits::a_handle_that_is_refused_names_maxclients;
    pub use crate::limits::a_server_that_cannot_save_refuses_writes_for_certain;
    pub use crate::restarts::a_demoted_master_is_left;
    pub use crate::restarts::a_failover_that_loses_writes_is_no_reset;
    pub use crate::restarts::an_older_dump_is_a_reset;
    pub use crate::sharing::all_data_is_in_the_namespace_and_strangers_are_not_seen;
}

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
        disruptions::a_silent_connection_is_replaced_within_a_short_timeout,
        disruptions::a_stalled_server_is_waited_for,
        disruptions::a_reply_that_is_always_slow_arrives,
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
        host_names::under_a_sentinel,
        host_names::in_a_cluster,
        leases::renewals_go_on_past_reconnect,
        leases::a_resent_acquisition_has_one_holder,
        leases::a_lease_outlasts_a_failover,
        leases::a_failover_that_loses_a_lease_ends_it_and_tokens_still_grow,
        leases::a_dump_that_lacks_only_leases_is_no_reset,
        leases::a_lease_waits_for_replicas,
        leases::listing_costs_what_matches_and_names_leave_no_record,
        leases::a_full_server_renews_and_releases_but_grants_none,
        leases::a_lease_keeps_its_job_from_expiring,
        limits::a_handle_that_is_refused_names_maxclients,
        limits::a_wait_for_a_rank_that_is_refused_names_maxclients,
        limits::a_server_that_cannot_save_refuses_writes_for_certain,
        limits::large_values_are_read_and_written_in_pieces,
        restarts::an_older_dump_is_a_reset,
        restarts::an_older_dump_is_a_reset_under_sentinels_and_in_a_cluster,
        restarts::a_dump_from_before_an_earlier_restart_is_a_reset,
        restarts::a_failover_that_loses_writes_is_no_reset,
        restarts::a_demoted_master_is_left,
        restarts::the_history_lasts_beside_a_handle_that_does_not_renew_it,
        spellings::other_clients_urls_open_the_same_store,
        spellings::a_unix_socket,
        spellings::what_cannot_be_followed_shows_our_spelling,
        sharing::all_data_is_in_the_namespace_and_strangers_are_not_seen,
        sharing::version_1_opens_whole,
        sharing::a_jobs_keys_spread_over_the_masters,
        sharing::a_live_job_outlasts_a_full_server_and_a_shorter_ttl,
        sharing::receipts_do_not_pile_up,
        sharing::thousands_of_waiters_share_two_connections_and_leave_no_subscription,
        sharing::a_finished_job_expires_and_a_live_one_does_not,
    );
    test_support::add_async!(tests, Peer::Redis6:
        redis_6::a_write_whose_answer_is_lost_is_applied_once,
        redis_6::the_sentinels_master_dies,
        redis_6::tls,
        redis_6::a_full_server_renews_and_releases_but_grants_none,
        redis_6::a_full_server_refuses_writes_and_keeps_its_data,
        redis_6::a_handle_that_is_refused_names_maxclients,
        redis_6::a_server_that_cannot_save_refuses_writes_for_certain,
        redis_6::an_older_dump_is_a_reset,
        redis_6::a_failover_that_loses_writes_is_no_reset,
        redis_6::a_demoted_master_is_left,
        redis_6::all_data_is_in_the_namespace_and_strangers_are_not_seen,
    );
    tests.main()
}

//! What the conformance suite cannot know about Redis.

mod disruptions;
mod errors;
mod eviction;
mod failovers;
mod host_names;
mod leases;
mod limits;
mod restarts;
mod sharing;
mod spellings;
mod takers;

/// The tests that run on Redis 6 too, under names of their own.
mod redis_6 {
    pub use crate::disruptions::a_write_whose_answer_is_lost_is_applied_once;
    pub use crate::disruptions::the_sentinels_master_dies;
    pub use crate::errors::a_full_server_refuses_writes_and_keeps_its_data;
    pub use crate::errors::tls;
    pub use crate::eviction::a_volatile_policy_evicts_nothing_of_ours;
    pub use crate::eviction::opening_fails_where_data_can_be_evicted;
    pub use crate::failovers::a_handle_whose_own_write_is_gone_is_reset;
    pub use crate::failovers::a_planned_failover_loses_nothing;
    pub use crate::failovers::every_kind_of_write_follows_the_address_to_a_promoted_replica;
    pub use crate::leases::a_full_server_renews_and_releases_but_grants_none;
    pub use crate::limits::a_handle_that_is_refused_names_maxclients;
    pub use crate::limits::a_server_that_cannot_save_refuses_writes_for_certain;
    pub use crate::restarts::a_demoted_master_is_left;
    pub use crate::restarts::an_older_dump_is_a_reset;
    pub use crate::sharing::all_data_is_in_the_namespace_and_strangers_are_not_seen;
    pub use crate::takers::takers_that_have_left_died_or_frozen_strand_no_item;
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
        eviction::a_volatile_policy_evicts_nothing_of_ours,
        eviction::opening_fails_where_data_can_be_evicted,
        eviction::calls_fail_while_a_later_policy_can_evict_data,
        eviction::leases_that_were_stored_with_an_expiry_open_whole_and_lose_it,
        eviction::the_next_handle_clears_away_what_dead_ones_left,
        failovers::a_planned_failover_loses_nothing,
        failovers::a_reader_leaves_a_master_that_was_replaced,
        failovers::a_takeover_in_a_cluster_loses_nothing,
        failovers::every_kind_of_write_follows_the_address_to_a_promoted_replica,
        failovers::a_handle_whose_own_write_is_gone_is_reset,
        failovers::writes_go_on_as_a_replica_comes_stalls_and_dies,
        failovers::writes_stop_while_no_replica_or_sentinel_vouches_for_the_master,
        failovers::a_user_who_may_not_wait_for_replicas_is_told_at_opening,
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
        restarts::a_demoted_master_is_left,
        restarts::the_history_outlasts_the_ttl,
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
        takers::an_item_costs_a_few_scripts_however_many_wait,
        takers::takers_that_have_left_died_or_frozen_strand_no_item,
        takers::a_taker_that_leaves_as_it_is_woken_passes_the_item_on,
    );
    test_support::add_async!(tests, Peer::Redis6:
        redis_6::a_write_whose_answer_is_lost_is_applied_once,
        redis_6::the_sentinels_master_dies,
        redis_6::tls,
        redis_6::a_volatile_policy_evicts_nothing_of_ours,
        redis_6::opening_fails_where_data_can_be_evicted,
        redis_6::a_handle_whose_own_write_is_gone_is_reset,
        redis_6::a_planned_failover_loses_nothing,
        redis_6::every_kind_of_write_follows_the_address_to_a_promoted_replica,
        redis_6::takers_that_have_left_died_or_frozen_strand_no_item,
        redis_6::a_full_server_renews_and_releases_but_grants_none,
        redis_6::a_full_server_refuses_writes_and_keeps_its_data,
        redis_6::a_handle_that_is_refused_names_maxclients,
        redis_6::a_server_that_cannot_save_refuses_writes_for_certain,
        redis_6::an_older_dump_is_a_reset,
        redis_6::a_demoted_master_is_left,
        redis_6::all_data_is_in_the_namespace_and_strangers_are_not_seen,
    );
    tests.main()
}

//! What the conformance suite cannot know about etcd.

mod contention;
mod deployments;
mod disruptions;
mod errors;
mod leases;
mod queues;
mod restores;
mod storage;
mod takers;

use std::sync::Arc;

use store_core::{Registry, Store};
use test_support::{EtcdCluster, Peer, Tests};

/// The cases that run on etcd 3.5, under names of their own.
mod etcd_3_5 {
    pub use crate::deployments::{
        a_full_database_refuses_only_writes, waits_are_woken_behind_grpc_proxy,
    };
    pub use crate::disruptions::{
        a_wait_outlasts_the_compaction_of_its_revision,
        a_write_whose_answer_is_lost_is_applied_once,
    };
    pub use crate::errors::credentials;
    pub use crate::leases::a_lease_works_behind_grpc_proxy_and_ends_with_its_key;
    pub use crate::restores::a_restore_with_a_bumped_revision_is_noticed;
    pub use crate::storage::the_largest_key_and_value_fit_together;
}

fn registry() -> Registry {
    test_support::registry(&[store_etcd::register])
}

async fn open(url: &str) -> Arc<dyn Store> {
    registry().open(url).await.unwrap()
}

fn revision(etcd: &EtcdCluster) -> i64 {
    let fields = etcd.control("get none --write-out fields");
    let mut lines = fields.lines();
    let revision = lines.find_map(|line| line.strip_prefix("\"Revision\" : "));
    revision.unwrap().parse().unwrap()
}

fn compact(etcd: &EtcdCluster) {
    etcd.control(&format!("compaction --physical {}", revision(etcd)));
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
        storage::the_manuals_commands_remove_a_job,
        errors::endpoints_written_for_etcdctl,
        contention::every_handle_gets_to_add,
        contention::every_handle_gets_to_append,
        contention::every_handle_gets_to_push,
        contention::every_handle_gets_to_pop,
        contention::an_abandoned_turn_is_removed,
        deployments::a_full_database_refuses_only_writes,
        deployments::waits_are_woken_behind_grpc_proxy,
        deployments::a_learner_is_passed_over,
        leases::renewals_go_on_past_reconnect,
        leases::a_resent_acquisition_has_one_holder,
        leases::leases_outlast_a_leader_that_dies_or_hangs,
        leases::a_keep_alive_that_a_deposed_leader_answers_does_not_count,
        leases::the_ttl_is_what_etcd_grants,
        leases::tokens_grow_when_the_namespace_is_deleted_or_the_cluster_replaced,
        leases::a_lease_works_behind_grpc_proxy_and_ends_with_its_key,
        queues::draining_visits_keys_in_proportion,
        queues::items_keep_their_order_across_gaps_and_late_pushes,
        takers::an_item_costs_a_few_requests_however_many_wait,
        takers::takers_that_have_left_or_frozen_strand_no_item,
        takers::the_last_to_leave_puts_the_next_on_standby,
        restores::every_call_notices_a_restore,
        restores::a_restore_is_noticed_after_its_revision_has_caught_up,
        restores::a_handle_that_only_read_notices_a_restore,
        restores::losing_nothing_is_no_reset,
    );
    test_support::add_async!(tests, Peer::Etcd35:
        etcd_3_5::a_full_database_refuses_only_writes,
        etcd_3_5::a_restore_with_a_bumped_revision_is_noticed,
        etcd_3_5::a_wait_outlasts_the_compaction_of_its_revision,
        etcd_3_5::a_write_whose_answer_is_lost_is_applied_once,
        etcd_3_5::credentials,
        etcd_3_5::a_lease_works_behind_grpc_proxy_and_ends_with_its_key,
        etcd_3_5::the_largest_key_and_value_fit_together,
        etcd_3_5::waits_are_woken_behind_grpc_proxy,
    );
    tests.main()
}

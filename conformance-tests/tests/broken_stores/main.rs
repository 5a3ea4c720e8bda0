//! Proof that the suite can fail: stores with one flaw each, and the case that catches it.

mod declarations;
mod each_method;
mod extensions;
mod flawed;
mod hangs;
mod intercepted;
mod leases;
mod method_flaws;
mod network;
mod schedule;

use std::time::Duration;

use conformance_tests::{Deviation, Fixture, Outcome, Suite};
use flawed::Flaw;

const ALL: [&str; 6] = [
    "KeyCounting",
    "KeyDeletion",
    "KeyListing",
    "Appending",
    "Queues",
    "PrefixDeletion",
];

/// For a case that is meant to hang.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);

fn suite(flaw: Flaw) -> Suite {
    Suite::new("flawed", move || flawed::fixture(flaw)).expecting(&ALL)
}

fn run(suite: Suite, case: &str) -> Outcome {
    let name = format!("flawed::{case}");
    let cases = suite.every_case();
    cases.iter().find(|case| case.name() == name).unwrap().run()
}

#[track_caller]
fn failure(outcome: Outcome, flaw: impl std::fmt::Debug) -> String {
    match outcome {
        Outcome::Failed(how) => how,
        outcome => panic!("{flaw:?} got through: {outcome:?}"),
    }
}

/// The same store without the flaw must pass, or the failure would prove nothing.
fn assert_caught(flaw: Flaw, case: &str, complaint: &str) {
    assert_eq!(run(suite(Flaw::None), case), Outcome::Passed);
    let suite = match complaint {
        "hung" => suite(flaw).with_patience(SHORT_PATIENCE),
        _ => suite(flaw),
    };
    let how = failure(run(suite, case), flaw);
    assert!(how.contains(complaint), "{how}");
}

macro_rules! caught {
    ($($test:ident: $flaw:ident, $case:literal, $complaint:literal;)+) => {
        $(#[test]
        fn $test() {
            assert_caught(Flaw::$flaw, $case, $complaint);
        })+
    };
}

caught! {
    a_lost_wake_up: LostWakeUp, "waits::every_kind_of_write_wakes", "hung";
    a_wait_for_any_key: WaitsForAnyKey, "waits::a_wait_needs_all_its_keys", "ended early";
    a_wait_that_locks_the_handle: WaitLocksHandle, "waits::a_waiting_task_holds_up_no_other", "hung";
    a_non_atomic_add: RacyAdd, "counters::racing_adds_each_count_once", "one sum";
    an_add_in_doubles: AddInDoubles, "counters::the_whole_i64_range_is_exact", "9007199254740993";
    a_non_atomic_compare_set: RacyCompareSet, "compare_set::no_update_is_lost_in_a_race", "marks";
    empty_taken_for_missing: EmptyIsMissing, "values::an_empty_value_is_not_a_missing_key", "None";
    keys_normalised_as_paths: NormalisesKeys, "values::keys_are_taken_literally", "a//b";
    a_leaking_prefix: LeakingPrefix, "capabilities::a_deleted_key_is_missing_in_every_way", "41";
    a_listing_that_leaves_its_prefix: ListsEverything, "capabilities::listing_is_sorted_and_literal", "under";
    a_capability_that_errors: AppendUnsupported, "capabilities::every_method_handed_out_works", "append";
    a_capability_that_went_missing: HidesQueues, "capabilities::discovery_finds_what_is_expected", "Queues";
    a_delete_that_always_says_yes: DeleteSaysYes, "model::random_calls_agree_with_a_map", "seed";
    a_timeout_that_blames_every_key: BlamesEveryKey, "deadlines::a_timeout_names_the_missing_keys_the_store_and_the_time", "early";
    a_pop_that_loses_its_item: DroppedPopLosesItem, "queues::a_dropped_pop_loses_no_item", "second";
    a_pop_that_keeps_its_item_from_others: KeepsFetchedItem, "queues::the_item_of_a_dropped_pop_reaches_other_handles", "hung";
    a_close_that_does_nothing: IgnoresClose, "closing::later_calls_fail_as_closed", "Closed";
    a_limit_that_is_not_kept: IgnoresLimit, "limits::a_value_past_the_limit_fails_alone", "TooLarge";
    a_write_resent_after_a_cut: ResendsAdd, "faults::no_write_is_applied_twice", "writes to";
    a_cut_taken_for_corruption: HalfReplyIsCorruption, "faults::calls_outlast_a_cut_inside_any_reply", "half a reply";
    a_cut_write_taken_for_corruption: HalfSumIsCorruption, "faults::calls_outlast_a_cut_inside_any_reply", "half a sum";
    a_restart_that_goes_unnoticed: IgnoresRestart, "faults::a_store_that_came_back_empty_is_a_lasting_error", "hung";
    a_prefix_taken_as_a_pattern: PrefixIsAPattern, "prefix_deletion::the_prefix_is_taken_literally", "under \"*\"";
    a_prefix_deletion_that_leaves_its_namespace: PrefixDeletionLeavesItsNamespace, "prefix_deletion::an_empty_prefix_takes_only_the_callers_keys", "got 5";
    a_prefix_deletion_that_counts_first: PrefixDeletionCountsFirst, "prefix_deletion::racers_count_each_key_once", "sum";
    a_prefix_deletion_that_keeps_queues: PrefixDeletionKeepsQueues, "prefix_deletion::queues_go_too_and_are_not_counted", "the items of";
    a_prefix_deletion_that_ends_waits: PrefixDeletionEndsWaits, "prefix_deletion::waits_outlast_it", "swept";
    a_prefix_deletion_that_keeps_a_fetched_item: KeepsFetchedItem, "prefix_deletion::the_item_of_a_dropped_pop_goes_too", "polls";
}

#[test]
fn queues_may_be_kept_by_a_deviation() {
    let keeping = || suite(Flaw::PrefixDeletionKeepsQueues);
    for case in [
        "prefix_deletion::queues_go_too_and_are_not_counted",
        "prefix_deletion::the_item_of_a_dropped_pop_goes_too",
    ] {
        let declared = keeping().deviating(Deviation::PrefixDeletionKeepsQueues);
        assert_eq!(run(declared, case), Outcome::Passed);
    }
}

#[test]
fn a_declared_deviation_is_asserted_and_not_skipped() {
    for (deviation, case) in [
        (
            Deviation::LenientIntegers,
            "counters::loosely_written_integers",
        ),
        (Deviation::WrappingAdd, "counters::overflow"),
        (
            Deviation::PrefixDeletionKeepsQueues,
            "prefix_deletion::queues_go_too_and_are_not_counted",
        ),
    ] {
        let outcome = run(suite(Flaw::None).deviating(deviation), case);
        assert!(matches!(outcome, Outcome::Failed(_)), "{outcome:?}");
    }
}

#[test]
fn skips_give_their_reason_and_a_network_backend_gets_none_for_missing_hooks() {
    let skipped = |reason: &str| Outcome::Skipped(reason.to_owned());
    let queue_case = run(suite(Flaw::HidesQueues), "queues::items_come_out_in_order");
    assert_eq!(queue_case, skipped("the store lacks Queues"));

    let case = "faults::reads_and_waits_outlast_a_cut";
    assert_eq!(
        run(suite(Flaw::NoHooks), case),
        skipped("the fixture has no fault hooks")
    );
    let networked = run(suite(Flaw::NoHooks).networked(), case);
    assert!(matches!(networked, Outcome::Failed(_)), "{networked:?}");
}

#[test]
fn a_store_without_fault_hooks_is_left_with_no_queue_items() {
    let url = format!("hash://{}", conformance_tests::unique_name());
    let mut registry = store_core::Registry::new();
    store_hash::register(&mut registry);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let store = runtime.block_on(registry.open(&url)).unwrap();
    let fresh_store = move || std::future::ready(Fixture::from_url(registry.clone(), &url));
    let case = "queues::closing_beside_a_waiting_pop_loses_no_item";
    assert_eq!(
        run(Suite::new("flawed", fresh_store), case),
        Outcome::Passed
    );
    for n in 0..16 {
        let left = runtime.block_on(store.as_queues().unwrap().queue_len(&format!("q{n}")));
        assert_eq!(left.unwrap(), 0);
    }
}

//! Proof that the suite can fail: stores with one flaw each, and the case that catches it.

mod flawed;

use std::time::Duration;

use conformance_tests::{Deviation, Outcome, Suite};
use flawed::Flaw;

const ALL: [&str; 5] = [
    "KeyCounting",
    "KeyDeletion",
    "KeyListing",
    "Appending",
    "Queues",
];

fn suite(flaw: Flaw) -> Suite {
    Suite::new("flawed", move || flawed::fixture(flaw)).expecting(&ALL)
}

fn run(suite: Suite, case: &str) -> Outcome {
    let name = format!("flawed::{case}");
    let cases = suite.cases();
    cases.iter().find(|case| case.name() == name).unwrap().run()
}

/// The same store without the flaw must pass, or the failure would prove nothing.
fn assert_caught(flaw: Flaw, case: &str, complaint: &str) {
    assert_eq!(run(suite(Flaw::None), case), Outcome::Passed);
    let patience = Duration::from_secs(if complaint == "hung" { 2 } else { 120 });
    match run(suite(flaw).with_patience(patience), case) {
        Outcome::Failed(how) => assert!(how.contains(complaint), "{how}"),
        outcome => panic!("{flaw:?} got through: {outcome:?}"),
    }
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
    a_close_that_does_nothing: IgnoresClose, "closing::later_calls_fail_as_closed", "Closed";
    a_limit_that_is_not_kept: IgnoresLimit, "limits::a_value_past_the_limit_fails_alone", "TooLarge";
    a_write_resent_after_a_cut: ResendsAdd, "faults::no_write_is_applied_twice", "writes to";
    a_cut_taken_for_corruption: HalfReplyIsCorruption, "faults::calls_outlast_a_cut_inside_any_reply", "half a reply";
    a_cut_write_taken_for_corruption: HalfSumIsCorruption, "faults::calls_outlast_a_cut_inside_any_reply", "half a sum";
    a_restart_that_goes_unnoticed: IgnoresRestart, "faults::a_store_that_came_back_empty_is_a_lasting_error", "hung";
}

#[test]
fn a_declared_deviation_is_asserted_and_not_skipped() {
    for (deviation, case) in [
        (
            Deviation::LenientIntegers,
            "counters::loosely_written_integers",
        ),
        (Deviation::WrappingAdd, "counters::overflow"),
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

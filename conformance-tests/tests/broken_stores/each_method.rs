//! Each kind of flaw is caught in every method that could have it.

use conformance_tests::{Outcome, Suite};

use crate::intercepted::Method::{self, *};
use crate::method_flaws::{Flaw, Window, fixture};
use crate::{SHORT_PATIENCE, failure, run};

pub fn suite(flaw: Flaw, method: Method) -> Suite {
    Suite::new("flawed", move || fixture(flaw, method))
}

fn outcome(flaw: Flaw, method: Method, case: &str, complaint: &str) -> Outcome {
    match complaint.contains("hung") {
        true => run(suite(flaw, method).with_patience(SHORT_PATIENCE), case),
        false => run(suite(flaw, method), case),
    }
}

/// The same store without the flaw must pass, or the failures would prove nothing.
fn assert_caught(flaw: Flaw, methods: &[Method], case: &str, complaint: &str) {
    assert_eq!(run(suite(Flaw::None, Set), case), Outcome::Passed);
    // Side by side, since each hang takes the whole patience.
    std::thread::scope(|scope| {
        for &method in methods {
            scope.spawn(move || {
                let how = failure(outcome(flaw, method, case, complaint), (flaw, method));
                assert!(how.contains(complaint), "{method:?}: {how}");
            });
        }
    });
}

const WRITES: [Method; 6] = [Set, MultiSet, CompareSet, Add, Append, Delete];
const OVERWRITES: [Method; 5] = [Set, MultiSet, CompareSet, Add, Append];
const OTHERS: [Method; 12] = [
    TryGet,
    Check,
    Wait,
    MultiGet,
    Count,
    List,
    CountPrefix,
    DeletePrefix,
    Push,
    Pop,
    TryPop,
    Len,
];

macro_rules! caught {
    ($($test:ident: $flaw:expr, $methods:expr, $case:literal, $complaint:literal;)+) => {
        $(#[test]
        fn $test() {
            assert_caught($flaw, &$methods, $case, $complaint);
        })+
    };
}

caught! {
    a_resent_write: Flaw::Resends, WRITES, "faults::a_write_whose_reply_is_lost_is_not_repeated", "applied twice";
    a_resent_push_or_pop: Flaw::Resends, [Push, Pop, TryPop], "faults::a_push_or_pop_whose_reply_is_lost_is_not_repeated", "applied twice";
    only_the_first_page: Flaw::StopsAtAPage, [List, Count, CountPrefix], "capabilities::listing_and_counting_go_past_10_000_keys", "got 10000";
    a_resent_prefix_deletion: Flaw::Resends, [DeletePrefix], "faults::a_prefix_deletion_whose_reply_is_lost_gives_no_wrong_number", "got 0";
    a_prefix_deletion_of_one_page: Flaw::StopsAtAPage, [DeletePrefix], "prefix_deletion::it_goes_past_10_000_keys", "got 10000";
    a_folded_prefix_in_a_deletion: Flaw::FoldsCase, [DeletePrefix], "prefix_deletion::the_prefix_is_taken_literally", "under \"A\"";
    a_folded_prefix_in_a_count: Flaw::FoldsCase, [CountPrefix], "capabilities::listing_is_sorted_and_literal", "count under \"A\"";
    a_value_cut_short: Flaw::CutsValuesShort, [Set, MultiSet, CompareSet, Append, TryGet, MultiGet, Push, Pop, TryPop], "limits::every_method_carries_a_large_value_whole", "8388608";
    a_slot_leaked_by_a_dropped_call: Flaw::LeaksSlotWhenDropped, [&WRITES[..], &OTHERS].concat(), "pools::dropped_calls_leave_nothing_taken", "hung";
    a_slot_held_by_a_call_that_is_not_polled: Flaw::HoldsSlotWhileNotPolled, [&WRITES[..], &OTHERS].concat(), "pools::calls_that_are_not_polled_hold_nothing_up", "hung";
    queue_names_folded_by_a_push_or_pop: Flaw::FoldsCase, [Push, Pop, TryPop, Len], "queues::queue_names_are_taken_literally", "of \"A\"";
    a_wake_up_lost_between_polls: Flaw::LooksThenSubscribes(Window::Yield), [Wait, MultiGet], "waits::a_write_between_any_two_polls_wakes", "hung";
    a_pops_wake_up_lost_between_polls: Flaw::LooksThenSubscribes(Window::Yield), [Pop], "queues::a_push_between_any_two_polls_wakes", "hung";
    a_key_missing_between_polls: Flaw::DeletesFirst(Window::Yield), OVERWRITES, "races::an_overwritten_key_is_never_missing", "was missing";
    a_key_missing_for_other_threads: Flaw::DeletesFirst(Window::Thread), OVERWRITES, "races::an_overwritten_key_is_never_missing", "was missing";
    a_wake_up_lost_to_another_thread: Flaw::LooksThenSubscribes(Window::Thread), [Wait, MultiGet], "races::a_write_wakes_a_wait_that_is_just_beginning", "hung";
    a_pops_wake_up_lost_to_another_thread: Flaw::LooksThenSubscribes(Window::Thread), [Pop], "races::a_push_wakes_a_pop_that_is_just_beginning", "hung";
    an_add_in_two_steps: Flaw::NotAtomic, [Add], "races::adds_are_atomic", "one sum";
    a_compare_set_in_two_steps: Flaw::NotAtomic, [CompareSet], "races::compare_sets_are_atomic", "one value";
    an_append_in_two_steps: Flaw::NotAtomic, [Append], "races::appends_are_atomic", "landed";
    a_deletion_in_two_steps: Flaw::NotAtomic, [Delete], "races::deletions_are_atomic", "less deletions";
    a_pop_in_two_steps: Flaw::NotAtomic, [Pop, TryPop], "races::pushes_and_pops_are_atomic", "one item";
    a_handle_that_starves_the_others: Flaw::StarvesOthers, [Add], "races::every_handle_gets_its_turn_on_a_contended_key", "add(\"n\") hung";
    an_item_lost_at_closing: Flaw::LosesItemAtClose, [Pop], "queues::closing_beside_a_waiting_pop_loses_no_item", "items delivered";
    an_applied_add_called_refused: Flaw::RefusesAfterApplying, [Add], "faults::an_add_that_was_applied_is_never_called_refused", "NotAnInteger";
    a_silent_connection_that_is_kept: Flaw::KeepsSilentConnection, [TryGet, Add], "faults::a_silent_connection_is_replaced", "hung";
    a_close_without_a_deadline: Flaw::CloseHangs, [Set], "faults::a_stalled_store_meets_every_deadline_and_recovers", "close() of an idle handle";
    a_close_that_waits_out_a_stall: Flaw::CloseHangs, [Set], "closing::closing_gives_up_on_a_stalled_store", "close() took";
    an_opening_without_a_deadline: Flaw::OpeningHangs, [Set], "faults::a_stalled_store_meets_every_deadline_and_recovers", "opening";
}

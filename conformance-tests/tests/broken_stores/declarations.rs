//! What a suite's declarations leave out, and that a wrong one is noticed.

use conformance_tests::{Case, Hook, Limit, Outcome, Suite};

use crate::flawed::Flaw;
use crate::{ALL, failure, run, suite};

const CONFIRMATION: &str = "declarations::no_case_that_is_left_out_can_run";

fn find(suite: &Suite, case: &str) -> Option<Case> {
    let name = format!("flawed::{case}");
    suite.cases().into_iter().find(|case| case.name() == name)
}

fn all_but(capability: &str) -> Vec<&'static str> {
    ALL.into_iter().filter(|name| *name != capability).collect()
}

#[test]
fn a_true_declaration_leaves_cases_out_and_is_confirmed() {
    for (undeclared, declared, case) in [
        (
            suite(Flaw::HidesQueues),
            suite(Flaw::HidesQueues).expecting(&all_but("Queues")),
            "prefixed::queues::items_come_out_in_order",
        ),
        (
            suite(Flaw::NoHooks),
            suite(Flaw::NoHooks).without_hooks(Hook::ALL),
            "faults::reads_and_waits_outlast_a_cut",
        ),
    ] {
        let outcome = find(&undeclared, case).unwrap().run();
        assert!(matches!(outcome, Outcome::Skipped(_)), "{outcome:?}");
        assert!(find(&declared, case).is_none(), "{case} is listed");
        let confirmation = find(&declared, CONFIRMATION).unwrap();
        assert_eq!(confirmation.run(), Outcome::Passed);
    }
}

#[test]
fn a_case_that_is_left_out_but_can_run_fails_the_suite() {
    let sound = || suite(Flaw::None);
    for (wrong, case) in [
        (
            sound().expecting(&all_but("Appending")),
            "appending_always_appends",
        ),
        (
            sound().without_hooks(&[Hook::CutConnections]),
            "reads_and_waits_outlast_a_cut",
        ),
        (
            sound().without_limits(&[Limit::ValueLen]),
            "a_value_past_the_limit_fails_alone",
        ),
        (
            suite(Flaw::NoHooks).networked().without_hooks(Hook::ALL),
            "must supply fault hooks",
        ),
    ] {
        let how = failure(find(&wrong, CONFIRMATION).unwrap().run(), case);
        assert!(how.contains(case), "{how}");
    }
}

#[test]
fn every_capability_of_the_store_must_be_expected() {
    let discovery = "capabilities::discovery_finds_what_is_expected";
    for capability in ALL {
        let lacking = suite(Flaw::None).expecting(&all_but(capability));
        let how = failure(run(lacking, discovery), capability);
        assert!(how.contains(capability), "{how}");
    }
}

#[test]
#[should_panic = "no group of cases is named \"fault\""]
fn a_mistyped_group_is_refused() {
    suite(Flaw::None).only_group("fault").cases();
}

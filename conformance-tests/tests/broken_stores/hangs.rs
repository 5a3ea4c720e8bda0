//! What the suite says of a case that hangs, and that a slow one is let be.

use conformance_tests::Outcome;

use crate::each_method::suite;
use crate::intercepted::Method;
use crate::method_flaws::Flaw;
use crate::{SHORT_PATIENCE, failure, run};

fn hang(method: Method, case: &str) -> String {
    let suite = suite(Flaw::BlocksTheThread, method).with_patience(SHORT_PATIENCE);
    failure(run(suite, case), method)
}

#[test]
fn a_call_that_blocks_its_thread_is_named_with_its_rule() {
    let how = hang(Method::Add, "counters::a_counter_is_decimal_text");
    let end = "in add(\"n\") (rule 3 of the contract: add keeps decimal text, over all of i64)";
    assert!(
        how.starts_with("it hung for ") && how.ends_with(end),
        "{how}"
    );
}

#[test]
fn long_keys_and_long_lists_are_shortened() {
    let how = hang(
        Method::Set,
        "limits::a_key_of_4_kib_and_a_value_of_1_mib_fit",
    );
    assert!(
        how.contains(&format!("set(\"{}...\")", "k".repeat(40))),
        "{how}"
    );
    let how = hang(Method::MultiGet, "values::keys_are_taken_literally");
    assert!(
        how.contains(r#"multi_get_for("", "/", "a" and 24 more)"#),
        "{how}"
    );
}

#[test]
fn a_case_may_outlast_the_patience_while_its_calls_end() {
    // Its 200 sets take 3 s at least.
    let suite = suite(Flaw::Slow, Method::Set).with_patience(SHORT_PATIENCE);
    let outcome = run(suite, "values::every_handle_sees_an_acknowledged_set");
    assert_eq!(outcome, Outcome::Passed);
}

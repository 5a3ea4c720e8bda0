//! Cargo gives tests no path to an example, so a test program carries it and runs itself.

#[path = "../../examples/rendezvous.rs"]
mod rendezvous;

use std::process::ExitCode;

pub const SWITCH: (&str, &str) = ("RANKSTORE_TEST_RUN_EXAMPLE", "1");

pub fn run_if_asked() -> Option<ExitCode> {
    std::env::var_os(SWITCH.0).map(|_| rendezvous::main())
}

pub fn assert_token_went_round(output: &[String], ranks: u32) {
    let stops: Vec<_> = (0..ranks).chain([0]).map(|rank| rank.to_string()).collect();
    let expected = format!("the token went round the ring: {}", stops.join(" -> "));
    assert!(output.contains(&expected), "{output:?}");
}

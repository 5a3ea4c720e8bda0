//! The `parameter_server` example, with real processes. This program carries it, and runs itself.

#[path = "../examples/parameter_server.rs"]
mod example;

use std::process::{Command, ExitCode};

use test_support::{Process, Tests};

const SWITCH: &str = "RANKSTORE_TEST_RUN_EXAMPLE";

fn main() -> ExitCode {
    if std::env::var_os(SWITCH).is_some() {
        example::main().unwrap();
        return ExitCode::SUCCESS;
    }
    let mut tests = Tests::default();
    tests.add("the_fit_converges_though_a_trainer_leaves", || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = Process::spawn(command.env(SWITCH, "1")).succeed();
        assert!(output[0].starts_with("round 9, 3 trainers"), "{output:?}");
        assert_eq!(
            output.last().unwrap(),
            "round 59, 2 trainers: y = 3.000 x -1.000"
        );
    });
    tests.main()
}

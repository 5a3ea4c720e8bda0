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
    tests.add("the_fit_converges_though_a_trainer_is_killed", || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = Process::spawn(command.env(SWITCH, "1")).succeed();
        let stages = [
            "round 19, 3 trainers",
            "trainer 2 is killed",
            "round 39, 2 trainers",
            "trainer 2 starts at round 40",
            "round 59, 3 trainers: y = 3.000 x -1.000",
        ];
        let mut lines = output.iter();
        for stage in stages {
            assert!(
                lines.any(|line| line.starts_with(stage)),
                "{stage}: {output:?}"
            );
        }
    });
    tests.main()
}

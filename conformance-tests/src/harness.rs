use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Outcome, Suite};

/// Runs the suites as the `main` of a test target with `harness = false`. It takes the usual
/// arguments of `cargo test`, and shows each skip with its reason.
pub fn main(suites: impl IntoIterator<Item = Suite>) -> ExitCode {
    let cases = suites.into_iter().flat_map(|suite| suite.cases());
    let trials = cases.map(|case| {
        Trial::ignorable_test(case.name().to_owned(), move || match case.run() {
            Outcome::Passed => Ok(Completion::Completed),
            Outcome::Skipped(reason) => Ok(Completion::ignored_with(reason)),
            Outcome::Failed(how) => Err(how.into()),
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

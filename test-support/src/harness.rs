use std::path::PathBuf;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{PATIENCE, Peer};

/// A list of tests. Unlike the standard harness, it can skip one at run time and give the reason.
#[derive(Debug, Default)]
pub struct Tests(Vec<Trial>);

impl Tests {
    /// Adds a test that needs no peer.
    pub fn add(&mut self, name: &str, test: impl FnOnce() + Send + 'static) {
        self.0.push(Trial::test(name, || {
            test();
            Ok(())
        }));
    }

    /// Adds a test, which is given the path of the peer's program.
    pub fn add_with(
        &mut self,
        name: &str,
        peer: Peer,
        test: impl FnOnce(PathBuf) + Send + 'static,
    ) {
        self.0.push(Trial::ignorable_test(name, move || {
            Ok(match peer.locate() {
                Ok(program) => {
                    test(program);
                    Completion::Completed
                }
                Err(reason) => Completion::ignored_with(reason),
            })
        }));
    }

    /// Runs them, as the `main` of a target with `harness = false`.
    pub fn main(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.0).exit_code()
    }
}

/// Runs a test's future on a new runtime, and fails the test if it hangs.
pub fn patiently<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bounded = runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await });
    bounded.expect("the test hung")
}

use std::fmt::Debug;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Trial};
use store_core::{ErrorKind, Registry, Result};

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

/// A registry with these backends.
pub fn registry(backends: &[fn(&mut Registry)]) -> Registry {
    let mut registry = Registry::new();
    backends.iter().for_each(|register| register(&mut registry));
    registry
}

/// Runs a test's future on a new runtime, and fails the test if it hangs.
pub fn patiently<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bounded = runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await });
    bounded.expect("the test hung")
}

/// Looks until `has_happened`, for what a server announces in no other way.
#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let started = Instant::now();
    while !has_happened() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Checks an error's kind, and that its text has `part`. Gives the text.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, part: &str) -> String {
    let error = outcome.expect_err("it should fail");
    let text = error.to_string();
    assert!(
        error.kind() == kind && text.contains(part),
        "{error:?} should be {kind:?}, with {part:?}"
    );
    text
}

/// Adds async tests, named by their paths, that take the path of the peer's program.
#[macro_export]
macro_rules! add_async {
    ($tests:ident, $peer:path: $($test:path),* $(,)?) => {
        $($tests.add_with(stringify!($test), $peer, |program| $crate::patiently($test(&program)));)*
    };
}

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use store_core::Result;

use crate::Fixture;
use crate::cases::{self, Body};
use crate::context::Context;
use crate::verdict::Stop;

/// A departure from the contract that a protocol forces on a backend. The suite then asserts the
/// deviant behaviour, and skips nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deviation {
    /// `add` skips leading white space, takes a `+` and leading zeros, and ignores whatever follows
    /// the digits, so `12abc` counts as 12.
    LenientIntegers,
    /// `add` wraps round at the ends of `i64`.
    WrappingAdd,
}

/// The whole contract, applied to one backend.
#[derive(Clone)]
pub struct Suite {
    name: String,
    fresh_store: Arc<dyn Fn() -> BoxFuture<'static, Result<Fixture>> + Send + Sync>,
    pub(crate) capabilities: Vec<String>,
    pub(crate) deviations: Vec<Deviation>,
    pub(crate) is_networked: bool,
    skip_reason: Option<String>,
    patience: Duration,
}

impl Suite {
    /// `fresh_store` is called for each case, and cases may run at the same time.
    pub fn new<F, Fut>(name: &str, fresh_store: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Fixture>> + Send + 'static,
    {
        Self {
            name: name.to_owned(),
            fresh_store: Arc::new(move || fresh_store().boxed()),
            capabilities: Vec::new(),
            deviations: Vec::new(),
            is_networked: false,
            skip_reason: None,
            patience: Duration::from_secs(120),
        }
    }

    /// The trait names of exactly the capabilities that the backend has. Discovery chooses the
    /// cases; this list makes sure that none is lost unnoticed.
    #[must_use]
    pub fn expecting(mut self, capabilities: &[&str]) -> Self {
        self.capabilities = capabilities.iter().map(|&name| name.to_owned()).collect();
        self
    }

    /// Declares a deviation.
    #[must_use]
    pub fn deviating(mut self, deviation: Deviation) -> Self {
        self.deviations.push(deviation);
        self
    }

    /// Makes a fixture without [`Faults`](crate::Faults) a failure instead of a skip.
    #[must_use]
    pub fn networked(mut self) -> Self {
        self.is_networked = true;
        self
    }

    /// Shows every case as skipped, for a backend whose server is not installed.
    #[must_use]
    pub fn skipped(mut self, reason: &str) -> Self {
        self.skip_reason = Some(reason.to_owned());
        self
    }

    /// How long a case may run before it counts as hung. The default is two minutes.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Every case: first on the store itself, then under a `PrefixStore`.
    pub fn cases(&self) -> Vec<Case> {
        let suite = Arc::new(self.clone());
        let mut all = Vec::new();
        for (variant, is_prefixed) in [("", false), ("prefixed::", true)] {
            all.extend(cases::all().map(|(name, body)| Case {
                name: format!("{}::{variant}{name}", self.name),
                suite: Arc::clone(&suite),
                body,
                is_prefixed,
            }));
        }
        all
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Suite({})", self.name)
    }
}

/// One rule of the contract, ready to run on one backend.
#[derive(Debug)]
pub struct Case {
    name: String,
    suite: Arc<Suite>,
    body: Body,
    is_prefixed: bool,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The backend keeps the rule.
    Passed,
    /// The rule does not apply, for this reason.
    Skipped(String),
    /// The backend breaks the rule, in this way.
    Failed(String),
}

impl Case {
    /// `suite::group::case`, or `suite::prefixed::group::case`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the case on a runtime of its own. It blocks the calling thread.
    pub fn run(&self) -> Outcome {
        if let Some(reason) = &self.suite.skip_reason {
            return Outcome::Skipped(reason.clone());
        }
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = match builder.worker_threads(2).enable_all().build() {
            Ok(runtime) => runtime,
            Err(cause) => return Outcome::Failed(format!("cannot start a runtime: {cause}")),
        };
        let (suite, body, is_prefixed) = (Arc::clone(&self.suite), self.body, self.is_prefixed);
        let (report, reported) = mpsc::channel();
        runtime.spawn(async move {
            let verdict = async {
                let fixture = (suite.fresh_store)().await?;
                Context::run(fixture, suite, is_prefixed, body).await
            };
            let _ = report.send(verdict.await);
        });
        // Timed from outside, because a broken backend may block the runtime and its timers.
        let patience = self.suite.patience;
        let outcome = match reported.recv_timeout(patience) {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Skipped(reason))) => Outcome::Skipped(reason),
            Ok(Err(Stop::Failed(how))) => Outcome::Failed(how),
            Err(mpsc::RecvTimeoutError::Timeout) => Outcome::Failed(format!(
                "a call that should end still hung after {patience:?}"
            )),
            Err(mpsc::RecvTimeoutError::Disconnected) => Outcome::Failed("it panicked".into()),
        };
        // Not waited for here: that is refused within a runtime, and endless if a thread is stuck.
        runtime.shutdown_background();
        outcome
    }
}

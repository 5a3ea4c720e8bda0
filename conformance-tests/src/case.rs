//! Running one case.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use futures_util::FutureExt;

use crate::Suite;
use crate::cases::{self, Body};
use crate::context::Context;
use crate::extension::ExtensionCase;
use crate::progress::Progress;
use crate::rule::Rule;
use crate::verdict::{Stop, Verdict};

/// How often a running case is looked at.
const TICK: Duration = Duration::from_millis(50);

/// One rule of the contract, ready to run on one backend.
pub struct Case {
    pub(crate) name: String,
    pub(crate) suite: Arc<Suite>,
    pub(crate) kind: Kind,
    pub(crate) is_prefixed: bool,
}

#[derive(Clone)]
pub(crate) enum Kind {
    BuiltIn(Rule, Body),
    Extension(ExtensionCase),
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

impl Suite {
    /// Every case: first on the store itself, then under a `PrefixStore`.
    pub fn cases(&self) -> Vec<Case> {
        let suite = Arc::new(self.clone());
        let mut all = Vec::new();
        let under_prefix = self.repeats_under_prefix.then_some(("prefixed::", true));
        for (variant, is_prefixed) in [("", false)].into_iter().chain(under_prefix) {
            let own =
                cases::all().map(|(name, rule, body)| (name.to_owned(), Kind::BuiltIn(rule, body)));
            let added = self.extension_cases.iter().map(|case| {
                let name = format!("{}::{}", case.trait_name, case.name);
                (name, Kind::Extension(case.clone()))
            });
            let chosen = own.chain(added).filter(|(name, _)| {
                (self.only_group).is_none_or(|group| name.split("::").next() == Some(group))
            });
            all.extend(chosen.map(|(name, kind)| Case {
                name: format!("{}::{variant}{name}", self.name),
                suite: Arc::clone(&suite),
                kind,
                is_prefixed,
            }));
        }
        all
    }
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
        let progress = Arc::new(Progress::new());
        let running = Self::verdict(
            Arc::clone(&self.suite),
            self.kind.clone(),
            self.is_prefixed,
            Arc::clone(&progress),
        );
        let (report, reported) = mpsc::channel();
        runtime.spawn(async move {
            let verdict = AssertUnwindSafe(running).catch_unwind().await;
            let _ = report.send(verdict.unwrap_or_else(|panic| Err(Stop::panicked(&*panic))));
        });
        // Watched from outside, because a broken backend may block the runtime and its timers.
        let verdict = loop {
            match reported.recv_timeout(TICK) {
                Ok(verdict) => break verdict,
                Err(RecvTimeoutError::Disconnected) => {
                    break Err(Stop::Failed("it panicked".into()));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(hang) = progress.hang(self.suite.patience) {
                break Err(Stop::Failed(hang));
            }
        };
        // Not waited for here: that is refused within a runtime, and endless if a thread is stuck.
        runtime.shutdown_background();
        match verdict {
            Ok(()) => Outcome::Passed,
            Err(Stop::Skipped(reason)) => Outcome::Skipped(reason),
            Err(Stop::Failed(how)) => Outcome::Failed(format!("{how} ({})", self.rule())),
        }
    }

    async fn verdict(
        suite: Arc<Suite>,
        kind: Kind,
        is_prefixed: bool,
        progress: Arc<Progress>,
    ) -> Verdict {
        let cx = Arc::new(Context::new(suite, is_prefixed, progress).await?);
        match kind {
            Kind::BuiltIn(_, body) => body(&cx).await?,
            Kind::Extension(case) => case.run(&cx).await?,
        }
        cx.close_all().await?;
        cx.empty_the_queues().await
    }

    fn rule(&self) -> String {
        match &self.kind {
            Kind::BuiltIn(rule, _) => rule.to_string(),
            Kind::Extension(case) => format!("the rule of {}: {}", case.trait_name, case.rule),
        }
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Case({})", self.name)
    }
}

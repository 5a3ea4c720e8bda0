//! Choosing a suite's cases, and running one.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use futures_util::FutureExt;

use crate::Suite;
use crate::cases::{self, BuiltInCase};
use crate::context::Context;
use crate::extension::ExtensionCase;
use crate::need::Need;
use crate::progress::Progress;
use crate::verdict::{Stop, Verdict};

/// How often a running case is looked at.
const TICK: Duration = Duration::from_millis(50);

/// One rule of the contract, ready to run on one backend.
pub struct Case {
    name: String,
    suite: Arc<Suite>,
    work: Work,
}

enum Work {
    Check {
        check: Check,
        is_prefixed: bool,
    },
    /// Runs the cases that the declarations rule out, each of which must end as skipped.
    ConfirmLeftOut(Vec<Case>),
}

#[derive(Clone)]
enum Check {
    BuiltIn(&'static BuiltInCase),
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
    /// The cases that apply to the backend: first on the store itself, then under a `PrefixStore`.
    ///
    /// A case is left out if it needs a capability that is not [expected](Self::expecting), or a
    /// [hook](Self::without_hooks) or a [limit](Self::without_limits) that is declared missing. One last case,
    /// `SUITE::declarations::no_case_that_is_left_out_can_run`, then tries them all, and fails unless each is
    /// skipped. So a wrong declaration loses no case unnoticed.
    ///
    /// # Panics
    ///
    /// If [`only_group`](Self::only_group) names no group.
    pub fn cases(&self) -> Vec<Case> {
        let (mut cases, left_out): (Vec<_>, Vec<_>) =
            self.every_case().into_iter().partition(Case::applies);
        if !left_out.is_empty() {
            cases.push(Case {
                name: format!(
                    "{}::declarations::no_case_that_is_left_out_can_run",
                    self.name
                ),
                suite: Arc::new(self.clone()),
                work: Work::ConfirmLeftOut(left_out),
            });
        }
        cases
    }

    /// As [`cases`](Self::cases), but a case that does not apply is listed too, and ends as skipped with its
    /// reason. This suits a report on a store that is not known beforehand.
    #[doc(hidden)]
    pub fn every_case(&self) -> Vec<Case> {
        let built_in = cases::all().map(Check::BuiltIn);
        let added = self.extension_cases.iter().cloned().map(Check::Extension);
        let mut checks = Vec::from_iter(built_in.chain(added));
        if let Some(group) = self.only_group {
            checks.retain(|check| check.name().split("::").next() == Some(group));
            assert!(!checks.is_empty(), "no group of cases is named {group:?}");
        }
        let suite = Arc::new(self.clone());
        let case = |check: &Check, is_prefixed| {
            let variant = if is_prefixed { "prefixed::" } else { "" };
            Case {
                name: format!("{}::{variant}{}", self.name, check.name()),
                suite: Arc::clone(&suite),
                work: Work::Check {
                    check: check.clone(),
                    is_prefixed,
                },
            }
        };
        let mut cases = Vec::from_iter(checks.iter().map(|check| case(check, false)));
        if self.repeats_under_prefix {
            let repeated = checks.iter().filter(|check| check.repeats_under_prefix());
            cases.extend(repeated.map(|check| case(check, true)));
        }
        cases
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
        match &self.work {
            Work::Check { check, is_prefixed } => check.run(&self.suite, *is_prefixed),
            Work::ConfirmLeftOut(cases) => confirm_left_out(cases),
        }
    }

    fn applies(&self) -> bool {
        match &self.work {
            Work::Check { check, is_prefixed } => check.applies(&self.suite, *is_prefixed),
            Work::ConfirmLeftOut(_) => true,
        }
    }
}

fn confirm_left_out(cases: &[Case]) -> Outcome {
    for case in cases {
        let ending = match case.run() {
            Outcome::Skipped(_) => continue,
            Outcome::Passed => "it runs and passes".to_owned(),
            Outcome::Failed(how) => format!("it runs and fails: {how}"),
        };
        let name = case.name();
        return Outcome::Failed(format!("the declarations leave out {name}, but {ending}"));
    }
    Outcome::Passed
}

impl Check {
    fn name(&self) -> String {
        match self {
            Self::BuiltIn(case) => case.name.to_owned(),
            Self::Extension(case) => format!("{}::{}", case.trait_name, case.name),
        }
    }

    fn repeats_under_prefix(&self) -> bool {
        !matches!(self, Self::BuiltIn(case) if case.needs.contains(&Need::NoPrefix))
    }

    fn applies(&self, suite: &Suite, is_prefixed: bool) -> bool {
        match self {
            Self::BuiltIn(case) => case
                .needs
                .iter()
                .all(|need| need.is_met(suite, is_prefixed)),
            Self::Extension(case) => suite.expected(is_prefixed).contains(case.trait_name),
        }
    }

    fn run(&self, suite: &Arc<Suite>, is_prefixed: bool) -> Outcome {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = match builder.worker_threads(2).enable_all().build() {
            Ok(runtime) => runtime,
            Err(cause) => return Outcome::Failed(format!("cannot start a runtime: {cause}")),
        };
        let progress = Arc::new(Progress::new());
        let running = (self.clone()).verdict(Arc::clone(suite), is_prefixed, Arc::clone(&progress));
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
            if let Some(hang) = progress.hang(suite.patience) {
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
        self,
        suite: Arc<Suite>,
        is_prefixed: bool,
        progress: Arc<Progress>,
    ) -> Verdict {
        let cx = Arc::new(Context::new(suite, is_prefixed, progress).await?);
        match self {
            Self::BuiltIn(case) => (case.body)(&cx).await?,
            Self::Extension(case) => case.run(&cx).await?,
        }
        cx.close_all().await?;
        cx.empty_the_queues().await
    }

    fn rule(&self) -> String {
        match self {
            Self::BuiltIn(case) => case.rule.to_string(),
            Self::Extension(case) => format!("the rule of {}: {}", case.trait_name, case.rule),
        }
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Case({})", self.name)
    }
}

//! What a case needs, and whether a suite's declarations allow it.

use crate::Suite;

/// A hook of [`Faults`](crate::Faults), for [`Suite::without_hooks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    /// [`cut_connections`](crate::Faults::cut_connections).
    CutConnections,
    /// [`stall`](crate::Faults::stall) and [`resume`](crate::Faults::resume).
    Stall,
    /// [`restart_empty`](crate::Faults::restart_empty).
    RestartEmpty,
    /// [`cut_replies_after`](crate::Faults::cut_replies_after).
    CutReplies,
    /// [`silence_connections`](crate::Faults::silence_connections).
    SilenceConnections,
}

impl Hook {
    /// Every hook, which is what a fixture without [`Faults`](crate::Faults) lacks.
    pub const ALL: &[Self] = &[
        Self::CutConnections,
        Self::Stall,
        Self::RestartEmpty,
        Self::CutReplies,
        Self::SilenceConnections,
    ];
}

/// One of a store's [`Limits`](store_core::Limits), for [`Suite::without_limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// `max_key_len`.
    KeyLen,
    /// `max_value_len`.
    ValueLen,
    /// `max_keys_per_call`.
    KeysPerCall,
}

/// Something without which a case cannot run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    KeyCounting,
    KeyDeletion,
    KeyListing,
    CountingOrListing,
    Appending,
    Queues,
    PrefixDeletion,
    Leasing,
    CutConnections,
    Stall,
    RestartEmpty,
    CutReplies,
    SilenceConnections,
    KeyLimit,
    ValueLimit,
    BatchLimit,
    /// The case is slow, and a prefix has no part in what it tests.
    NoPrefix,
}

impl Need {
    /// Whether the need is met, as far as `suite` declares.
    pub(crate) fn is_met(self, suite: &Suite, is_prefixed: bool) -> bool {
        let expects = |name| suite.expected(is_prefixed).contains(name);
        let has_hook = |hook| !suite.missing_hooks.contains(&hook);
        let has_limit = |limit| !suite.missing_limits.contains(&limit);
        match self {
            Self::KeyCounting => expects("KeyCounting"),
            Self::KeyDeletion => expects("KeyDeletion"),
            Self::KeyListing => expects("KeyListing"),
            Self::CountingOrListing => expects("KeyCounting") || expects("KeyListing"),
            Self::Appending => expects("Appending"),
            Self::Queues => expects("Queues"),
            Self::PrefixDeletion => expects("PrefixDeletion"),
            Self::Leasing => expects("Leasing"),
            Self::CutConnections => has_hook(Hook::CutConnections),
            Self::Stall => has_hook(Hook::Stall),
            Self::RestartEmpty => has_hook(Hook::RestartEmpty),
            Self::CutReplies => has_hook(Hook::CutReplies),
            Self::SilenceConnections => has_hook(Hook::SilenceConnections),
            Self::KeyLimit => has_limit(Limit::KeyLen),
            Self::ValueLimit => has_limit(Limit::ValueLen),
            Self::BatchLimit => has_limit(Limit::KeysPerCall),
            Self::NoPrefix => !is_prefixed,
        }
    }
}

//! Elects one process to work for all.
//!
//! The leader's id is a field of a [`Record`](super::Record). The others watch only the leader's signs of
//! life. Once those stop, each tries to write its own id there, and the `compare_set` lets one win. An old
//! leader may go on for a moment, so each of a leader's decisions must be a `compare_set` too.

use super::Observer;

/// Where one process stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Election<'a> {
    /// This process is the leader.
    Won,
    /// Another is the leader, and is not known to be dead. This process must keep looking at its signs.
    Follow(&'a str),
    /// There is no leader, or a silent one. This process should stand.
    Open,
}

impl<'a> Election<'a> {
    /// `leader` is as the record has it.
    pub(crate) fn of(leader: Option<&'a str>, own_id: &str, observer: &Observer) -> Self {
        match leader {
            Some(leader) if leader == own_id => Self::Won,
            Some(leader) if !observer.is_silent(leader) => Self::Follow(leader),
            _ => Self::Open,
        }
    }
}

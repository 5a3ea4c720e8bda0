//! What a membership leaves to its owner.

use std::time::Duration;

use super::agreement::Outcome;

/// What messages call things.
#[derive(Clone, Copy, Debug)]
pub struct Nouns {
    /// One member, before its rank.
    pub member: &'static str,
    /// The membership, as the subject of a sentence.
    pub whole: &'static str,
}

/// How a membership stands, when its watcher asks whether to close it.
#[derive(Clone, Copy, Debug)]
pub struct Tally<'a> {
    /// The size of the latest generation, or 0.
    pub size: u32,
    /// How many members of that generation have finished.
    pub finished: u32,
    /// Why it ended, if it has.
    pub cause: Option<&'a str>,
    /// Whether the living members who have not finished are too few for another generation.
    pub are_too_few: bool,
    /// Whether the latest generation is that of a run that died, none of whose members is left.
    pub is_of_a_dead_run: bool,
}

/// The rules that differ from one kind of membership to another. All members must have the same.
pub trait Policy: Send + Sync + 'static {
    /// What messages call things.
    fn nouns(&self) -> Nouns;

    /// What a message about a join calls the members of the membership `name`.
    fn members_of(&self, name: &str) -> String;

    /// For how long a member that has read the record takes its generation to be running. The next generation
    /// may have to wait for as long.
    fn record_validity(&self) -> Duration;

    /// Whether a silent member ends its generation now, given whether the others `are_enough` for the next.
    fn ends_on_silence(&self, are_enough: bool) -> bool;

    /// `Some` if members stop their work whenever another may have their rank, as far as they can tell. A
    /// generation then also waits for a member that was written off and is back, and the record lists the members
    /// outside it, each until it has been silent for this long.
    fn memory_of_outsiders(&self) -> Option<Duration>;

    /// Whether members may differ in their greatest size. The greatest of those counts then.
    fn takes_any_max(&self) -> bool;

    /// The outcome with which to close the membership now, if any. It must do no I/O.
    fn conclude(&self, tally: &Tally<'_>) -> Option<Outcome>;

    /// Whether the membership is closed at its end, which deletes all its keys. Otherwise the last member to
    /// leave a generation deletes that generation's store.
    fn is_closed_at_the_end(&self) -> bool;

    /// Whether a membership that has succeeded may be run again under its name.
    fn is_repeatable(&self) -> bool;

    /// Is told of each ending that this member sees while the membership is open.
    fn on_ending(&self, generation: u64, cause: &str);

    /// Is told who is silent in a generation that runs on, and with `None` that nobody is any longer.
    fn on_silence(&self, generation: u64, cause: Option<&str>);
}

/// The policy of a plain [`Membership`](super::Membership), which is never closed.
pub(super) struct Open;

impl Policy for Open {
    fn nouns(&self) -> Nouns {
        Nouns {
            member: "rank",
            whole: "the membership",
        }
    }

    fn members_of(&self, name: &str) -> String {
        format!("members of {name:?}")
    }

    fn record_validity(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn ends_on_silence(&self, _: bool) -> bool {
        true
    }

    fn memory_of_outsiders(&self) -> Option<Duration> {
        None
    }

    fn takes_any_max(&self) -> bool {
        false
    }

    fn conclude(&self, _: &Tally<'_>) -> Option<Outcome> {
        None
    }

    fn is_closed_at_the_end(&self) -> bool {
        false
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn on_ending(&self, _: u64, _: &str) {}

    fn on_silence(&self, _: u64, _: Option<&str>) {}
}

//! What a membership leaves to its owner.

use std::time::Duration;

use serde_json::Value;

use super::agreement::{Loss, Outcome};

/// What messages call things.
#[derive(Clone, Copy, Debug)]
pub struct Nouns {
    /// One member, before its rank.
    pub member: &'static str,
    /// The membership, as the subject of a sentence.
    pub whole: &'static str,
}

/// What the record says of the latest generation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stage<'a> {
    /// It grows when a membership that was closed is used again.
    pub run: u64,
    /// The generation's number, or 0.
    pub generation: u64,
    /// Its size.
    pub size: u32,
    /// Why it ended, if it has.
    pub ending: Option<&'a str>,
    /// For how long one of its members has been silent at least, if one is or was at its end.
    pub silence: Option<Duration>,
    /// Whom it has lost.
    pub loss: Option<&'a Loss>,
    /// How the membership was closed, if it was.
    pub outcome: Option<&'a Outcome>,
}

/// What one member has told the policy.
#[derive(Clone, Copy, Debug)]
pub struct Statement<'a> {
    /// Its rank in the latest generation, if it has one there.
    pub rank: Option<u32>,
    /// Its label.
    pub label: &'a str,
    /// What it says.
    pub says: &'a Value,
}

/// All that the watcher knows, when it asks the policy what to do.
#[derive(Clone, Debug, Default)]
pub struct Tally<'a> {
    /// What the record says.
    pub stage: Stage<'a>,
    /// How many members of the latest generation have finished.
    pub finished: u32,
    /// Of its members, and of the others who have answered.
    pub statements: Vec<Statement<'a>>,
    /// The labels of those who have answered the round, and are not barred.
    pub waiting: Vec<&'a str>,
    /// Whether the generation is below the greatest size, and none of it has finished or is silent.
    pub has_room: bool,
    /// The label of a member of it who is barred, if enough others are there.
    pub barred: Option<&'a str>,
    /// Whether all its living members have answered, or have had their time. Nothing forms before that.
    pub have_all_answered: bool,
    /// Whether the round is so old that whoever had died before it began has been found silent.
    pub are_losses_known: bool,
    /// Whether the living members who have not finished are too few for another generation.
    pub are_too_few: bool,
    /// Whether the members, seated or not, have more than one label among them.
    pub has_several_labels: bool,
    /// Whether the watcher itself is in the generation.
    pub is_watcher_seated: bool,
    /// Whether the generation is that of a run that died, none of whose members is left.
    pub is_of_a_dead_run: bool,
}

/// What a policy makes of a [`Tally`].
#[derive(Clone, Debug, Default)]
pub struct Review {
    /// What it remembers from now on.
    pub state: Value,
    /// The cause for which the running generation ends now.
    pub ending: Option<String>,
    /// The outcome with which the membership is closed now.
    pub outcome: Option<Outcome>,
    /// The labels of members who are seated only to reach the least size, in this order.
    pub last_resort: Vec<String>,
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

    /// The policy's `state` for a record that any member is about to write. A second call must change nothing.
    fn follow(&self, state: &Value, stage: &Stage<'_>) -> Value;

    /// What to do now. It must do no I/O, and must give the same `state` while nothing happens.
    fn review(&self, state: &Value, tally: &Tally<'_>) -> Review;

    /// Whether the membership is closed at its end, which deletes all its keys. Otherwise the last member to
    /// leave a generation deletes that generation's store.
    fn is_closed_at_the_end(&self) -> bool;

    /// Whether a membership that has succeeded may be run again under its name.
    fn is_repeatable(&self) -> bool;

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

    fn follow(&self, _: &Value, _: &Stage<'_>) -> Value {
        Value::Null
    }

    fn review(&self, _: &Value, _: &Tally<'_>) -> Review {
        Review::default()
    }

    fn is_closed_at_the_end(&self) -> bool {
        false
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn on_silence(&self, _: u64, _: Option<&str>) {}
}

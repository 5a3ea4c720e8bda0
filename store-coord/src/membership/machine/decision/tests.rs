//! The watcher's decision, as a table.

use std::time::Duration;

use store_core::StoreInfo;

use super::*;
use crate::membership::answers::{Answer, Entry};

/// A situation in words. The membership has the sizes 2 to 3 and a `ttl` of 3 s, and its round began at 0 s.
///
/// | Word | Means |
/// |---|---|
/// | `seats=a,b,?` | The latest generation. The store has lost a seat `?`, since 0 s. |
/// | `ended` | That generation has ended. |
/// | `lost=1` | It has ended, and lost this rank. |
/// | `join=a,b`, `old=a` | These have answered this round, or an earlier one. |
/// | `finished=a`, `withdrawn=a`, `silent=a` | These have said so, or give no sign of life. |
/// | `died=a` | Another member has said so of these: after `old`, and before `join`. |
/// | `restored` | The store lost writes at 0 s. |
/// | `at=0.3` | The time, in seconds. |
///
/// It gives the reason, with the seconds of a delay, the cause of an ending or the labels of a new list.
fn decided(situation: &str) -> String {
    let word = |name: &str| {
        let mut words = situation
            .split(' ')
            .map(|word| word.split_once('=').unwrap_or((word, "")));
        words.find_map(|(found, value)| (found == name).then_some(value))
    };
    let list = |name| Vec::from_iter(word(name).into_iter().flat_map(|list| list.split(',')));
    let (start, mut settings) = (
        Instant::now(),
        Settings::new("set", (2, 3), "a".into(), StoreInfo::new("test://")),
    );
    settings.ttl = Duration::from_secs(3);

    let seats = Vec::from_iter(
        list("seats")
            .iter()
            .map(|id| (*id != "?").then(|| Seat::new(id, id))),
    );
    let mut agreement = Agreement::new(0, settings.terms(), "first");
    agreement.formed = (!seats.is_empty()).then(|| Formed {
        number: 1,
        list: "list".into(),
        size: seats.len() as u32,
        tag: String::new(),
    });
    if word("ended").or(word("lost")).is_some() {
        let lost = list("lost").into_iter().map(|rank| rank.parse().unwrap());
        agreement.end("earlier".into(), lost, "second");
    }
    let join = |round: &str, member: &str| {
        Message::Join(Answer {
            round: round.into(),
            label: member.into(),
            ..Answer::default()
        })
    };
    let messages = (list("old")
        .into_iter()
        .map(|member| (member, join("old", member))))
    .chain(
        list("died")
            .into_iter()
            .map(|member| (member, Message::Died)),
    )
    .chain(
        list("join")
            .into_iter()
            .map(|member| (member, join(&agreement.round, member))),
    )
    .chain(
        list("finished")
            .into_iter()
            .map(|member| (member, Message::Finished(Default::default()))),
    )
    .chain(
        list("withdrawn")
            .into_iter()
            .map(|member| (member, Message::Withdrawn)),
    );
    let mut answers = Answers::default();
    for (number, (member, message)) in (1..).zip(messages) {
        let member = member.into();
        answers.insert(number, Entry { member, message });
    }

    let Decision {
        next,
        reason,
        list: formed,
        ..
    } = decide(&Facts {
        now: start + Duration::from_secs_f64(word("at").map_or(0.0, |at| at.parse().unwrap())),
        settings: &settings,
        own_id: "a",
        fresh: "fresh",
        agreement: &agreement,
        seats: &seats,
        answers: &answers,
        is_silent: &|member| list("silent").contains(&member),
        is_fading: &|member| list("silent").contains(&member),
        is_forgotten: &|_| false,
        is_long_in_touch: true,
        round_began: start,
        most_answers: (list("join").len(), start),
        incomplete_since: seats.contains(&None).then_some(start),
        last_loss: word("restored").map(|_| start),
    });
    // Answers to a round must not outlast the generation, or the lack of one, that they were meant for.
    assert_eq!(
        next.round != agreement.round,
        next.running() != agreement.running(),
        "{situation}"
    );
    match reason {
        Reason::Delayed(delay, Some(until)) => format!("{delay:?} until {:?}", until - start),
        Reason::Ended => format!("Ended: {}", next.ending.unwrap().cause),
        Reason::Formed => {
            let labels = Vec::from_iter(formed.iter().map(|seat| &*seat.label));
            format!("Formed {}: {}", next.number(), labels.join(" "))
        }
        reason => format!("{reason:?}, and {} wait", next.waiting),
    }
}

fn check(table: &[(&str, &str)]) {
    for (situation, expected) in table {
        assert_eq!(decided(situation), *expected, "{situation}");
    }
}

#[test]
#[rustfmt::skip]
fn a_first_generation_forms_when_it_is_full_or_has_settled() {
    check(&[
        ("join=a at=100",                    "TooFew, and 1 wait"),
        ("join=a old=b at=100",              "TooFew, and 1 wait"),
        ("join=a,b silent=b at=100",         "TooFew, and 1 wait"),
        ("join=a,b withdrawn=b at=100",      "TooFew, and 1 wait"),
        ("join=b,a",                         "Settle until 5s"),
        ("join=b,a at=5",                    "Formed 1: a b"),
        ("join=b,a old=c at=5",              "Rejoin until 90s"),
        ("join=c,b,a",                       "Formed 1: a b c"),
        ("join=d,c,b,a",                     "Formed 1: b c d"),
        ("join=c,b,a restored",              "Restoration until 6s"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_generation_ends_with_the_names_of_those_it_has_lost() {
    check(&[
        ("seats=a,b,c",                      "Running, and 0 wait"),
        ("seats=a,b join=c,d",               "Running, and 2 wait"),
        ("seats=a,b,c finished=b silent=b",  "Running, and 0 wait"),
        ("seats=a,?,c at=5",                 "Running, and 0 wait"),
        ("seats=a,?,c at=6",                 "Ended: rank 1 (unknown) has been silent for 3s"),
        ("seats=a,b,c silent=b",             "Ended: rank 1 (b) has been silent for 3s"),
        ("seats=a,b,c silent=b,c",           "Ended: rank 1 (b) and rank 2 (c) have been silent for 3s"),
        ("seats=a,b,c died=b",               "Ended: rank 1 (b) has died"),
        ("seats=a,b,c died=b silent=b,c",    "Ended: rank 2 (c) has been silent for 3s; rank 1 (b) has died"),
        ("seats=a,b,c died=b finished=b",    "Running, and 0 wait"),
        ("seats=a,b,c died=stranger",        "Running, and 0 wait"),
        ("seats=a,b,c withdrawn=c silent=c", "Ended: rank 2 (c) left"),
        ("seats=a,b,c join=b",               "Ended: rank 1 (b) joined again"),
        ("seats=a,b finished=a,b",           "Ended: all its members have left"),
        ("seats=a,b,c ended silent=c",       "Ended: earlier; rank 2 (c) has been silent for 3s"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_next_generation_waits_for_the_living_and_keeps_their_ranks() {
    check(&[
        ("seats=c,b,a ended join=a,b,c",                   "Formed 2: c b a"),
        ("seats=a,b,c ended join=a,b,d at=89",             "Rejoin until 90s"),
        ("seats=a,b,c ended join=a,b,d at=90",             "Formed 2: a b d"),
        ("seats=a,b,c lost=1 silent=b join=d,c,a",         "Fence until 250ms"),
        ("seats=a,b,c lost=1 silent=b join=d,c,a at=0.25", "Formed 2: a d c"),
        ("seats=a,b,c lost=1 old=b died=b join=c,a at=1",  "Formed 2: a c"),
        ("seats=a,b,c lost=1 died=b join=a,b,c",           "Formed 2: a b c"),
        ("seats=a,b,c lost=0 silent=a join=c,b at=0.25",   "Formed 2: b c"),
        ("seats=a,b,c lost=1,2 silent=b,c join=a at=100",  "TooFew, and 1 wait"),
    ]);
}

//! Who gets which rank.

/// One who has answered the round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Candidate<'a> {
    pub(super) member: &'a str,
    pub(super) label: &'a str,
    /// The rank that it insists on, or else the one that it had in the last generation.
    pub(super) claim: Option<u32>,
    pub(super) is_fixed: bool,
    pub(super) order: u32,
}

/// The `candidates` that may be seated, and whether some of those are of `last_resort`, which only fill up to `min`.
pub(super) fn choose<'a>(
    candidates: &[Candidate<'a>],
    last_resort: &[String],
    min: u32,
) -> (Vec<Candidate<'a>>, bool) {
    let place = |one: &Candidate<'_>| last_resort.iter().position(|label| label == one.label);
    let (mut chosen, mut rest): (Vec<_>, Vec<_>) = candidates
        .iter()
        .copied()
        .partition(|one| place(one).is_none());
    rest.sort_by_key(|one| (place(one), one.claim.is_none()));
    rest.truncate((min as usize).saturating_sub(chosen.len()));
    let needs_last_resort = !rest.is_empty();
    chosen.append(&mut rest);
    (chosen, needs_last_resort)
}

/// The list for up to `max` of the `candidates`, who are in the order in which they came. The last generation
/// had the size `before`.
pub(super) fn rank<'a>(
    candidates: &[Candidate<'a>],
    max: u32,
    before: usize,
) -> Vec<Candidate<'a>> {
    let claimed = candidates
        .iter()
        .filter_map(|candidate| candidate.claim)
        .filter(|rank| *rank < max);
    let mut seats = vec![None; claimed.max().map_or(0, |highest| highest as usize + 1)];
    let mut newcomers = Vec::new();
    let (fixed, others): (Vec<_>, Vec<_>) = candidates
        .iter()
        .copied()
        .partition(|candidate| candidate.is_fixed);
    for candidate in fixed.into_iter().chain(others) {
        match candidate
            .claim
            .and_then(|rank| seats.get_mut(rank as usize))
        {
            Some(seat @ None) => *seat = Some(candidate),
            // It is the spare for that rank.
            _ if candidate.is_fixed => {}
            _ => newcomers.push(candidate),
        }
    }
    newcomers.sort_by_key(|newcomer| newcomer.order);
    newcomers.truncate(max as usize - seats.iter().flatten().count());
    newcomers.sort_by(|a, b| {
        (a.order.cmp(&b.order)).then_with(|| alphanumeric_sort::compare_str(a.label, b.label))
    });
    let mut newcomers = newcomers.into_iter();
    let mut list = Vec::from_iter(
        seats
            .into_iter()
            .filter_map(|seat| seat.or_else(|| newcomers.next())),
    );
    list.extend(newcomers);
    // A spare takes the rank that is free, whatever its order. Only a list that grows is put in order again.
    if list.len() > before {
        list.sort_by_key(|seated| seated.order);
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A candidate is its label, with `=RANK` for a survivor and `!RANK` for a fixed rank. `@ORDER` may follow.
    fn parse(candidates: &str) -> Vec<Candidate<'_>> {
        let candidates = candidates.split(' ').map(|text| {
            let (text, order) = text.split_once('@').unwrap_or((text, "0"));
            let (label, claim) = text.split_once(['=', '!']).unwrap_or((text, ""));
            Candidate {
                member: label,
                label,
                claim: claim.parse().ok(),
                is_fixed: text.contains('!'),
                order: order.parse().unwrap(),
            }
        });
        candidates.collect()
    }

    fn labels(list: &[Candidate<'_>]) -> String {
        Vec::from_iter(list.iter().map(|candidate| candidate.label)).join(" ")
    }

    fn ranked(candidates: &str, max: u32, before: usize) -> String {
        labels(&rank(&parse(candidates), max, before))
    }

    #[test]
    fn ranks_follow_labels_claims_and_arrival() {
        for (candidates, max, list) in [
            ("n10 n2 n1", 3, "n1 n2 n10"),
            ("z y x", 2, "y z"),
            ("spare later c=2 a=0", 3, "a spare c"),
            ("d=3 a=0 c=2", 4, "a c d"),
            ("e=4 spare a=0 c=2", 5, "a spare c e"),
            ("new b=1 a=0", 4, "a b new"),
            ("a!1 twin!1 b!0", 2, "b a"),
            ("a=7 b=0", 2, "b a"),
        ] {
            assert_eq!(ranked(candidates, max, 0), list, "{candidates}");
        }
    }

    #[test]
    fn those_of_last_resort_only_fill_up_to_the_minimum() {
        let last_resort = ["z".to_owned(), "y".to_owned()];
        for (candidates, min, expected) in [
            ("a y=1 b", 2, "a b"),
            ("a y=1 z", 2, "a z"),
            ("a y=1 z", 3, "a z y"),
            ("y=0", 2, "y"),
        ] {
            let (chosen, needs_last_resort) = choose(&parse(candidates), &last_resort, min);
            assert_eq!(labels(&chosen), expected);
            assert_eq!(needs_last_resort, expected.contains(['y', 'z']));
        }
    }

    #[test]
    fn orders_come_before_labels_and_move_no_survivor_for_a_spare() {
        for (candidates, max, before, list) in [
            ("a@2 c@0 b@1", 3, 0, "c b a"),
            ("d@1 c@1 z@0", 3, 0, "z c d"),
            ("a@2 b@1 c@0", 2, 0, "c b"),
            ("a=0@0 c=2@2 spare@3", 3, 3, "a spare c"),
            ("b=0@1 late@0", 2, 1, "late b"),
        ] {
            assert_eq!(ranked(candidates, max, before), list, "{candidates}");
        }
    }
}

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

/// A set of numbers, stored as pairs of a first and one past a last. `RangeSet`'s own serde support
/// panics on a pair that is empty.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub(crate) struct Ranges(pub(crate) RangeSet<u64>);

impl Ranges {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The numbers from 1 to `last` that are not in it.
    pub(crate) fn missing_up_to(&self, last: u64) -> impl Iterator<Item = u64> + use<> {
        let gaps = Vec::from_iter(self.0.gaps(&(1..last.saturating_add(1))));
        gaps.into_iter().flatten()
    }
}

impl From<Vec<(u64, u64)>> for Ranges {
    fn from(pairs: Vec<(u64, u64)>) -> Self {
        let ranges = pairs.into_iter().map(|(start, end)| start..end);
        Self(ranges.filter(|range| !Range::is_empty(range)).collect())
    }
}

impl From<Ranges> for Vec<(u64, u64)> {
    fn from(ranges: Ranges) -> Self {
        ranges
            .0
            .into_iter()
            .map(|range| (range.start, range.end))
            .collect()
    }
}

impl FromIterator<u64> for Ranges {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        Vec::from_iter(
            numbers
                .into_iter()
                .map(|number| (number, number.saturating_add(1))),
        )
        .into()
    }
}

use std::ops::Range;

/// Items in the order in which they are handed out, each at one position of the run's cursor.
#[derive(Debug)]
pub(super) struct Sequence {
    /// Each range of items, with the position of its first.
    ranges: Vec<(u64, Range<u64>)>,
    /// One past the last position, or 0 if it is empty.
    pub(super) end: u64,
}

impl Sequence {
    pub(super) fn new(first: u64, items: impl Iterator<Item = Range<u64>>) -> Self {
        let (mut ranges, mut end) = (Vec::new(), 0);
        for range in items {
            let position = first.max(end);
            end = position.saturating_add(range.end - range.start);
            ranges.push((position, range));
        }
        Self { ranges, end }
    }

    /// The items at those of `positions` that it has.
    pub(super) fn at(&self, positions: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = positions;
        let index = self.ranges.partition_point(|(first, _)| *first <= start);
        self.ranges[index.saturating_sub(1)..]
            .iter()
            .take_while(move |(first, _)| *first < end)
            .map(move |(first, range)| {
                let item = |position: u64| range.start.saturating_add(position - first);
                item(start.max(*first))..item(end).min(range.end)
            })
            .filter(|range| !range.is_empty())
    }
}

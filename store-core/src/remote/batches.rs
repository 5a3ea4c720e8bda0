use std::ops::Range;

use crate::Result;

/// Splits a long call, given the size of each item, into requests of at most `max_items` and
/// `max_bytes`. A larger item goes alone.
///
/// ```
/// let requests = store_core::backend::batches([1, 1, 1, 9, 1], 2, 5);
/// assert_eq!(requests, [0..2, 2..3, 3..4, 4..5]);
/// ```
pub fn batches(
    sizes: impl IntoIterator<Item = usize>,
    max_items: usize,
    max_bytes: usize,
) -> Vec<Range<usize>> {
    let (mut batches, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (index, size) in sizes.into_iter().enumerate() {
        bytes += size;
        match batches.last_mut() {
            Some(batch) if batch.len() < max_items && bytes <= max_bytes => batch.end += 1,
            _ => {
                batches.push(index..index + 1);
                bytes = size;
            }
        }
    }
    batches
}

/// The outcome of a write that took so many requests. If one of several fails, others may be applied.
pub fn written_in_parts<T>(requests: usize, outcome: Result<T>) -> Result<()> {
    match outcome {
        Err(error) if requests > 1 => Err(error.with_unknown_outcome()),
        outcome => outcome.map(drop),
    }
}

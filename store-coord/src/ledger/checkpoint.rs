use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// Which items of a [`Ledger`](super::Ledger) are finished. Save it with serde, beside the model.
///
/// Its size grows with the number of gaps among the finished items, not with the items. As JSON:
///
/// ```
/// let text = r#"{"version":1,"items":10,"watermark":2,"finished":[[3,6]]}"#;
/// let checkpoint: store_coord::Checkpoint = serde_json::from_str(text).unwrap();
/// assert_eq!(Vec::from_iter(checkpoint.unfinished()), [2..3, 6..10]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct Checkpoint {
    pub(super) items: u64,
    pub(super) finished: RangeSet<u64>,
}

impl Checkpoint {
    /// The number of items, finished or not.
    pub fn items(&self) -> u64 {
        self.items
    }

    /// All items below this one are finished.
    pub fn watermark(&self) -> u64 {
        self.finished.get(&0).map_or(0, |range| range.end)
    }

    /// The items that a resumed ledger hands out, in order.
    pub fn unfinished(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        Vec::from_iter(self.finished.gaps(&(0..self.items))).into_iter()
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: Version,
    items: u64,
    watermark: u64,
    /// Above the watermark, each from its first item to one past its last.
    finished: Vec<(u64, u64)>,
}

/// The version is checked as it is read, so that a newer format is named as such, whatever its fields.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "u32")]
struct Version(u32);

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            VERSION => Ok(Self(version)),
            _ => Err(format!(
                "the checkpoint has version {version}, and this rankstore knows only version {VERSION}"
            )),
        }
    }
}

impl From<Checkpoint> for Saved {
    fn from(checkpoint: Checkpoint) -> Self {
        let above = checkpoint.finished.iter().filter(|range| range.start > 0);
        Self {
            version: Version(VERSION),
            items: checkpoint.items,
            watermark: checkpoint.watermark(),
            finished: above.map(|range| (range.start, range.end)).collect(),
        }
    }
}

impl TryFrom<Saved> for Checkpoint {
    type Error = String;

    fn try_from(
        Saved {
            items,
            watermark,
            finished,
            ..
        }: Saved,
    ) -> Result<Self, String> {
        let mut all = RangeSet::new();
        for (start, end) in [(0, watermark)].into_iter().chain(finished) {
            if start > end || end > items {
                return Err(format!(
                    "the checkpoint's items {start}..{end} are not within 0..{items}"
                ));
            }
            all.extend((start < end).then_some(start..end));
        }
        Ok(Self {
            items,
            finished: all,
        })
    }
}

//! A set of keys with a *slot* for each rank, and the report of which ranks have not filled theirs.
//!
//! Looking at every slot takes as many keys as there are ranks, so one elected rank does it and the
//! others read its report. A rank that comes after a report bumps a version, which calls for a new one.

use std::ops::Range;
use std::time::Duration;

use store_core::backend::borrowed;
use store_core::{Result, Store, StoreExt};

use super::rank::Rank;
use crate::chunked;
use crate::encoding::{from_json, to_json};
use crate::keys::{first_wins, read_json, remove};
use crate::parts::compute_once;
use crate::ranges::Ranges;

/// Slots are handled in blocks of this many, so that ranks that never come cost next to nothing.
const BLOCK: u32 = 4096;

pub(super) struct Rendezvous<'a> {
    pub(super) rank: &'a Rank,
    /// What its keys start with.
    pub(super) key_prefix: String,
    pub(super) world_size: u32,
    /// Whether any number of ranks may be absent. The ranks that come then mark their blocks, except block 0.
    pub(super) is_join: bool,
}

impl Rendezvous<'_> {
    fn store(&self) -> &dyn Store {
        &*self.rank.store
    }

    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.key_prefix)
    }

    pub(super) fn own_slot(&self) -> String {
        self.key(self.rank.member.rank)
    }

    pub(super) fn slots(&self, ranks: Range<u32>) -> Vec<String> {
        ranks.map(|rank| self.key(rank)).collect()
    }

    /// The rendezvous for one call of the group that formed at this one.
    pub(super) fn of_call(&self, number: u64) -> Self {
        Self {
            key_prefix: self.key(format_args!("r{number}/")),
            is_join: false,
            ..*self
        }
    }

    fn blocks(&self) -> Vec<Range<u32>> {
        let firsts = (0..self.world_size).step_by(BLOCK as usize);
        Vec::from_iter(firsts.map(|first| first..self.world_size.min(first + BLOCK)))
    }

    fn mark(&self, rank: u32) -> Option<String> {
        (self.is_join && rank >= BLOCK).then(|| self.key(format_args!("block/{}", rank / BLOCK)))
    }

    /// The blocks in which a slot may be taken.
    async fn blocks_in_use(&self) -> Result<Vec<Range<u32>>> {
        let mut blocks = self.blocks();
        let marks = Vec::from_iter(blocks.iter().filter_map(|block| self.mark(block.start)));
        let unmarked = self.store().absent(&marks).await?;
        blocks.retain(|block| {
            self.mark(block.start)
                .is_none_or(|mark| !unmarked.contains(&mark))
        });
        Ok(blocks)
    }

    /// Takes this rank's slot at a join, and says whether this very process holds it.
    pub(super) async fn take_slot(&self) -> Result<bool> {
        if let Some(mark) = self.mark(self.rank.member.rank) {
            self.store().set(&mark, b"").await?;
        }
        let nonce = self.rank.nonce.as_bytes();
        Ok(first_wins(self.store(), &self.own_slot(), nonce).await? == nonce)
    }

    /// Waits until every slot is taken, with no deadline.
    pub(super) async fn until_full(&self) -> Result<()> {
        for block in self.blocks() {
            let slots = self.slots(block);
            self.store()
                .wait_for(&borrowed(&slots), Duration::MAX)
                .await?;
        }
        Ok(())
    }

    /// Calls for a new report. A rank does so after it has taken its slot.
    pub(super) async fn invalidate_report(&self) -> Result<()> {
        let version = self.key("version");
        if self.store().check(&[&version]).await? {
            self.store().add(&version, 1).await?;
        }
        Ok(())
    }

    /// The ranks whose slots are empty. It has no deadline.
    pub(super) async fn missing_ranks(&self) -> Result<Vec<Range<u32>>> {
        let (store, version_key) = (self.store(), self.key("version"));
        let version = first_wins(store, &version_key, b"0").await?;
        let report = self.key(format_args!("report/{}", version.escape_ascii()));
        let find = || async { Ok(to_json(&self.find_missing().await?)) };
        let Ranges(missing) =
            from_json(&compute_once(store, &report, &self.rank.nonce, find).await?)?;
        let rank = |number: u64| number.min(self.world_size.into()) as u32;
        let missing = missing.iter().map(|run| rank(run.start)..rank(run.end));
        Ok(missing.filter(|run| !run.is_empty()).collect())
    }

    async fn find_missing(&self) -> Result<Ranges> {
        let mut missing = Ranges::from(vec![(0, self.world_size.into())]);
        for block in self.blocks_in_use().await? {
            let slots = self.slots(block.clone());
            let empty = self.store().absent(&slots).await?;
            for (rank, slot) in block.map(u64::from).zip(slots) {
                if !empty.contains(&slot) {
                    missing.0.remove(rank..rank + 1);
                }
            }
        }
        Ok(missing)
    }

    pub(super) async fn sweep_reports(&self) -> Result<()> {
        let (store, key) = (self.store(), self.key("version"));
        if let Some(last) = read_json::<u64>(store, &key).await? {
            let reports = (0..=last).map(|version| self.key(format_args!("report/{version}")));
            chunked::remove(store, reports).await?;
            remove(store, &[key]).await?;
        }
        Ok(())
    }

    /// Deletes what any rank has written here.
    pub(super) async fn sweep(&self) -> Result<()> {
        self.sweep_reports().await?;
        let blocks = self.blocks_in_use().await?;
        let marks = Vec::from_iter(blocks.iter().filter_map(|block| self.mark(block.start)));
        let slots = blocks.into_iter().flatten().map(|rank| self.key(rank));
        let results = ["outcome", "gathered"].map(|name| self.key(name));
        chunked::remove(self.store(), slots.chain(results)).await?;
        remove(self.store(), &marks).await
    }
}

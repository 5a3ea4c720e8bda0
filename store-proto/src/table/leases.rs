//! Names that are held for a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::budget::Budget;
use crate::command::LeaseDigest;
use crate::waits::Waits;

const LEASE_OVERHEAD: usize = 192;

#[derive(Debug)]
struct Held {
    value: Bytes,
    token: u64,
    holder: u64,
    end: Duration,
}

#[derive(Debug)]
pub(super) struct LeaseTable {
    held: BTreeMap<Arc<[u8]>, Held>,
    by_end: BTreeSet<(Duration, Arc<[u8]>)>,
    last_token: u64,
    pub(super) budget: Budget,
}

pub(super) fn cost(name: &[u8], value: &[u8]) -> usize {
    LEASE_OVERHEAD + name.len() + value.len()
}

/// The leases that start with `prefix`, in order, from `first` on.
fn under<'m>(
    held: &'m BTreeMap<Arc<[u8]>, Held>,
    prefix: &[u8],
    first: &[u8],
) -> impl Iterator<Item = (&'m Arc<[u8]>, &'m Held)> {
    let from = held.range::<[u8], _>((Bound::Included(prefix.max(first)), Bound::Unbounded));
    from.take_while(move |(name, _)| name.starts_with(prefix))
}

impl LeaseTable {
    pub(super) fn new(token_floor: u64, share: usize) -> Self {
        Self {
            held: BTreeMap::new(),
            by_end: BTreeSet::new(),
            last_token: token_floor,
            budget: Budget::for_leases(share),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    pub(super) fn is_held(&self, name: &[u8]) -> bool {
        self.held.contains_key(name)
    }

    pub(super) fn next_end(&self) -> Option<Duration> {
        self.by_end.first().map(|(end, _)| *end)
    }

    pub(super) fn expire(&mut self, now: Duration, waits: &mut Waits) {
        while let Some((_, name)) = self.by_end.first().filter(|(end, _)| *end <= now).cloned() {
            self.remove(&name, waits);
        }
    }

    /// For a name that is free. Gives the token.
    pub(super) fn grant(
        &mut self,
        name: &[u8],
        value: &[u8],
        holder: u64,
        end: Duration,
        waits: &mut Waits,
    ) -> u64 {
        self.last_token += 1;
        self.budget.resize(name, 0, cost(name, value));
        waits.lease_changed(name);
        let (name, value, token) = (
            Arc::from(name),
            Bytes::copy_from_slice(value),
            self.last_token,
        );
        self.by_end.insert((end, Arc::clone(&name)));
        self.held.insert(
            name,
            Held {
                value,
                token,
                holder,
                end,
            },
        );
        token
    }

    /// Says to its own budget, and to that of the `data`, that `name` has been granted.
    pub(super) fn tell_budgets(&mut self, name: &[u8], data: &mut Budget) {
        let has_any = |prefix: &[u8]| under(&self.held, prefix, &[]).next().is_some();
        for budget in [&mut self.budget, data] {
            budget.note_lease(name, has_any);
        }
    }

    /// Gives the token, if `holder` has the name.
    pub(super) fn renew(&mut self, name: &[u8], holder: u64, end: Duration) -> Option<u64> {
        let name = Arc::clone(self.held.get_key_value(name)?.0);
        let held = self
            .held
            .get_mut(&name)
            .filter(|held| held.holder == holder)?;
        self.by_end.remove(&(held.end, Arc::clone(&name)));
        held.end = held.end.max(end);
        self.by_end.insert((held.end, name));
        Some(held.token)
    }

    pub(super) fn release(&mut self, name: &[u8], holder: u64, waits: &mut Waits) {
        if self
            .held
            .get(name)
            .is_some_and(|held| held.holder == holder)
        {
            self.remove(name, waits);
        }
    }

    fn remove(&mut self, name: &[u8], waits: &mut Waits) {
        if let Some((name, held)) = self.held.remove_entry(name) {
            self.budget.resize(&name, cost(&name, &held.value), 0);
            waits.lease_changed(&name);
            self.by_end.remove(&(held.end, name));
        }
    }

    pub(super) fn under<'m>(
        &'m self,
        prefix: &[u8],
        first: &[u8],
    ) -> impl Iterator<Item = (&'m Arc<[u8]>, u64, &'m Bytes)> {
        under(&self.held, prefix, first).map(|(name, held)| (name, held.token, &held.value))
    }

    pub(super) fn digest(&self, prefix: &[u8]) -> LeaseDigest {
        LeaseDigest::of(self.under(prefix, &[]).map(|(_, token, _)| token))
    }
}

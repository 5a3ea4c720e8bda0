//! The cases, in groups. A function listed in a group's `cases!`, with its rule and what it needs,
//! reaches every backend.

use futures_util::future::BoxFuture;

use crate::context::Context;
use crate::need::Need;
use crate::rule::Rule;
use crate::verdict::Verdict;

pub(crate) struct BuiltInCase {
    pub(crate) name: &'static str,
    pub(crate) rule: Rule,
    pub(crate) needs: &'static [Need],
    pub(crate) body: for<'a> fn(&'a Context) -> BoxFuture<'a, Verdict>,
}

macro_rules! cases {
    ($group:literal: $($case:ident: $rule:ident $(needs $first:ident $(+ $need:ident)*)?),+ $(,)?) => {
        pub(super) const CASES: &[super::BuiltInCase] = &[$(super::BuiltInCase {
            name: concat!($group, "::", stringify!($case)),
            rule: crate::rule::Rule::$rule,
            needs: &[$(crate::need::Need::$first $(, crate::need::Need::$need)*)?],
            body: |cx| Box::pin($case(cx)),
        }),+];
    };
}

mod calls;
mod capabilities;
mod closing;
mod compare;
mod counters;
mod deadlines;
mod faults;
mod lease_renewal;
mod leases;
mod limits;
mod model;
mod pools;
mod prefix_deletion;
mod queues;
mod races;
mod resending;
mod values;
mod waits;

pub(crate) fn all() -> impl Iterator<Item = &'static BuiltInCase> {
    let groups = [
        values::CASES,
        counters::CASES,
        compare::CASES,
        waits::CASES,
        deadlines::CASES,
        limits::CASES,
        closing::CASES,
        capabilities::CASES,
        queues::CASES,
        prefix_deletion::CASES,
        leases::CASES,
        lease_renewal::CASES,
        pools::CASES,
        races::CASES,
        model::CASES,
        faults::CASES,
        resending::CASES,
    ];
    groups.into_iter().flatten()
}

mod prelude {
    pub(super) use std::time::Duration;

    pub(super) use store_core::{
        Appending, Bytes, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Lease, Leases, Leasing,
        PrefixDeletion, Queues, StoreExt,
    };

    pub(super) use crate::context::{Context, Handle, need, race, stays_pending};
    pub(super) use crate::verdict::{Stop, Verdict, fails_as};

    pub(super) const FOREVER: Duration = Duration::MAX;

    pub(super) fn some(value: impl AsRef<[u8]>) -> Option<Bytes> {
        Some(Bytes::copy_from_slice(value.as_ref()))
    }

    pub(super) fn numbered(stem: &str, count: usize) -> Vec<String> {
        (0..count).map(|n| format!("{stem}{n}")).collect()
    }
}

//! The cases, in groups. A function listed in a group's `cases!`, with its rule, reaches every backend.

use futures_util::future::BoxFuture;

use crate::context::Context;
use crate::rule::Rule;
use crate::verdict::Verdict;

pub(crate) type Body = for<'a> fn(&'a Context) -> BoxFuture<'a, Verdict>;

macro_rules! cases {
    ($group:literal: $($case:ident: $rule:ident),+ $(,)?) => {
        pub(super) const CASES: &[(&str, crate::rule::Rule, super::Body)] = &[$((
            concat!($group, "::", stringify!($case)),
            crate::rule::Rule::$rule,
            |cx| Box::pin($case(cx)),
        )),+];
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

pub(crate) fn all() -> impl Iterator<Item = (&'static str, Rule, Body)> {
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
    groups.into_iter().flatten().copied()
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

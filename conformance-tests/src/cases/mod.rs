//! The cases, in groups. A function listed in a group's `cases!` reaches every backend.

use futures_util::future::BoxFuture;

use crate::context::Context;
use crate::verdict::Verdict;

pub(crate) type Body = for<'a> fn(&'a Context) -> BoxFuture<'a, Verdict>;

macro_rules! cases {
    ($group:literal: $($case:ident),+ $(,)?) => {
        pub(super) const CASES: &[(&str, super::Body)] =
            &[$((concat!($group, "::", stringify!($case)), |cx| Box::pin($case(cx)))),+];
    };
}

mod calls;
mod capabilities;
mod closing;
mod compare;
mod counters;
mod deadlines;
mod faults;
mod limits;
mod model;
mod queues;
mod values;
mod waits;

pub(crate) fn all() -> impl Iterator<Item = (&'static str, Body)> {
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
        model::CASES,
        faults::CASES,
    ];
    groups.into_iter().flatten().copied()
}

mod prelude {
    pub(super) use std::time::Duration;

    pub(super) use store_core::{
        Appending, Bytes, ErrorKind, KeyCounting, KeyDeletion, KeyListing, Queues, StoreExt,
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

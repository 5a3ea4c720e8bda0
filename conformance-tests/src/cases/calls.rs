//! One call of every method, for the rules that hold for all of them.

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use store_core::Result;

use super::leases::LONG_TTL;
use super::prelude::*;

pub(super) struct Call<'a> {
    pub(super) method: &'static str,
    pub(super) writes: bool,
    pub(super) takes_key: bool,
    pub(super) future: BoxFuture<'a, Result<()>>,
}

impl Call<'_> {
    pub(super) fn waits(&self) -> bool {
        matches!(self.method, "wait" | "get" | "multi_get" | "queue_pop")
    }
}

/// Those that wait use the handle's timeout. `queue` must differ from `key`.
pub(super) fn every_call<'a>(store: &'a Handle, key: &'a str, queue: &'a str) -> Vec<Call<'a>> {
    let mut calls = Vec::new();
    macro_rules! call {
        ($writes:literal, $on:ident.$method:ident($($argument:expr),*)) => {
            calls.push(Call {
                method: stringify!($method),
                writes: $writes,
                takes_key: !matches!(stringify!($method), "num_keys" | "list_keys" | "count_keys"),
                future: async move { $on.$method($($argument),*).await }.map_ok(drop).boxed(),
            })
        };
    }
    call!(true, store.set(key, b"1"));
    call!(true, store.multi_set(&[(key, b"1")]));
    call!(true, store.add(key, 1));
    call!(true, store.compare_set(key, b"", b"1"));
    call!(false, store.try_get(key));
    call!(false, store.check(&[key]));
    call!(false, store.get(key));
    call!(false, store.multi_get(&[key, key]));
    call!(false, store.wait(&[key]));
    if let Some(store) = store.as_key_counting() {
        call!(false, store.num_keys());
    }
    if let Some(store) = store.as_key_listing() {
        call!(false, store.list_keys(""));
        call!(false, store.count_keys(""));
    }
    if let Some(store) = store.as_appending() {
        call!(true, store.append(key, b"1"));
    }
    if let Some(store) = store.as_key_deletion() {
        call!(true, store.delete_key(key));
    }
    if let Some(store) = store.as_prefix_deletion() {
        call!(true, store.delete_prefix(key));
    }
    if let Some(store) = store.as_queues() {
        call!(true, store.queue_push(queue, b"1"));
        call!(false, store.queue_len(queue));
        call!(false, store.queue_pop(queue));
        call!(false, store.queue_try_pop(queue));
    }
    if let Some(store) = store.as_leasing() {
        // No store has this lease, so the call need not wait.
        let outdated = Leases::new(key, [(key.to_owned(), 0, Bytes::new())]);
        call!(false, store.acquire_lease(key, b"1", LONG_TTL));
        call!(false, store.leases(key));
        call!(
            false,
            store.leases_changed(&outdated, store.info().timeout())
        );
    }
    calls
}

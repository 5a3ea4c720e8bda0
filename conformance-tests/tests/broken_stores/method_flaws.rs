//! Flaws that several methods can have, each put into one method of an in-memory store.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use conformance_tests::{Fixture, unique_name};
use parking_lot::Mutex;
use store_core::backend::{add_to_counter, compare_matches};
use store_core::{Bytes, Error, Registry, Result, Store, StoreUrl};
use tokio::sync::Semaphore;
use tokio::task::yield_now;

use crate::intercepted::{Intercepted, Method, Reply, Request};
use crate::network::Network;
use crate::schedule::Schedule;

const PAGE: usize = 10_000;
const POOL: usize = 64;
const LONGEST_VALUE: usize = 8 << 20;

/// The gap between two steps that should be one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Window {
    /// It lies between two polls.
    Yield,
    /// It lies within one poll, so only another thread can get into it.
    Thread,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    None,
    Resends,
    StopsAtAPage,
    CutsValuesShort,
    DeletesFirst(Window),
    NotAtomic,
    LooksThenSubscribes(Window),
    LeaksSlotWhenDropped,
    HoldsSlotWhileNotPolled,
    FoldsCase,
    StarvesOthers,
    LosesItemAtClose,
    RefusesAfterApplying,
    KeepsSilentConnection,
    BlocksTheThread,
    Slow,
    /// These two are in no method.
    CloseHangs,
    OpeningHangs,
}

/// What the handles of one store have in common.
#[derive(Debug)]
struct FlawState {
    flaw: Flaw,
    method: Method,
    network: Network,
    schedule: Schedule,
    /// Which handle has the lock, and when it last used it.
    lock_holder: Mutex<Option<(String, Instant)>>,
}

pub async fn fixture(flaw: Flaw, method: Method) -> Result<Fixture> {
    let network = Network::default();
    let state = Arc::new(FlawState {
        flaw,
        method,
        network: network.clone(),
        schedule: Schedule::new(),
        lock_holder: Mutex::default(),
    });
    let url: StoreUrl = format!("hash://{}", unique_name()).parse()?;
    let open = move |timeout| open(url.clone().with_timeout(timeout), Arc::clone(&state));
    Ok(Fixture::new(open).with_faults(network))
}

async fn open(url: StoreUrl, state: Arc<FlawState>) -> Result<Arc<dyn Store>> {
    if state.flaw == Flaw::OpeningHangs {
        state.network.until_flowing().await;
    }
    let mut registry = Registry::new();
    store_hash::register(&mut registry);
    Ok(Arc::new(Intercepted(Handle {
        store: registry.open_url(url).await?,
        name: unique_name(),
        pool: Semaphore::new(POOL),
        silencings: state.network.silencings.load(SeqCst),
        state,
    })))
}

#[derive(Debug)]
pub struct Handle {
    pub store: Arc<dyn Store>,
    state: Arc<FlawState>,
    name: String,
    pool: Semaphore,
    /// How many there had been at its opening.
    silencings: u32,
}

impl Handle {
    pub async fn close(&self) -> Result<()> {
        if self.state.flaw == Flaw::CloseHangs {
            self.state.network.until_flowing().await;
        }
        self.store.close().await
    }

    pub async fn answer(&self, request: Request) -> Result<Reply> {
        use Method::{Check, Push, Set, TryGet};
        let is_rival = match self.state.flaw {
            Flaw::NotAtomic => request.method == self.state.method,
            Flaw::DeletesFirst(Window::Thread) => matches!(request.method, TryGet | Check),
            Flaw::LooksThenSubscribes(Window::Thread) => matches!(request.method, Set | Push),
            _ => return self.over_the_network(request).await,
        };
        let key = is_rival.then(|| request.keys[0].clone());
        let answering = self.over_the_network(request);
        (self.state.schedule.in_turn(key.as_deref(), answering)).await
    }

    async fn pass(&self, window: Window, key: &str) {
        match window {
            Window::Yield => yield_now().await,
            Window::Thread => self.state.schedule.gap(key),
        }
    }

    async fn over_the_network(&self, request: Request) -> Result<Reply> {
        let FlawState {
            flaw,
            method,
            network,
            ..
        } = &*self.state;
        if *network.is_stalled.borrow() {
            let timeout = self.store.info().timeout().min(request.timeout);
            tokio::time::sleep(timeout).await;
            return Err(Error::timeout(timeout).with_unknown_outcome());
        }
        let flaw = if request.method == *method {
            *flaw
        } else {
            Flaw::None
        };
        if !network.cuts_reply() {
            return self.with_flaw(flaw, request).await;
        }
        let reply = request.apply(&self.store).await;
        // It takes a while to connect again.
        yield_now().await;
        match flaw {
            Flaw::Resends => request.apply(&self.store).await,
            Flaw::RefusesAfterApplying => self.store.add(&request.keys[0], 0).await.and(reply),
            _ => reply,
        }
    }

    async fn with_flaw(&self, flaw: Flaw, mut request: Request) -> Result<Reply> {
        let store = &self.store;
        match flaw {
            Flaw::StopsAtAPage => {
                let mut reply = request.apply(store).await?;
                reply.keys.truncate(PAGE);
                reply.number = reply.number.min(PAGE as i64);
                return Ok(reply);
            }
            Flaw::CutsValuesShort => {
                let cut = |value: &mut Bytes| value.truncate(LONGEST_VALUE);
                request.values.iter_mut().for_each(cut);
                let mut reply = request.apply(store).await?;
                reply.values.iter_mut().for_each(cut);
                if request.method == Method::Append {
                    let mut value = store.try_get(&request.keys[0]).await?.unwrap();
                    cut(&mut value);
                    store.set(&request.keys[0], &value).await?;
                }
                return Ok(reply);
            }
            Flaw::DeletesFirst(window) => {
                let key = &request.keys[0];
                if let Some(old) = store.try_get(key).await? {
                    store.as_key_deletion().unwrap().delete_key(key).await?;
                    self.pass(window, key).await;
                    store.set(key, &old).await?;
                }
            }
            Flaw::NotAtomic => return self.in_two_steps(request).await,
            Flaw::LooksThenSubscribes(window) if !self.is_ready(&request).await? => {
                self.pass(window, &request.keys[0]).await;
                if self.is_ready(&request).await? {
                    return pending().await;
                }
            }
            Flaw::LeaksSlotWhenDropped => {
                self.pool.acquire().await.unwrap().forget();
                yield_now().await;
                let reply = request.apply(store).await;
                self.pool.add_permits(1);
                return reply;
            }
            Flaw::HoldsSlotWhileNotPolled => {
                let _slot = self.pool.acquire().await.unwrap();
                yield_now().await;
                return request.apply(store).await;
            }
            Flaw::FoldsCase => request.keys[0].make_ascii_lowercase(),
            Flaw::StarvesOthers => {
                while !self.takes_the_lock() {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }
            Flaw::LosesItemAtClose => {
                let reply = request.apply(store).await?;
                yield_now().await;
                return store.check(&[]).await.and(Ok(reply));
            }
            Flaw::KeepsSilentConnection
                if self.state.network.silencings.load(SeqCst) > self.silencings =>
            {
                return pending().await;
            }
            Flaw::BlocksTheThread => loop {
                std::thread::park();
            },
            Flaw::Slow => tokio::time::sleep(Duration::from_millis(15)).await,
            _ => {}
        }
        request.apply(store).await
    }

    /// The holder keeps it for as long as it is busy.
    fn takes_the_lock(&self) -> bool {
        let mut holder = self.state.lock_holder.lock();
        let is_kept =
            |(name, used): &(String, Instant)| *name != self.name && used.elapsed().as_secs() < 1;
        let is_free = !holder.as_ref().is_some_and(is_kept);
        if is_free {
            *holder = Some((self.name.clone(), Instant::now()));
        }
        is_free
    }

    async fn is_ready(&self, request: &Request) -> Result<bool> {
        let key = &request.keys[0];
        match request.method {
            Method::Pop => Ok(self.store.as_queues().unwrap().queue_len(key).await? > 0),
            _ => self.store.check(&[key]).await,
        }
    }

    /// Reads, and then writes what follows from that.
    async fn in_two_steps(&self, request: Request) -> Result<Reply> {
        let (store, key) = (&self.store, &request.keys[0]);
        let mut reply = Reply::default();
        if matches!(request.method, Method::Pop | Method::TryPop) {
            // The item stays in sight during the gap, and another taker may get it too.
            let (front, deletion) = (format!("front of {key}"), store.as_key_deletion().unwrap());
            if let Some(item) = store.try_get(&front).await? {
                reply.values.push(item);
                return Ok(reply);
            }
            reply = request.apply(store).await?;
            if let Some(item) = reply.values.first() {
                store.set(&front, item).await?;
                self.state.schedule.gap(key);
                deletion.delete_key(&front).await?;
            }
            return Ok(reply);
        }
        let old = store.try_get(key).await?;
        self.state.schedule.gap(key);
        match request.method {
            Method::Add => {
                reply.number = add_to_counter(key, old.as_deref(), request.delta)?;
                store.set(key, reply.number.to_string().as_bytes()).await?;
            }
            Method::CompareSet if compare_matches(old.as_deref(), &request.values[1]) => {
                store.set(key, &request.values[0]).await?;
                reply.values.push(request.values[0].clone());
            }
            Method::CompareSet => reply.values.extend(old),
            Method::Append => {
                let longer = [old.unwrap_or_default(), request.values[0].clone()].concat();
                store.set(key, &longer).await?;
            }
            _ => {
                request.apply(store).await?;
                reply.number = old.is_some().into();
            }
        }
        Ok(reply)
    }
}

//! Drives a member's machine: it makes the machine's requests, keeps its time, and gives its signs of life.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending, select_all};
use store_core::backend::{borrowed, unique_number};
use store_core::{Error, ErrorKind, PrefixStore, Result, Store, StoreExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::agreement::{Agreement, Formed};
use super::fence::GenerationFence;
use super::keys::Keys;
use super::machine::{Action, Event, Machine, Request, Response, Wishes, has_left, may_pass};
use super::mailbox::{Mailbox, Place};
use super::settings::Settings;
use super::tidying::{delete_under, tidy};
use crate::parts::{Liveness, look_interval};

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Opens a membership's store again, after that has lost its data.
pub type Reopen = Arc<dyn Fn() -> BoxFuture<'static, Result<Arc<dyn Store>>> + Send + Sync>;

pub(super) struct Task {
    machine: Machine,
    settings: Settings,
    liveness: Liveness,
    reopen: Option<Reopen>,
    mailbox: Arc<Mailbox>,
    wishes: watch::Receiver<Wishes>,
    place: Option<Arc<Place>>,
    /// The waits for keys, which are kept up from one pass to the next.
    waits: Vec<KeyWait>,
    /// When the last request for the record that was answered was sent.
    read_at: Option<Instant>,
    /// When the log last told of a request that the store had refused.
    warned_at: Option<Instant>,
}

/// Why the task needs another handle on its store.
enum Interruption {
    /// The store has lost its data.
    Reset(Error),
    /// The store has not answered for a `ttl`, and does answer on this new handle.
    Reached(Arc<dyn Store>),
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

fn is_departing(wishes: &Wishes) -> bool {
    wishes.departure.is_some()
}

impl Task {
    pub(super) fn new(
        store: Arc<dyn Store>,
        settings: Settings,
        reopen: Option<Reopen>,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let mut wishes = mailbox.wishes.subscribe();
        wishes.mark_changed();
        let machine = Machine::new(settings.clone(), unique_number(), now());
        mailbox.id.get_or_init(|| machine.id().to_owned());
        Self {
            machine,
            liveness: Liveness::new(store, Keys::new(&settings.name).alive(), settings.ttl),
            settings,
            reopen,
            mailbox,
            wishes,
            place: None,
            waits: Vec::new(),
            read_at: None,
            warned_at: None,
        }
    }

    pub(super) async fn run(mut self) {
        let result = 'life: {
            loop {
                let taken_part = self.take_part().await;
                self.liveness.note_lapse();
                match taken_part {
                    Ok(()) => break,
                    Err(Interruption::Reached(store)) => drop(self.switch_to(store)),
                    Err(Interruption::Reset(reset)) => {
                        if !self.reopen_store(reset).await {
                            break 'life Ok(());
                        }
                    }
                }
            }
            loop {
                if let Ok(Some(result)) = self.step().await {
                    break result;
                }
            }
        };
        let cause = result.clone().err().unwrap_or_else(has_left);
        self.place.iter().for_each(|place| place.end(&cause));
        self.publish();
        (self.mailbox.view).send_modify(|view| view.stopped = Some(result));
    }

    /// Drives the machine for as long as it gives signs of life. It fails if the store must be opened again.
    async fn take_part(&mut self) -> Result<(), Interruption> {
        let (liveness, id) = (self.liveness.clone(), self.machine.id().to_owned());
        let beginning = async {
            loop {
                match liveness.begin(&id).await {
                    Err(error) if may_pass(&error) => sleep(look_interval(liveness.ttl)).await,
                    begun => return begun,
                }
            }
        };
        let (mut wishes, mut other_way) = (self.wishes.clone(), self.find_other_way().boxed());
        let heartbeat = tokio::select! {
            biased;
            begun = beginning => Some(begun),
            () = wishes.wait_for(is_departing).map(drop) => None,
            store = &mut other_way => return Err(Interruption::Reached(store)),
        };
        let heartbeat = match heartbeat.transpose() {
            Err(error) if self.can_reopen_after(&error) => return Err(Interruption::Reset(error)),
            Err(error) => {
                self.machine.fail(error, now());
                return Ok(());
            }
            Ok(heartbeat) => heartbeat,
        };
        let beating = async {
            match heartbeat {
                Some(heartbeat) => liveness.keep(&id, heartbeat).await,
                None => pending().await,
            }
        };
        let driving = async {
            while self.machine.gives_signs_of_life() {
                self.step().await?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            never = beating => match never {},
            driven = driving => driven.map_err(Interruption::Reset),
            store = other_way => Err(Interruption::Reached(store)),
        }
    }

    /// Ends when a new handle reaches the store, after the old one has had no answer for a `ttl`. A host that has
    /// vanished closes no connection, and its name may come back with another address.
    fn find_other_way(&self) -> impl Future<Output = Arc<dyn Store>> + use<> {
        let (reopen, ttl) = (self.reopen.clone(), self.settings.ttl);
        let (mailbox, began) = (Arc::clone(&self.mailbox), Instant::now());
        let due = move || {
            mailbox
                .view
                .borrow()
                .last_contact
                .map_or(began, |last| last.max(began))
                + ttl
        };
        async move {
            let Some(reopen) = reopen else {
                return pending().await;
            };
            loop {
                sleep_until(due()).await;
                if due() > Instant::now() {
                    continue;
                }
                match reopen().await {
                    Ok(store) if due() <= Instant::now() => return store,
                    _ => sleep(look_interval(ttl)).await,
                }
            }
        }
    }

    /// Gives the handle that was used so far.
    fn switch_to(&mut self, store: Arc<dyn Store>) -> Arc<dyn Store> {
        self.waits.clear();
        self.machine.reopened(now());
        std::mem::replace(&mut self.liveness.store, store)
    }

    fn can_reopen_after(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::StoreReset
            && self.reopen.is_some()
            && self.machine.gives_signs_of_life()
    }

    /// Says whether the store is open again. It is not if the member departs meanwhile.
    async fn reopen_store(&mut self, reset: Error) -> bool {
        let (Some(reopen), ttl) = (self.reopen.clone(), self.settings.ttl) else {
            return false;
        };
        tracing::warn!("the store has lost its data, so this member writes its part again");
        (self.mailbox.view).send_modify(|view| view.trouble = Some(reset));
        let reopening = async {
            loop {
                match reopen().await {
                    Ok(store) => return store,
                    Err(_) => sleep(look_interval(ttl)).await,
                }
            }
        };
        let mut wishes = self.wishes.clone();
        let store = tokio::select! {
            biased;
            () = wishes.wait_for(is_departing).map(drop) => return false,
            store = reopening => store,
        };
        let lost = self.switch_to(store);
        tokio::spawn(async move { lost.close().await });
        true
    }

    /// Carries out one action, and gives the member's result if that was the last.
    async fn step(&mut self) -> Result<Option<Result<()>>> {
        if self.wishes.has_changed().unwrap_or(false) {
            let wishes = self.wishes.borrow_and_update().clone();
            self.machine.wish(wishes, now());
        }
        let action = self.machine.next_action(now());
        self.handle_events();
        match action {
            Action::Stop(result) => return Ok(Some(result)),
            Action::Wait { until, keys } => self.wait(until.into(), keys).await,
            Action::Call { request, deadline } => {
                let (mut wishes, is_taking_part) =
                    (self.wishes.clone(), self.machine.is_taking_part());
                let record_sent = self.machine.is_asking_for_record().then(Instant::now);
                let calling = async {
                    match deadline {
                        Some(deadline) => {
                            timeout_at(deadline.into(), call(&self.liveness, request))
                                .await
                                .ok()
                        }
                        None => Some(call(&self.liveness, request).await),
                    }
                };
                let response = tokio::select! {
                    biased;
                    () = wishes.wait_for(is_departing).map(drop), if is_taking_part => None,
                    response = calling => response,
                };
                match response {
                    Some(Err(error)) if self.can_reopen_after(&error) => return Err(error),
                    Some(response) => {
                        self.note_contact(response.as_ref().err());
                        self.warn_of_refusal(response.as_ref().err());
                        self.read_at = record_sent.filter(|_| response.is_ok()).or(self.read_at);
                        self.machine.respond(response, now());
                        self.handle_events();
                    }
                    // The next step tells the machine of the departure, or of the time.
                    None => {}
                }
            }
        }
        Ok(None)
    }

    async fn wait(&mut self, until: Instant, mut keys: Vec<String>) {
        self.waits.retain(|wait| keys.contains(&wait.key));
        keys.retain(|key| self.waits.iter().all(|wait| wait.key != *key));
        (self.waits).extend(
            keys.into_iter()
                .map(|key| KeyWait::new(&self.liveness.store, key)),
        );
        let (mut wishes, news) = (
            self.wishes.clone(),
            self.waits.iter_mut().map(|wait| wait.came().boxed()),
        );
        tokio::select! {
            biased;
            _ = wishes.changed() => {}
            _ = select_all(news.chain([pending().boxed()])) => self.machine.wake(now()),
            () = sleep_until(until) => {}
        }
    }

    /// Nobody waits for this news, so it wakes nobody.
    fn note_contact(&self, trouble: Option<&Error>) {
        self.mailbox.view.send_if_modified(|view| {
            view.trouble = trouble.cloned();
            if trouble.is_none() {
                view.last_contact = Some(Instant::now());
            }
            false
        });
    }

    /// The machine tries again, so a member of a full store would seem to hang for no reason.
    fn warn_of_refusal(&mut self, trouble: Option<&Error>) {
        if let Some(error) = trouble.filter(|error| error.kind() == ErrorKind::Io)
            && (self.warned_at).is_none_or(|last| last.elapsed() >= WARNING_INTERVAL)
        {
            self.warned_at = Some(Instant::now());
            tracing::warn!("a request of this member has failed, and is tried again: {error}");
        }
    }

    fn handle_events(&mut self) {
        for event in self.machine.take_events() {
            match event {
                Event::Record => {
                    self.note_reading();
                    self.publish();
                }
                Event::Silence { number, cause } => {
                    self.settings.policy.on_silence(number, cause.as_deref());
                }
                Event::Seated { formed, rank } => {
                    self.place = (self.machine.agreement())
                        .map(|record| self.new_place(record, formed, rank));
                }
                Event::Unseated(cause) => {
                    // The application may ask for the outcome as soon as it learns of the end.
                    self.publish();
                    self.place.iter().for_each(|place| place.end(&cause));
                }
                Event::Formed { before, dead } => {
                    let keys = Keys::new(&self.settings.name);
                    tokio::spawn(tidy(self.liveness.clone(), keys, *before, dead));
                }
            }
        }
    }

    /// The machine is up to date with the record that was last read.
    fn note_reading(&self) {
        self.mailbox.view.send_if_modified(|view| {
            view.read_at = self.read_at;
            if self.place.as_ref().is_some_and(|place| place.is_live()) {
                view.confirmed_at = self.read_at;
            }
            false
        });
    }

    fn publish(&self) {
        self.mailbox.view.send_modify(|view| {
            view.tag = self.machine.tag().map(str::to_owned);
            (view.place, view.outcome) = (self.place.clone(), self.machine.outcome().cloned());
            if let Some(agreement) = self.machine.agreement() {
                view.came_late.get_or_insert(agreement.finished > 0);
                view.record = Some((agreement.clone(), self.liveness.clone()));
            }
        });
    }

    fn new_place(&self, record: &Agreement, formed: Formed, rank: u32) -> Arc<Place> {
        let (base, keys) = (&self.liveness.store, Keys::new(&self.settings.name));
        let (list, number, size) = (record.list_keys(&keys, &formed), formed.number, formed.size);
        Arc::new_cyclic(|place| {
            let fence = GenerationFence {
                place: place.clone(),
                mailbox: Arc::downgrade(&self.mailbox),
                base: Arc::clone(base),
                keys,
                record: record.clone(),
                formed,
                validity: self.settings.policy.record_validity(),
                confirmed: watch::Sender::new(None),
            };
            let store = PrefixStore::new(&list.store(), Arc::clone(base));
            Place {
                number,
                rank,
                size,
                list,
                base: Arc::clone(base),
                store: Arc::new(store.with_fence(Arc::new(fence))),
                ended: watch::Sender::new(None),
            }
        })
    }
}

async fn call(liveness: &Liveness, request: Request) -> Result<Response> {
    let (store, mut response) = (&*liveness.store, Response::default());
    match request {
        Request::Get(keys) => match &keys[..] {
            [key] => response.values.push(store.try_get(key).await?),
            keys => response.values = store.try_multi_get(keys).await?,
        },
        Request::Set(pairs) => {
            let pairs = Vec::from_iter(pairs.iter().map(|(key, value)| (&**key, &**value)));
            store.multi_set(&pairs).await?;
        }
        Request::Add(key, delta) => response.sum = store.add(&key, delta).await?,
        Request::CompareSet {
            key,
            expected,
            desired,
        } => {
            response
                .values
                .push(store.compare_set(&key, &expected, &desired).await?);
        }
        Request::Look(members) => response.look = Some(liveness.look(members).await?),
        Request::Forget(members) => liveness.forget(&borrowed(&members)).await?,
        Request::DeletePrefix(prefix) => delete_under(store, &prefix).await?,
    }
    Ok(response)
}

struct KeyWait {
    key: String,
    /// It gives whether the key has come.
    waiting: BoxFuture<'static, bool>,
}

impl KeyWait {
    fn new(store: &Arc<dyn Store>, key: String) -> Self {
        let (store, awaited) = (Arc::clone(store), key.clone());
        let waiting = async move { store.wait_for(&[&awaited], Duration::MAX).await.is_ok() };
        Self {
            key,
            waiting: waiting.boxed(),
        }
    }

    /// It ends once for each key. After a failure, it waits until it is replaced.
    async fn came(&mut self) {
        let has_come = (&mut self.waiting).await;
        self.waiting = pending().boxed();
        if !has_come {
            self.key.clear();
            pending().await
        }
    }
}

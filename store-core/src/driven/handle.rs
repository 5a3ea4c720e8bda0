//! What a handle on a [`Driver`] holds, and how its calls run.

use std::any::Any;
use std::fmt;
use std::future::pending;
use std::sync::Arc;

use async_trait::async_trait;

use super::close_task::CloseTask;
use super::driver::Driver;
use super::sources::{AppendSource, CountSource, DeleteSource, ListSource, PrefixDeleteSource};
use crate::call::{Effect, Lifecycle};
use crate::capability::{Extension, ExtensionRequest};
use crate::lease::Leaser;
use crate::waiting::Pops;
use crate::{Error, Result, StoreInfo};

/// The [`Store`](crate::Store) that a [`Driver`] makes. It has the capabilities that the driver offers.
pub struct Driven<D: Driver + ?Sized> {
    driver: Arc<D>,
    life: Lifecycle,
    offers: Offers,
    /// A store in memory has none.
    close_task: Option<CloseTask>,
}

/// The operations behind each capability that the driver has.
pub(super) struct Offers {
    pub(super) appending: Option<Arc<dyn AppendSource>>,
    pub(super) deletion: Option<Arc<dyn DeleteSource>>,
    pub(super) counting: Option<Arc<dyn CountSource>>,
    pub(super) listing: Option<Arc<dyn ListSource>>,
    pub(super) prefix_deletion: Option<Arc<dyn PrefixDeleteSource>>,
    pub(super) queues: Option<Pops>,
    pub(super) leases: Option<Leaser>,
}

/// A type that holds a [`Driven`], and adds methods of its own. It is a [`Store`](crate::Store), with the
/// capabilities of that driver, and callers reach it through `backend::<T>()`.
#[async_trait]
pub trait AsDriven: Any + fmt::Debug + Send + Sync {
    /// The driver of that handle.
    type Driver: Driver + ?Sized;

    /// The handle that carries out the calls.
    fn as_driven(&self) -> &Driven<Self::Driver>;

    /// The last step of [`Store::close`](crate::Store::close), after the driver has left.
    #[doc(hidden)]
    async fn after_close(&self) {}
}

impl<D: Driver + ?Sized> AsDriven for Driven<D> {
    type Driver = D;

    fn as_driven(&self) -> &Self {
        self
    }
}

impl<D: Driver> Driven<D> {
    /// It must be called within a tokio runtime.
    pub fn new(driver: D, info: StoreInfo) -> Self {
        Self::from_arc(Arc::new(driver), info)
    }

    /// For a driver that has nothing to close, and waits only for keys, items and leases to come. The store
    /// needs no runtime, and never calls [`leave`](Driver::leave).
    pub fn in_memory(driver: D, info: StoreInfo) -> Self {
        Self::with_offers(Arc::new(driver), info, None)
    }
}

impl<D: Driver + ?Sized> Driven<D> {
    /// As [`new`](Driven::new), for a driver that is shared, or that is chosen at run time.
    #[doc(hidden)]
    pub fn from_arc(driver: Arc<D>, info: StoreInfo) -> Self {
        let runtime = tokio::runtime::Handle::current();
        let mut store = Self::with_offers(Arc::clone(&driver), info, Some(runtime));
        let (life, pops) = (store.life.share(), store.offers.queues.clone());
        let leaving = async move {
            life.closed().await;
            let returned = match pops {
                Some(pops) => pops.push_back(life.info()).await,
                None => Ok(()),
            };
            let left = driver.leave().await;
            returned.and(left.map_err(|error| error.with_store(life.info().url())))
        };
        let (life, pops) = (store.life.share(), store.offers.queues.clone());
        let stuck = async move {
            life.closed().await;
            match pops {
                Some(pops) => pops.until_stuck(life.info()).await,
                None => pending().await,
            }
        };
        store.close_task = Some(CloseTask::spawn(leaving, stuck));
        store
    }

    fn with_offers(
        driver: Arc<D>,
        info: StoreInfo,
        runtime: Option<tokio::runtime::Handle>,
    ) -> Self {
        let offering = || Arc::clone(&driver);
        let (leases, mut limits) = (offering().offer_leases(), info.limits().clone());
        limits.min_lease_ttl = leases.as_ref().map(|leases| leases.min_ttl());
        let life = Lifecycle::new(info.with_limits(limits));
        let offers = Offers {
            appending: offering().offer_appending(),
            deletion: offering().offer_deletion(),
            counting: offering().offer_counting(),
            listing: offering().offer_listing(),
            prefix_deletion: offering().offer_prefix_deletion(),
            queues: (offering().offer_queues()).map(|source| Pops::new(source, runtime)),
            leases: leases.map(|source| Leaser::new(source, &life)),
        };
        Self {
            driver,
            life,
            offers,
            close_task: None,
        }
    }

    /// The driver, for a type that adds methods of its own.
    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// The handle's description and state, through which such methods can run.
    pub fn lifecycle(&self) -> &Lifecycle {
        &self.life
    }

    pub(super) fn offers(&self) -> &Offers {
        &self.offers
    }

    /// Runs a call within the handle's timeout, if its arguments are `within_limits`.
    pub(super) async fn call<T>(
        &self,
        effect: Effect,
        within_limits: Result<()>,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let checked = async {
            within_limits?;
            call.await
        };
        self.explained(match self.close_task {
            Some(_) => self.life.call(effect, checked).await,
            // A store in memory must not need a timer.
            None => self.life.until_closed(effect, checked).await,
        })
    }

    pub(super) fn read_key<T>(
        &self,
        key: &str,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let checked = self.life.info().limits().check_key(key);
        self.call(Effect::Read, checked, call)
    }

    pub(super) fn write_key<T>(
        &self,
        key: &str,
        value: &[u8],
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let checked = self.life.info().limits().check_entry(key, value);
        self.call(Effect::Write, checked, call)
    }

    /// Runs a call that keeps its own deadline.
    pub(super) async fn wait_on<T>(
        &self,
        name: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let checked = async {
            self.life.info().limits().check_key(name)?;
            call.await
        };
        self.explained(self.life.until_closed(Effect::Read, checked).await)
    }

    pub(super) fn explained<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.driver.explain(error))
    }

    pub(super) fn offer_extension(&self, request: &ExtensionRequest) -> Option<Extension> {
        let driver = Arc::clone(&self.driver);
        let request = request.with_lifecycle(&self.life);
        let request = request.explained_by(move |error: Error| driver.explain(error));
        Arc::clone(&self.driver).offer_extension(&request)
    }

    pub(super) async fn leave(&self) -> Result<()> {
        self.life.close();
        if let Some(leaser) = &self.offers.leases {
            leaser.close().await;
        }
        match &self.close_task {
            Some(task) => task.finished().await,
            None => Ok(()),
        }
    }
}

/// Leases keep a handle open that was only dropped, so a handle with leases is closed by its `Leaser`.
impl<D: Driver + ?Sized> Drop for Driven<D> {
    fn drop(&mut self) {
        if self.offers.leases.is_none() {
            self.life.close();
        }
    }
}

impl<D: Driver + ?Sized> fmt::Debug for Driven<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({})", self.life.info().url())
    }
}

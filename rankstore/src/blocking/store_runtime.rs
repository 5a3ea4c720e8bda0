use std::sync::Arc;

use super::runtime::OwnedRuntime;

use crate::{Error, ErrorKind, Result, Store};

/// One thread, which serves the store's connections between calls too.
#[derive(Debug)]
pub(super) struct BackgroundThread(OwnedRuntime);

impl BackgroundThread {
    pub(super) fn start() -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = OwnedRuntime::build(builder.worker_threads(1).thread_name("rankstore"));
        let failed = |cause| Error::new(ErrorKind::Io, "cannot start a thread").with_source(cause);
        runtime.map(Self).map_err(failed)
    }

    /// Unlike tokio's own `block_on`, this does not panic within another runtime.
    pub(super) fn run<T>(&self, call: impl Future<Output = T>) -> T {
        let _context = self.0.handle().enter();
        futures_executor::block_on(tokio::task::coop::unconstrained(call))
    }
}

#[derive(Debug)]
pub(super) struct StoreRuntime {
    /// The store, if the group opened it and so must close it.
    pub(super) own_store: Option<Arc<dyn Store>>,
    pub(super) background: BackgroundThread,
}

impl StoreRuntime {
    pub(super) fn close(&self) -> Result<()> {
        let store = self.own_store.as_ref();
        store.map_or(Ok(()), |store| self.background.run(store.close()))
    }
}

impl Drop for StoreRuntime {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.close();
        }
    }
}

//! A lock for the objects that take one call at a time.

use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::sync::{Mutex, OwnedMutexGuard};

pub(crate) struct Exclusive<T>(pub(crate) Arc<Mutex<T>>);

impl<T> Exclusive<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    pub(crate) fn claim(&self) -> PyResult<OwnedMutexGuard<T>> {
        let message =
            "another thread or task is in a call of this object, which takes one at a time";
        (Arc::clone(&self.0).try_lock_owned()).map_err(|_| PyRuntimeError::new_err(message))
    }
}

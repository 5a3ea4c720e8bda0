//! Carries out a call at once, or leaves it to an event loop, so that each binding serves both.
//!
//! The loop's own thread polls a [`Call`]. So a result exists only once its task is there to take it,
//! and cancelling the task drops the future. Waking goes through a socket, and needs no GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rankstore::Result;
use rankstore::backend::Deadline;

use crate::engine::Engine;
use crate::errors::{OrRaise, invalid};

/// The result, or for `rankstore.asyncio` a [`Call`] that leads to it.
pub(crate) type Reply = PyResult<Py<PyAny>>;

pub(crate) trait Work<T>: Future<Output = Result<T>> + Send + 'static {}

impl<T, F: Future<Output = Result<T>> + Send + 'static> Work<T> for F {}

pub(crate) trait Output: for<'py> IntoPyObject<'py> + Send + 'static {}

impl<T: for<'py> IntoPyObject<'py> + Send + 'static> Output for T {}

/// PyO3 would make an empty tuple of `()`.
pub(crate) const NONE: Option<bool> = None;

#[derive(Clone, Copy)]
pub(crate) struct Runner {
    pub(crate) engine: &'static Engine,
    pub(crate) is_async: bool,
}

impl Runner {
    pub(crate) fn call<T: Output>(self, py: Python<'_>, work: impl Work<T>) -> Reply {
        self.call_then(py, work, |py, result| result.into_py_any(py))
    }

    /// Runs work that has no result.
    pub(crate) fn perform(self, py: Python<'_>, work: impl Work<()>) -> Reply {
        self.call(py, async { work.await.map(|()| NONE) })
    }

    /// Ends a `with` block by `leaving`, which gets no longer than a closing does. If the block
    /// `has_failed`, an error from `leaving` is dropped, since it would hide the block's own exception.
    pub(crate) fn leave_block(
        self,
        py: Python<'_>,
        has_failed: bool,
        leaving: impl Work<()>,
    ) -> Reply {
        self.perform(py, async move {
            let left = Deadline::for_closing(Duration::MAX).run(leaving).await;
            left.filter(|_| !has_failed).unwrap_or(Ok(()))
        })
    }

    /// Runs work whose result takes the GIL to build.
    pub(crate) fn call_then<T: Send + 'static>(
        self,
        py: Python<'_>,
        work: impl Work<T>,
        convert: fn(Python<'_>, T) -> Reply,
    ) -> Reply {
        if !self.is_async {
            return convert(py, self.engine.run(py, work)?);
        }
        let future = Box::pin(async move {
            let result = work.await?;
            Ok(Box::new(move |py: Python<'_>| convert(py, result)) as Conversion)
        });
        let call = Call {
            engine: self.engine,
            future: Mutex::new(Some(future)),
        };
        call.into_py_any(py)
    }
}

type Conversion = Box<dyn FnOnce(Python<'_>) -> Reply>;

#[pyclass(module = "rankstore._native")]
pub(crate) struct Call {
    engine: &'static Engine,
    /// The mutex is never locked. It makes the class `Sync`, as PyO3 demands.
    future: Mutex<Option<BoxFuture<'static, Result<Conversion>>>>,
}

#[pymethods]
impl Call {
    fn poll(
        &mut self,
        py: Python<'_>,
        wakeups: &Wakeups,
        id: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let context = self.engine.enter(py)?;
        let future =
            (self.future.get_mut().as_mut()).ok_or_else(|| invalid(py, "the call is over"))?;
        let due = Arc::clone(&wakeups.due);
        let waker = Waker::from(Arc::new(CallWaker { due, id }));
        let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) else {
            self.engine.drive_in_background();
            return Ok(None);
        };
        *self.future.get_mut() = None;
        drop(context);
        Ok(Some((outcome.or_raise(py)?(py)?,)))
    }

    fn close(&mut self) {
        if let Some(future) = self.future.get_mut().take() {
            self.engine.discard(future);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.close();
    }
}

/// The calls of one event loop that are worth polling again.
#[pyclass(frozen, module = "rankstore._native")]
pub(crate) struct Wakeups {
    due: Arc<DueCalls>,
}

/// Both ends stay open while a waker is left, so that a late one raises no SIGPIPE.
struct DueCalls {
    ids: Mutex<Vec<u64>>,
    writer: UnixStream,
    reader: UnixStream,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let ids = Mutex::default();
        let due = Arc::new(DueCalls {
            ids,
            writer,
            reader,
        });
        Ok(Self { due })
    }

    fn fileno(&self) -> RawFd {
        self.due.reader.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        // Reading first leaves no id without a byte that announces it.
        let _ = (&self.due.reader).read(&mut [0; 64]);
        std::mem::take(&mut self.due.ids.lock())
    }
}

struct CallWaker {
    due: Arc<DueCalls>,
    id: u64,
}

impl Wake for CallWaker {
    fn wake(self: Arc<Self>) {
        let mut ids = self.due.ids.lock();
        ids.push(self.id);
        if ids.len() == 1 {
            drop(ids);
            // If the socket is full, the loop is about to wake anyway.
            let _ = (&self.due.writer).write(&[0]);
        }
    }
}

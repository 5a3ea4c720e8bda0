use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::{Error, ErrorKind, Result};

/// A runtime that may be dropped from within another, which a plain one answers with a panic.
#[derive(Debug)]
pub struct OwnedRuntime {
    runtime: Option<Runtime>,
    handle: Handle,
}

impl OwnedRuntime {
    /// With its I/O and timers on.
    pub fn build(builder: &mut Builder) -> io::Result<Self> {
        let runtime = builder.enable_all().build()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    /// For entering it, and spawning on it.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Runs `future`, then ends every task.
    pub fn run_last(mut self, future: impl Future<Output = ()>) {
        if let Some(runtime) = self.runtime.take() {
            runtime.block_on(future);
        }
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Runs work that blocks on a thread of its own.
pub async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let stopped = |_| Error::new(ErrorKind::Closed, "the runtime is shutting down");
    tokio::task::spawn_blocking(work).await.map_err(stopped)?
}

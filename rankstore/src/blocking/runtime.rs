use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

/// A runtime that may be dropped from within another, which a plain one answers with a panic.
#[derive(Debug)]
pub(super) struct OwnedRuntime {
    runtime: Option<Runtime>,
    handle: Handle,
}

impl OwnedRuntime {
    /// Builds the runtime with its I/O and timers on.
    pub(super) fn build(builder: &mut Builder) -> io::Result<Self> {
        let runtime = builder.enable_all().build()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    /// A handle for entering the runtime, and spawning on it.
    pub(super) fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

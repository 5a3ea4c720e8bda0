//! Closes the stores that are still open when the process ends.

use pyo3::prelude::*;

use crate::engine::Engine;

/// Installs the exit hooks. Each process that opens a store calls this once.
pub(crate) fn watch(py: Python<'_>) -> PyResult<()> {
    let hooks = py.import("rankstore._exit")?;
    let arguments = (wrap_pyfunction!(close_all, py)?, watch_status());
    hooks.call_method1("watch", arguments).map(drop)
}

#[pyfunction]
fn close_all(py: Python<'_>, is_dying: bool) -> PyResult<()> {
    let Some(engine) = Engine::existing() else {
        return Ok(());
    };
    engine.run(py, async {
        engine.close_all(is_dying).await;
        Ok(())
    })
}

/// Python's `atexit` is not told the exit status, and so cannot tell `sys.exit(1)` from success. This
/// hook of the C library is, and runs after Python's own hooks and threads are done with their stores.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
fn watch_status() -> bool {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    extern "C" fn hook(status: c_int, _: *mut c_void) {
        if let Some(engine) = Engine::existing() {
            // The exiting thread has lost its thread-local values, which the runtime needs.
            let closing = move || engine.block_on(engine.close_all(status != 0));
            let _ = std::thread::Builder::new()
                .spawn(closing)
                .map(|thread| thread.join());
        }
    }

    // SAFETY: the hook ignores its argument, and Python never unloads an extension module.
    unsafe { on_exit(hook, std::ptr::null_mut()) == 0 }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn watch_status() -> bool {
    false
}

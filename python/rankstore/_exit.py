"""The ways of ending that the native module's own exit hook does not see."""

import atexit
import sys
import traceback

from . import _native


def watch(has_native_hook: bool) -> None:
    if not has_native_hook:
        atexit.register(_close_interpreter)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        # A forked child leaves through os._exit, which runs no hook.
        Finalize(None, _close_child, exitpriority=-1)


def _close_interpreter() -> None:
    # The interpreter keeps an uncaught exception here. At a prompt, that does not end it.
    _native.close_all(is_dying=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def _close_child() -> None:
    """Finalizers are not told how the child ended, but whoever runs them shows it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "multiprocessing.process":
            # Up to Python 3.12.3, any exception is still on its way.
            error = sys.exc_info()[1]
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            return _native.close_all(is_dying=not is_clean)
        if module in ("multiprocessing.popen_fork", "multiprocessing.forkserver"):
            return _native.close_all(is_dying=frame.f_locals.get("code") != 0)

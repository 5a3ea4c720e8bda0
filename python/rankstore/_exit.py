"""The ways of ending that the native module's own exit hook does not see."""

import atexit
import sys
import traceback
from collections.abc import Callable


def watch(close_all: Callable[[bool], None], has_native_hook: bool) -> None:
    """Has `close_all` called as the process ends, with whether the process has failed."""
    if not has_native_hook:
        atexit.register(lambda: close_all(_has_interpreter_failed()))
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        # A forked child leaves through os._exit, which runs no hook.
        Finalize(None, _close_child, args=(close_all,), exitpriority=-1)


def _has_interpreter_failed() -> bool:
    # The interpreter keeps an uncaught exception here. At a prompt, an exception does not end it.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _close_child(close_all: Callable[[bool], None]) -> None:
    """multiprocessing keeps a child's exit code in a local variable, and gives it to no hook."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "multiprocessing.process":
            # Up to Python 3.12.3, any exception is still on its way.
            error = sys.exc_info()[1]
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            return close_all(not is_clean)
        if module in ("multiprocessing.popen_fork", "multiprocessing.forkserver"):
            return close_all(frame.f_locals.get("code") != 0)

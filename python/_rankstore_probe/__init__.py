"""What rankstore's agent has inside a worker. It starts before the worker's script does.

It is outside the package, so that a worker imports nothing else of rankstore.
"""

import os

VARIABLE = "RANKSTORE_PROBE"
# With `standby=1`: the path of the agent's list of lazy imports.
IMPORTS_VARIABLE = "RANKSTORE_PROBE_IMPORTS"
# In a standby: the descriptor of its connection to the agent.
STANDBY_VARIABLE = "RANKSTORE_PROBE_STANDBY"


def start() -> None:
    """Does nothing in a process that the agent has not started itself."""
    if STANDBY_VARIABLE in os.environ:
        try:
            from . import standby

            return standby.start()
        except BaseException:
            # The script would run, beside the worker whose place it is to take.
            os._exit(1)
    imports_file = os.environ.pop(IMPORTS_VARIABLE, None)
    if start_probe() and imports_file:
        from .imports import Recorder

        Recorder(imports_file).start()


def start_probe() -> bool:
    agent, _, address = os.environ.pop(VARIABLE, "").partition(":")
    if agent != str(os.getppid()):
        return False
    try:
        from . import calls, ends

        ends.Ends(address).start()
        calls.Calls(address).start()
    except Exception as error:
        say_it_is_off(error)
    return True


def say(text: str) -> None:
    # The script may have replaced `sys.stderr`, or be stuck while it holds that one's lock.
    os.write(2, f"rankstore: {text}\n".encode(errors="backslashreplace"))


def say_it_is_off(error: Exception) -> None:
    say(f"the probe of rank {os.environ.get('RANK')} is off: {error!r}")

"""Answers rankstore's agent from inside a worker. It starts before the worker's script does.

It is outside the package, so that a worker imports nothing else of rankstore.
"""

import os

VARIABLE = "RANKSTORE_PROBE"


def start() -> None:
    """Does nothing in a process that the agent has not started itself."""
    agent, _, address = os.environ.pop(VARIABLE, "").partition(":")
    if agent == str(os.getppid()):
        try:
            from . import calls, ends

            ends.Ends(address).start()
            calls.Calls(address).start()
        except Exception as error:
            say_it_is_off(error)


def say_it_is_off(error: Exception) -> None:
    line = f"rankstore: the probe of rank {os.environ.get('RANK')} is off: {error!r}\n"
    # The script may have replaced `sys.stderr`, or be stuck while it holds that one's lock.
    os.write(2, line.encode(errors="backslashreplace"))

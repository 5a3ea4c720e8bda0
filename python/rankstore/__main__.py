"""The `rankstore` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would only note Ctrl-C, for after the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())

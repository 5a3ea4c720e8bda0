"""The `rankstore` command."""

import signal
import sys

from . import _native


def _run(arguments: list[str]) -> int:
    try:
        import torch
    except ModuleNotFoundError:
        print(f"error: `run` needs PyTorch, which {sys.executable} lacks", file=sys.stderr)
        return 2
    if torch.__version__ < "2.6.0.dev0":
        print(f"error: `run` needs PyTorch 2.6 or later, not {torch.__version__}", file=sys.stderr)
        return 2
    from .torch._torchrun import command

    return command.main(arguments)


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        return _run(sys.argv[2:])
    # Python's own handler would only note Ctrl-C, for after the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())

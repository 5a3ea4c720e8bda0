"""The entry point that torchrun loads, midway through importing its own rendezvous package."""

import logging
import os
import sys
from collections.abc import Callable

# torchrun says of these flags that only its static backend uses them.
_USED_BY_US = ("node_rank is only used for static", "master_addr is only used for static")


def _is_true_of_us(record: logging.LogRecord) -> bool:
    if not str(record.msg).startswith(_USED_BY_US):
        return True
    words = [*sys.argv, os.environ.get("PET_RDZV_BACKEND", "")]
    return not any(word.rpartition("=")[2] == "rankstore" for word in words)


def load_handler_factory() -> Callable[[object], object]:
    def create_handler(parameters: object) -> object:
        from .torch import _torchrun

        return _torchrun.create_handler(parameters)

    # The second is its logger under `python -m torch.distributed.run`.
    for name in ("torch.distributed.run", "__main__"):
        logging.getLogger(name).addFilter(_is_true_of_us)
    return create_handler

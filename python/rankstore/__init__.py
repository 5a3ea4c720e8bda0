"""The key-value store through which the processes of a distributed job find each other.

`open` chooses a backend by URL. For PyTorch, import `rankstore.torch`.
"""

import atexit as _atexit
import sys as _sys

from . import _native
from ._errors import (
    BadUrlError,
    ClosedError,
    ConnectionLostError,
    CorruptDataError,
    CredentialsRefusedError,
    DisagreementError,
    ExpiredError,
    InvalidArgumentError,
    NotAnIntegerError,
    StoreError,
    StoreIOError,
    StoreResetError,
    StoreTimeoutError,
    SupersededError,
    TooLargeError,
    UnreachableError,
    UnsupportedError,
)
from ._native import FanIn, Group, Ledger, RoundResult, Store, open

__all__ = [
    "BadUrlError",
    "ClosedError",
    "ConnectionLostError",
    "CorruptDataError",
    "CredentialsRefusedError",
    "DisagreementError",
    "ExpiredError",
    "FanIn",
    "Group",
    "InvalidArgumentError",
    "Ledger",
    "NotAnIntegerError",
    "RoundResult",
    "Store",
    "StoreError",
    "StoreIOError",
    "StoreResetError",
    "StoreTimeoutError",
    "SupersededError",
    "TooLargeError",
    "UnreachableError",
    "UnsupportedError",
    "open",
]


@_atexit.register
def _close_at_exit() -> None:
    # The interpreter keeps an uncaught exception here. At a prompt, that does not end it.
    _native.close_all(is_dying=hasattr(_sys, "last_value") and not hasattr(_sys, "ps1"))

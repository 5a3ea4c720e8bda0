"""The key-value store through which the processes of a distributed job find each other.

`open` chooses a backend by URL. For PyTorch, import `rankstore.torch`; for coroutines,
`rankstore.asyncio`.
"""

from . import _native
from ._errors import (
    AbortedError,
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
from ._native import (
    FanIn,
    Generation,
    Group,
    Lease,
    Leases,
    Ledger,
    Membership,
    RoundResult,
    Store,
    open,
)

__version__: str = _native.VERSION

__all__ = [
    "AbortedError",
    "BadUrlError",
    "ClosedError",
    "ConnectionLostError",
    "CorruptDataError",
    "CredentialsRefusedError",
    "DisagreementError",
    "ExpiredError",
    "FanIn",
    "Generation",
    "Group",
    "InvalidArgumentError",
    "Lease",
    "Leases",
    "Ledger",
    "Membership",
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

# Tracebacks and pickles must name no private module.
for _error in (StoreError, *StoreError.__subclasses__()):
    _error.__module__ = __name__

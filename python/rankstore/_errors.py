"""An exception class for each kind of error."""

from collections.abc import Sequence


class StoreError(Exception):
    """The base of all that a store raises."""

    missing_keys: Sequence[str] = ()
    """For a wait that timed out, the keys that never came."""
    missing_ranks: Sequence[int] = ()
    """For a group's call that timed out, the ranks that never came; or those that were lost."""
    outcome_unknown: bool = False
    """Whether a write that failed may have been applied."""
    unknown_option: str | None = None
    """For a URL with an option that its scheme does not take, that option's name."""
    address_in_use: tuple[str, int] | None = None
    """For a handle that cannot host its server because the port is taken, the host and the port."""


class StoreTimeoutError(StoreError, TimeoutError):
    """The deadline passed. See `missing_keys` or `missing_ranks`."""


class UnsupportedError(StoreError):
    """The store lacks the capability."""


class BadUrlError(StoreError, ValueError):
    """The URL, one of its options, or the environment behind it is wrong."""


class NotAnIntegerError(StoreError, ValueError):
    """`add` met a value that is no integer, or overflowed."""


class TooLargeError(StoreError, ValueError):
    """A key, a value or a list of keys is past the store's limit."""


class UnreachableError(StoreError, ConnectionError):
    """No connection could be made."""


class ConnectionLostError(StoreError, ConnectionError):
    """A connection broke during a write, or could not be restored."""


class StoreResetError(StoreError):
    """The store came back without its data."""


class ClosedError(StoreError):
    """The handle was closed, or cannot be used after a fork."""


class CredentialsRefusedError(StoreError):
    """The store refused the user, the password, the token or a certificate."""


class CorruptDataError(StoreError):
    """Stored or received data is malformed."""


class StoreIOError(StoreError, OSError):
    """The system or the store reported some other failure."""


class InvalidArgumentError(StoreError, ValueError):
    """An argument makes no sense, such as a rank that is out of range."""


class DisagreementError(StoreError):
    """The ranks of a group differ in their world size, or in their call."""


class SupersededError(StoreError):
    """A newer process has claimed this rank, or the ledger has been started again."""


class ExpiredError(StoreError):
    """The round's result is no longer kept."""


class AbortedError(StoreError):
    """The generation has ended. The text has the first cause; see also `missing_ranks`."""


_BY_KIND: dict[str, type[StoreError]] = {
    "Timeout": StoreTimeoutError,
    "Unsupported": UnsupportedError,
    "BadUrl": BadUrlError,
    "NotAnInteger": NotAnIntegerError,
    "TooLarge": TooLargeError,
    "Unreachable": UnreachableError,
    "ConnectionLost": ConnectionLostError,
    "StoreReset": StoreResetError,
    "Closed": ClosedError,
    "CredentialsRefused": CredentialsRefusedError,
    "CorruptData": CorruptDataError,
    "Io": StoreIOError,
    "InvalidArgument": InvalidArgumentError,
    "Disagreement": DisagreementError,
    "Superseded": SupersededError,
    "Expired": ExpiredError,
    "Aborted": AbortedError,
}


def of_kind(kind: str, text: str) -> StoreError:
    return _BY_KIND.get(kind, StoreError)(text)


def wrong_type(expected: str, found: object) -> TypeError:
    """Three classes are named `Store`, so the error for the wrong one has its module."""
    name = f"{type(found).__module__}.{type(found).__qualname__}".removeprefix("builtins.")
    return TypeError(f"{expected}, not {name}")

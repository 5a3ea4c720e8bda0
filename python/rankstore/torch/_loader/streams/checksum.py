"""Tells whether a stream begins with the sample that it began with before."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any


def checksum_of(sample: Any) -> int:
    return zlib.crc32(repr(list(_exact_parts(sample))).encode())


def _exact_parts(value: Any) -> Iterator[Any]:
    """Floats and images are left out, since augmenting may change them in a stream that repeats."""
    if isinstance(value, int | str | bytes):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _exact_parts(each)
    elif getattr(value, "ndim", 2) < 2 and "int" in str(getattr(value, "dtype", "")):
        yield value.tolist()

"""An epoch's order of samples for the whole job."""

import array
import re
import zlib
from typing import Any

import torch


class Order:
    """Indices, or the batches of a batch sampler."""

    def __init__(self, items: Any, checksum: int | None = None) -> None:
        self._items, self.length = items, len(items)
        self.digest = None if checksum is None else f"{self.length}:{checksum:08x}"
        self._is_packed = hasattr(items, "tolist")

    def at(self, runs: list[range]) -> list[Any]:
        found: list[Any] = []
        for run in runs:
            part = self._items[run.start : run.stop]
            found += part.tolist() if self._is_packed else part
        return found


def length_in(digest: object) -> int:
    return int(str(digest).partition(":")[0])


def shuffled(length: int, seed: int | None, epoch: int) -> Order:
    if seed is None:
        return Order(range(length))
    generator = torch.Generator().manual_seed(seed + epoch)
    return Order(torch.randperm(length, generator=generator, device="cpu"))


def packed(indices: "array.array[int]") -> Order:
    return Order(indices, zlib.crc32(indices))


def listed(items: list[Any], has_batches: bool) -> Order:
    try:
        if not has_batches:
            return packed(array.array("q", items))
        checksum = 0
        for batch in items:
            checksum = zlib.crc32(array.array("q", [len(batch), *batch]), checksum)
    except (TypeError, OverflowError):
        # A dataset may have keys of any type, and an object's address differs in each process.
        checksum = zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", repr(items)).encode())
    return Order(items, checksum)

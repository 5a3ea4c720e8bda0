"""A loader's `sampler` and `batch_sampler`: this rank's share of the whole current epoch.

Frameworks set the epoch through them, and add no sharding of their own to a `DistributedSampler`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from .indices.source import Indices


class _View:
    """Its other attributes are those of the user's sampler."""

    def __init__(self, loader: Any, given: Any) -> None:
        vars(self).update(_rankstore_loader=loader, _rankstore_given=given)

    def set_epoch(self, epoch: int) -> None:
        self._rankstore_loader.set_epoch(epoch)

    def _batches(self) -> Iterator[list[Any]]:
        source: Indices = self._rankstore_loader._source
        return source.batches_of(self._rankstore_loader.epoch)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if name == "sampler" and isinstance(self, RankBatches):
            return own["_rankstore_loader"].sampler
        if hasattr(given := own.get("_rankstore_given"), name):
            return getattr(given, name)
        if name in ("rank", "num_replicas", "epoch", "seed") and own:
            return getattr(own["_rankstore_loader"], name.replace("num_replicas", "world_size"))
        raise AttributeError(f"the loader's sampler has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if self._rankstore_given is None:
            raise AttributeError(f"the loader was given no sampler on which to set {name!r}")
        setattr(self._rankstore_given, name, value)


class RankSampler(_View, DistributedSampler):
    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._batches())

    def __len__(self) -> int:
        return sum(map(len, self._batches()))


class RankBatches(_View):
    def __iter__(self) -> Iterator[list[Any]]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._rankstore_loader)


def loader_of(sampler: Any) -> Any:
    """Lightning makes a loader anew to predict, from a wrapper with a view's attributes."""
    return getattr(sampler, "__dict__", {}).get("_rankstore_loader")

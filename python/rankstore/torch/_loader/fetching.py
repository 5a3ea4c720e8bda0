"""Has PyTorch's `DataLoader` run the workers, over a dataset of ours that makes whole batches."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

# The arguments of `DataLoader` that say how to fetch, and `collate_fn`.
Options = dict[str, Any]


class StandIn:
    """`get_worker_info().dataset` is this, so it passes attributes on to the user's dataset."""

    def __init__(self, dataset: Any, reader: Any) -> None:
        vars(self).update(_rankstore_dataset=dataset, _rankstore_reader=reader)

    def __len__(self) -> int:
        return len(self._rankstore_dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rankstore_dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._rankstore_dataset, name, value)

    def __reduce__(self) -> tuple[type["StandIn"], tuple[object, ...]]:
        return type(self), (self._rankstore_dataset, self._rankstore_reader)


def _unchanged(batch: Any) -> Any:
    return batch


def plain_loader(dataset: StandIn, options: Options, **more: Any) -> "DataLoader[Any]":
    return DataLoader(dataset, **options | more | {"batch_size": None, "collate_fn": _unchanged})


def iterate(loader: "DataLoader[Any]") -> Any:
    """With no workers and no pinning, a `DataLoader` would only add to each batch's time."""
    if loader.num_workers or loader.pin_memory or loader.timeout:
        return loader
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    return map(loader.dataset.__getitem__, loader.sampler)


class Workers:
    """Keeps a loader with persistent workers from one loop to the next."""

    def __init__(self) -> None:
        self._idle: DataLoader[Any] | None = None
        self._lent: weakref.ref[DataLoader[Any]] | None = None

    def fetch(self, prepare: Callable[["DataLoader[Any] | None"], Any]) -> Iterator[Any]:
        """`prepare` gives the loader to use, and is offered the idle one.

        A loop beside another gets workers of its own, which persist unless it is a look.
        """
        loader, self._idle = prepare(self._idle), None
        is_kept = self._lent is None or self._lent() in (None, loader)
        if is_kept:
            self._lent = weakref.ref(loader)
        try:
            for batch in iterate(loader):
                yield batch
                is_kept = True
        finally:
            if is_kept and loader.persistent_workers:
                self._idle, self._lent = loader, weakref.ref(loader)

"""Has PyTorch's `DataLoader` give each batch with its step, which it otherwise keeps to itself."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

from torch.utils.data import DataLoader, default_collate, default_convert


class Task(NamedTuple):
    step: int
    indices: list[int]


class _Tasks:
    """The sampler. Persistent workers keep one for all epochs."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Task]] = lambda: iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.make()


class _Batches:
    """The dataset. `get_worker_info().dataset` is this, so other attributes are passed on."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        vars(self)["_rankstore_arguments"] = dataset, collate, is_batched

    def __getitem__(self, task: Any) -> Any:
        dataset, collate, is_batched = self._rankstore_arguments
        if not isinstance(task, Task):
            return dataset[task]
        if not is_batched:
            return task.step, collate(dataset[task.indices[0]])
        if get_all := getattr(dataset, "__getitems__", None):
            return task.step, collate(get_all(task.indices))
        return task.step, collate([dataset[index] for index in task.indices])

    def __len__(self) -> int:
        return len(self._rankstore_arguments[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rankstore_arguments[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._rankstore_arguments[0], name, value)

    def __reduce__(self) -> tuple[type["_Batches"], tuple[object, ...]]:
        return _Batches, self._rankstore_arguments


def _unchanged(batch: Any) -> Any:
    return batch


class Fetcher:
    def __init__(self, dataset: Any, is_batched: bool, options: dict[str, Any]) -> None:
        default = default_collate if is_batched else default_convert
        batches = _Batches(dataset, options.pop("collate_fn", None) or default, is_batched)
        fixed = {"batch_size": None, "collate_fn": _unchanged}
        self._new_loader = partial(DataLoader, batches, **fixed, **options)
        # This loader has any persistent workers, and is `None` while a loop uses it.
        self._idle: DataLoader[Any] | None = self._new_loader(sampler=_Tasks())
        self.keeps_order = options.get("in_order", True) or self._idle.num_workers == 0

    def fetch(self, make_tasks: Callable[[], Iterator[Task]]) -> Iterator[tuple[int, Any]]:
        """A loop beside another gets workers of its own, which persist unless it is a look."""
        loader, self._idle = self._idle, None
        is_kept = loader is not None
        if loader is None:
            loader = self._new_loader(sampler=_Tasks())
        cast(_Tasks, loader.sampler).make = make_tasks
        try:
            for batch in loader:
                yield batch
                is_kept = True
        finally:
            if is_kept:
                self._idle = loader

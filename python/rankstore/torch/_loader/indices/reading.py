"""Makes the batch of a step, and gives it with that step, which `DataLoader` keeps to itself."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..fetching import StandIn
from ..randomness import OwnRandom


class Task(NamedTuple):
    step: int
    indices: list[Any]
    # Replicas give one, so that they augment a sample alike.
    seed: int | None


class Tasks:
    """The sampler. Persistent workers keep one for all epochs."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Task]] = lambda: iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.make()


class Reader(NamedTuple):
    collate: Callable[[Any], Any]
    is_batched: bool

    def read(self, dataset: Any, indices: list[Any]) -> Any:
        if not self.is_batched:
            return self.collate(dataset[indices[0]])
        if get_all := getattr(dataset, "__getitems__", None):
            return self.collate(get_all(indices))
        return self.collate([dataset[index] for index in indices])


class Batches(StandIn):
    def __getitem__(self, task: Any) -> Any:
        dataset, reader = self._rankstore_dataset, self._rankstore_reader
        if not isinstance(task, Task):
            return dataset[task]
        if task.seed is None:
            return task.step, reader.read(dataset, task.indices)
        with OwnRandom(task.seed):
            return task.step, reader.read(dataset, task.indices)

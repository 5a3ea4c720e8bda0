import copy
import hashlib
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

import rankstore
from rankstore import _native

from .._store import Store
from .fetching import Fetcher, Task
from .plan import Plan, Progress
from .reports import Reports, disagreement

_STATE_VERSION = 1


class ResumableLoader:
    """A `DataLoader` for the ranks of one job, whose state is the samples that are left.

    Other arguments, such as `num_workers` and `in_order`, go to PyTorch's `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        store: rankstore.Store | Store,
        name: str,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                "ResumableLoader needs a dataset with __len__ and __getitem__, since it resumes "
                f"by index; {type(dataset).__name__} is an iterable dataset, or has no length"
            )
        for option in ("sampler", "batch_sampler"):
            if options.pop(option, None) is not None:
                raise ValueError(f"ResumableLoader takes no {option}; use shuffle and seed")
        if batch_size is not None and operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._store = store.handle if isinstance(store, Store) else store
        if not isinstance(self._store, rankstore.Store):
            found = f"{type(store).__module__}.{type(store).__qualname__}"
            raise TypeError(f"expected a store from rankstore.open(url), not {found}")
        if dist.is_available() and dist.is_initialized():
            rank = dist.get_rank() if rank is None else rank
            world_size = dist.get_world_size() if world_size is None else world_size
        self._rank, self._world_size = _native.place(rank, world_size)
        self.dataset, self._length, self._name = dataset, len(dataset), name
        self._seed = operator.index(seed) if shuffle else None
        self._shape = self._world_size, int(batch_size or 1), bool(drop_last)
        self._fetcher = Fetcher(dataset, batch_size is not None, options)
        self.batch_size, self.drop_last = batch_size, drop_last
        self.num_workers: int = options.get("num_workers", 0)
        self._reports: Reports | None = None
        self._plans_begun = self._iterations = 0
        self._start(0, [range(self._length)])

    @property
    def epoch(self) -> int:
        """The one that the next batch belongs to. It grows by one when a loop runs to its end."""
        return self._epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, also while only a part is left."""
        return Plan([range(self._length)], *self._shape).steps

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch, unless it is the current one."""
        epoch = operator.index(epoch)
        if epoch == self._epoch:
            return
        if self._is_resuming:
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which is in epoch {self._epoch}; "
                "to resume, start the loop at loader.epoch",
                stacklevel=2,
            )
        self._start(epoch, [range(self._length)])

    def state_dict(self) -> dict[str, Any]:
        """What is left once each rank has yielded as many batches as this one has."""
        ranks = [self._progress] * self._world_size
        if self._reports and self._needs_reports and self._progress.count:
            ranks = self._reports.collect(*self._identity, self._progress, self._plan.steps)
        return {
            "version": _STATE_VERSION,
            "length": self._length,
            "seed": self._seed,
            "epoch": self._epoch,
            "unfinished": self._plan.unfinished(ranks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank must load the same state."""
        try:
            if state["version"] != _STATE_VERSION:
                raise ValueError(f"it has version {state['version']}, so use a later rankstore")
            if state["length"] != self._length:
                raise ValueError(
                    f"it is for a dataset of {state['length']} samples, and this has {self._length}"
                )
            if state["seed"] != self._seed:
                orders = _describe(state["seed"]), _describe(self._seed)
                raise ValueError(f"it was saved with {orders[0]}, and this loader has {orders[1]}")
            unfinished = [range(start, end) for start, end in state["unfinished"]]
            bounds = [
                0,
                *(end for run in unfinished for end in (run.start, run.stop)),
                self._length,
            ]
            if bounds != sorted(bounds):
                raise ValueError("its unfinished ranges are out of order, or out of range")
            epoch = operator.index(state["epoch"])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            message = f"the loader {self._name!r} cannot load this state: {cause}"
            raise rankstore.InvalidArgumentError(message) from None
        self._start(epoch, unfinished)
        self._is_resuming = self._plan.steps > 0

    def __iter__(self) -> Iterator[Any]:
        """Yields the rest of the current epoch."""
        if self._has_begun and self._progress.count == self._plan.steps:
            # The last loop took every batch, and did not ask for one more.
            self._start(self._epoch + 1, [range(self._length)])
        self._iterations += 1
        iteration = self._iterations
        if not self._has_begun:
            self._begin()
        order, plan, progress = self._order(), self._plan, self._progress
        before, rank = copy.deepcopy(progress), self._rank

        # It must not hold `self`: in a cycle, persistent workers take seconds each to stop.
        def make_tasks() -> Iterator[Task]:
            for step in before.left_of(plan.steps):
                positions = plan.positions(step, rank)
                yield Task(step, positions if order is None else order[positions].tolist())

        for step, batch in self._fetcher.fetch(make_tasks):
            progress.finish(step)
            if self._reports and self._needs_reports:
                self._reports.send(*self._identity, progress)
            yield batch
            if iteration != self._iterations:
                raise RuntimeError("another loop, set_epoch or load_state_dict has ended this loop")
        self._start(self._epoch + 1, [range(self._length)])

    def _start(self, epoch: int, unfinished: list[range]) -> None:
        self._epoch, self._plan, self._progress = epoch, Plan(unfinished, *self._shape), Progress()
        basis = self._length, self._seed, self._shape, self._needs_reports, epoch, unfinished
        self._digest = hashlib.sha256(repr(basis).encode()).hexdigest()[:16]
        self._has_begun = self._is_resuming = False
        self._iterations += 1

    def _begin(self) -> None:
        if self._reports is None and self._world_size > 1:
            # The group's id tells this run's reports from those of a dead one.
            place = self._rank, self._world_size
            group = rankstore.Group(self._store, f"loader-{self._name}", *place)
            digests = group.all_gather(self._digest)
            group.close()
            for rank, digest in enumerate(digests):
                if digest != digests[0]:
                    raise disagreement(self._name, 0, rank)
            self._reports = Reports(self._store, self._name, group.id, *place)
        self._plans_begun += 1
        self._has_begun, self._is_resuming = True, False

    @property
    def _needs_reports(self) -> bool:
        # In order, the number of a rank's batches says which they were.
        return not self._fetcher.keeps_order

    @property
    def _identity(self) -> tuple[int, str]:
        return self._plans_begun, self._digest

    def _order(self) -> Any:
        if self._seed is None:
            return None
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return torch.randperm(self._length, generator=generator, device="cpu")


def _describe(seed: object) -> str:
    return "shuffle=False" if seed is None else f"shuffle=True and seed={seed}"

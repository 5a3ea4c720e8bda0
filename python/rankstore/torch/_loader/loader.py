import contextlib
import copy
import dataclasses
import hashlib
import itertools
import operator
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

import rankstore
from rankstore import _native
from rankstore._errors import wrong_type

from .._store import Store
from .access import StoreAccess
from .fetching import Fetcher, Task
from .meeting import Meeting
from .plan import Pass, Plan
from .reports import Reports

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
        if not (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")):
            raise wrong_type("dataset must have __getitem__", dataset)
        for option in ("sampler", "batch_sampler"):
            if options.pop(option, None) is not None:
                raise ValueError(f"ResumableLoader takes no {option}; use shuffle and seed")
        if batch_size is not None and _whole("batch_size", batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        handle = store.handle if isinstance(store, Store) else store
        if not isinstance(handle, rankstore.Store):
            raise wrong_type("store must come from rankstore.open(url)", store)
        if not isinstance(name, str):
            raise wrong_type("name must be a str", name)
        _switch("in_order", options.get("in_order"))
        if dist.is_available() and dist.is_initialized():
            rank = dist.get_rank() if rank is None else rank
            world_size = dist.get_world_size() if world_size is None else world_size
        self._rank, self._world_size = _native.place(rank, world_size)
        self.dataset, self._length, self._name = dataset, len(dataset), name
        self._seed = _whole("seed", seed) if _switch("shuffle", shuffle) else None
        self._shape = self._world_size, int(batch_size or 1), _switch("drop_last", drop_last)
        self._fetcher = Fetcher(dataset, batch_size is not None, options)
        self.batch_size, self.drop_last = batch_size, drop_last
        self.num_workers: int = options.get("num_workers", 0)
        self._meeting: Meeting | None = None
        self._reports: Reports | None = None
        if self._world_size > 1:
            self._connect(StoreAccess(handle))
        self._next_number = 0
        # The pass of the open loop that is past its first batch.
        self._running: Pass | None = None
        # The passes of the open loops that are at their first batch, and so may be only looks.
        self._first_steps: list[Pass] = []
        self._start(0, [range(self._length)])

    def _connect(self, access: StoreAccess) -> None:
        place = access, self._name, self._rank, self._world_size
        # In order, the number of a rank's batches says which they were.
        if not self._fetcher.keeps_order:
            self._reports = Reports(*place)
            weakref.finalize(self, self._reports.close)
        self._meeting = Meeting(*place, self._reports.start if self._reports else None)
        weakref.finalize(self, self._meeting.cancel)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It grows by one when a loop runs to its end."""
        return self._current.epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, also while only a part is left."""
        return Plan([range(self._length)], *self._shape).steps

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch, unless it is the current one."""
        epoch = _whole("epoch", epoch)
        if epoch == self.epoch:
            return
        if self._is_resuming:
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which is in epoch {self.epoch}; "
                "to resume, start the loop at loader.epoch",
                stacklevel=2,
            )
        self._start(epoch, [range(self._length)])

    def state_dict(self) -> dict[str, Any]:
        """What is left once each rank has yielded as many batches as this one has."""
        current = self._current
        ranks = [current.progress] * self._world_size
        if self._meeting and self._reports and current.progress.count:
            self._meeting.attend(current.digest, to_save=True)
            ranks = self._reports.collect(current)
        return {
            "version": _STATE_VERSION,
            "length": self._length,
            "seed": self._seed,
            "epoch": current.epoch,
            "unfinished": current.plan.unfinished(ranks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank must load the same state."""
        if not isinstance(state, Mapping):
            raise wrong_type("state must be the dict that state_dict() gave", state)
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
        self._is_resuming = self._pass.plan.steps > 0

    def __iter__(self) -> Iterator[Any]:
        """Yields the rest of the current epoch. A loop that ends at its first batch is a look."""
        base, count = self._pass, self._pass.progress.count
        if 0 < count == base.plan.steps:
            # The last loop took every batch, and did not ask for one more.
            own = self._new_pass(base.epoch + 1, [range(self._length)])
        else:
            own = dataclasses.replace(base, progress=copy.deepcopy(base.progress))
        batches = self._fetch(own)
        try:
            for step, batch in itertools.islice(batches, 1):
                own.progress.finish(step)
                with self._at_first_step(own):
                    yield batch
                self._check(self._pass is base and base.progress.count == count)
                self._begin(own)
            for step, batch in batches:
                own.progress.finish(step)
                self._report(own)
                yield batch
                self._check(self._pass is own)
        finally:
            if self._running is own:
                self._running = None
        self._start(own.epoch + 1, [range(self._length)])

    def _fetch(self, own: Pass) -> Iterator[tuple[int, Any]]:
        order, plan, rank = self._order(own.epoch), own.plan, self._rank
        before = copy.deepcopy(own.progress)

        # The tasks must not hold `self`: in a cycle, persistent workers take seconds each to stop.
        def make_tasks() -> Iterator[Task]:
            for step in before.left_of(plan.steps):
                positions = plan.positions(step, rank)
                yield Task(step, positions if order is None else order[positions].tolist())

        return self._fetcher.fetch(make_tasks)

    def _report(self, own: Pass) -> None:
        if self._reports:
            self._reports.send(own)

    @contextlib.contextmanager
    def _at_first_step(self, own: Pass) -> Iterator[None]:
        """Counts a loop's first batch, unless a running loop shows it to be a look."""
        if self._running is None:
            self._first_steps.append(own)
            self._report(own)
            if self._meeting:
                self._meeting.expect(own.digest)
        try:
            yield
        except GeneratorExit:
            # A look during another loop's first step has replaced that one's report.
            if self._current is own and len(self._first_steps) > 1:
                self._report(self._first_steps[-2])
            raise
        finally:
            self._first_steps = [other for other in self._first_steps if other is not own]
            if self._meeting:
                self._meeting.is_at_first_step = bool(self._first_steps)

    @staticmethod
    def _check(is_current: bool) -> None:
        if not is_current:
            raise RuntimeError("another loop, set_epoch or load_state_dict has ended this loop")

    def _begin(self, own: Pass) -> None:
        """A loop has asked for its second batch, so it is no look."""
        self._pass, self._running, self._first_steps = own, own, []
        self._next_number, self._is_resuming = own.number + 1, False
        if self._reports:
            self._reports.begin(own.number)
        self._report(own)
        if self._meeting:
            self._meeting.attend(own.digest, to_save=False)

    def _start(self, epoch: int, unfinished: list[range]) -> None:
        self._pass, self._first_steps = self._new_pass(epoch, unfinished), []
        self._running, self._is_resuming = None, False
        if self._reports:
            self._reports.leave()

    def _new_pass(self, epoch: int, unfinished: list[range]) -> Pass:
        basis = self._length, self._seed, self._shape, self._fetcher.keeps_order, epoch, unfinished
        digest = hashlib.sha256(repr(basis).encode()).hexdigest()[:16]
        return Pass(self._next_number, epoch, Plan(unfinished, *self._shape), digest)

    @property
    def _current(self) -> Pass:
        """A loop's first batch counts for as long as that loop is open."""
        return self._first_steps[-1] if self._first_steps else self._pass

    def _order(self, epoch: int) -> Any:
        if self._seed is None:
            return None
        generator = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(self._length, generator=generator, device="cpu")


def _whole(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise wrong_type(f"{name} must be an int", value)


def _switch(name: str, value: object) -> bool:
    # Any text would be true, even "False".
    if value not in (True, False, None):
        raise wrong_type(f"{name} must be True or False", value)
    return bool(value)


def _describe(seed: object) -> str:
    return "shuffle=False" if seed is None else f"shuffle=True and seed={seed}"

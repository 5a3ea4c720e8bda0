import contextlib
import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

import rankstore
from rankstore._errors import wrong_type

from .._store import Store
from . import arguments
from .fetching import Options
from .frameworks import accelerate, lightning, trainer
from .indices.source import Indices
from .passes import STATE_VERSION, Pass, Settings, Source, has_length
from .peers import Peers
from .reports import ANSWER, PROGRESS
from .streams.source import Stream
from .views import RankBatches, RankSampler, loader_of

# Frameworks set some of these after the loader is made, so each loop reads them anew.
_OPTIONS = (
    *("collate_fn", "generator", "multiprocessing_context", "num_workers", "persistent_workers"),
    *("pin_memory", "pin_memory_device", "prefetch_factor", "timeout", "worker_init_fn"),
)
# A state depends on these.
_FIXED = "in_order", "name", "num_workers", "rank", "seed", "store", "world_size"


class ResumableLoader(DataLoader):
    """A `DataLoader` for the ranks of one job, whose state is the samples that are left.

    Other arguments, such as `sampler`, `num_workers` and `in_order`, are `DataLoader`'s.
    """

    # accelerate then saves its state with a checkpoint.
    use_stateful_dataloader = True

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
        samplers = {key: options.pop(key, None) for key in ("sampler", "batch_sampler")}
        for original in map(loader_of, list(samplers.values())):
            if original is not None:
                batch_size, shuffle, samplers = original._ordering
        self._ordering: tuple[Any, Any, dict[str, Any]] = batch_size, shuffle, samplers
        if batch_size is not None and arguments.whole("batch_size", batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        shuffle = arguments.switch("shuffle", shuffle)
        argument = arguments.order_argument(dataset, batch_size, shuffle, samplers)
        handle = store.handle if isinstance(store, Store) else store
        if not isinstance(handle, rankstore.Store):
            raise wrong_type("store must come from rankstore.open(url)", store)
        if not isinstance(name, str):
            raise wrong_type("name must be a str", name)
        in_order = arguments.switch("in_order", options.get("in_order", True))
        # Lightning makes a loader anew from the attributes that have its arguments' names.
        self.store, self.name, self.seed = store, name, arguments.whole("seed", seed)
        sampler = samplers.get(argument or "")
        self.rank, self.world_size, has_replicas = arguments.place(rank, world_size, sampler)
        self._is_batched = batch_size is not None or argument == "batch_sampler"
        if options.get("collate_fn") is None:
            options["collate_fn"] = default_collate if self._is_batched else default_convert
        super().__init__(dataset, **options)
        batch_size = None if batch_size is None or argument == "batch_sampler" else int(batch_size)
        drop_last = arguments.switch("drop_last", drop_last)
        # `DataLoader` would want other values for these, and lets none be set.
        self.__dict__.update(batch_size=batch_size, drop_last=drop_last)
        if has_replicas and self.num_workers > 1 and not in_order:
            warnings.warn(
                f"the loader {name!r} keeps its order in spite of in_order=False, since the job "
                "has more processes than ranks, and those of one rank must get the same batches",
                stacklevel=2,
            )
        keeps_order = in_order or has_replicas or self.num_workers == 0
        place = name, self.rank, self.world_size
        settings = Settings(
            *place, batch_size, drop_last, self.seed, self.num_workers, keeps_order, has_replicas
        )
        self._peers = Peers()
        topics: tuple[str, ...]
        if isinstance(dataset, IterableDataset):
            source: Source = Stream(dataset, settings, self._peers)
            topics = PROGRESS, ANSWER
        else:
            source = Indices(dataset, argument, sampler, settings, self._peers)
            topics = () if keeps_order else (PROGRESS,)
        if self.world_size > 1:
            compares = sampler is not None or isinstance(source, Stream)
            self._peers.connect(
                self, handle, place, has_replicas=has_replicas, compares=compares, topics=topics
            )
        self._source = source
        self._placement: accelerate.Placement | None = None
        self._next_number = 0
        # The pass of the open loop that is past its first batch.
        self._running: Pass | None = None
        # The passes of the open loops that are at their first batch, and so may be only looks.
        self._first_steps: list[Pass] = []
        self._start(0)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and "_source" in vars(self):
            raise ValueError(f"{name} cannot be set once the loader is made")
        super().__setattr__(name, value)

    @property
    def sampler(self) -> Any:
        """A stream has none, or Lightning would begin it anew in each epoch."""
        if isinstance(self._source, Stream):
            return None
        return RankSampler(self, self._ordering[2]["sampler"])

    @sampler.setter
    def sampler(self, _: object) -> None:
        """`DataLoader` sets one of its own as it is made, and refuses any later."""

    @property
    def batch_sampler(self) -> Any:
        if isinstance(self._source, Stream) or not self._is_batched:
            return None
        return RankBatches(self, self._ordering[2]["batch_sampler"])

    @batch_sampler.setter
    def batch_sampler(self, _: object) -> None:
        """As for `sampler`."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this in `prepare`, and then neither shards nor wraps the loader."""
        self._placement = accelerate.placement_for(self._source.settings) or self._placement
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """accelerate marks all that it has prepared."""

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It grows by one when a loop runs to its end."""
        return self._current.epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, also while only a part is left."""
        if asker := trainer.asking_for_length():
            trainer.attach(asker, self)
        steps = self._source.steps()
        # A stream's length is an estimate, at which these frameworks would cut its epoch short.
        if isinstance(self._source, Stream):
            if asker:
                return trainer.steps_of_a_stream(asker, steps, self._source.lanes)
            if lightning.asks_for_length():
                raise TypeError("a stream's length is known only at its end")
        return steps

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch, unless it is the current one."""
        epoch = arguments.whole("epoch", epoch)
        if epoch == self.epoch:
            return
        if self._is_resuming:
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which is in epoch {self.epoch}; "
                "to resume, start the loop at loader.epoch",
                stacklevel=2,
            )
        self._start(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What is left once each rank has yielded as many batches as this one has."""
        return self._current.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank must load the same state."""
        if not isinstance(state, Mapping):
            raise wrong_type("state must be the dict that state_dict() gave", state)
        try:
            if state["version"] not in range(1, STATE_VERSION + 1):
                raise ValueError(f"it has version {state['version']}, so use a later rankstore")
            loaded = self._source.resume(self._next_number, operator.index(state["epoch"]), state)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            message = f"the loader {self.name!r} cannot load this state: {cause}"
            raise rankstore.InvalidArgumentError(message) from None
        self._enter(loaded)
        self._is_resuming = self._has_rest(loaded)
        if self._is_counted:
            lightning.align(loaded.steps_before)

    def __iter__(self) -> Iterator[Any]:
        """Yields the rest of the current epoch. A loop that ends at its first batch is a look."""
        if (held := lightning.held_batches()) is not None:
            self._follow_lightning()
        base, count = self._pass, self._pass.count
        if count > len(base.held) == 0 and base.is_at_end:
            # The last loop took every batch, and did not ask for one more.
            own = base.following(self._next_number).fork()
        else:
            own = base.fork()
        own.held = () if held is None else held
        batches = own.batches(self._options())
        if self._placement:
            batches = self._placement.placed(batches, own)
        try:
            # Lightning takes no looks, and may end its epoch after one batch.
            for batch in itertools.islice(batches, int(held is None)):
                # A framework that counts its steps asks for no more after the last.
                self._is_resuming = self._is_resuming and self._has_rest(own)
                with self._at_first_step(own):
                    yield batch
                self._check(self._pass is base and base.count == count)
            # Other ranks may read the report of a stream that has given no batch.
            if own.count or not own.is_at_end:
                self._begin(own)
            for batch in batches:
                self._report(own)
                yield batch
                self._check(self._pass is own)
        except GeneratorExit:
            if self._running is own:
                own.pause()
            raise
        finally:
            if self._running is own:
                self._running = None
        self._enter(own.following(self._next_number))

    def _follow_lightning(self) -> None:
        if lightning.is_evaluating():
            # Its sanity check takes two batches, and the validation after it needs them too.
            self._start(self.epoch)
        elif self._is_counted:
            return
        elif state := lightning.unloaded_state(self):
            self.load_state_dict(state)
        elif not (self._next_number or self._is_resuming):
            # Lightning may make a loader for each epoch.
            self.set_epoch(max(self.epoch, lightning.epoch()))

    @property
    def _is_counted(self) -> bool:
        """Whether `len` is the number of an epoch's steps."""
        return isinstance(self._source, Indices) and has_length(self)

    def _has_rest(self, own: Pass) -> bool:
        return not self._is_counted or own.steps_before + own.count < len(self)

    def _options(self) -> Options:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return options if self._source.settings.keeps_order else options | {"in_order": False}

    def _report(self, own: Pass) -> None:
        if self._peers.reports:
            own.report()
            self._peers.reports.check()

    @contextlib.contextmanager
    def _at_first_step(self, own: Pass) -> Iterator[None]:
        """Counts a loop's first batch, unless a running loop shows it to be a look."""
        meeting = self._peers.meeting
        if self._running is None:
            self._first_steps.append(own)
            self._report(own)
            if meeting:
                meeting.expect(own.digest)
        try:
            yield
        except GeneratorExit:
            # A look during another loop's first step has replaced that one's report.
            if self._current is own and len(self._first_steps) > 1:
                self._first_steps[-2].report()
            raise
        finally:
            self._first_steps = [other for other in self._first_steps if other is not own]
            if meeting:
                meeting.is_at_first_step = bool(self._first_steps)

    @staticmethod
    def _check(is_current: bool) -> None:
        if not is_current:
            raise RuntimeError("another loop, set_epoch or load_state_dict has ended this loop")

    def _begin(self, own: Pass) -> None:
        """A loop has asked for its second batch, so it is no look."""
        self._pass, self._running, self._first_steps = own, own, []
        self._next_number, self._is_resuming = own.number + 1, False
        self._peers.begin(own.number, own.digest, own.report)

    def _start(self, epoch: int) -> None:
        self._enter(self._source.start(self._next_number, epoch))

    def _enter(self, new: Pass) -> None:
        self._pass, self._first_steps = new, []
        self._running, self._is_resuming = None, False
        if self._peers.reports:
            self._peers.reports.leave()

    @property
    def _current(self) -> Pass:
        """A loop's first batch counts for as long as that loop is open."""
        return self._first_steps[-1] if self._first_steps else self._pass

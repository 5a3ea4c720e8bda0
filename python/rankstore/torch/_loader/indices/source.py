import copy
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rankstore

from ..fetching import Options, Workers, plain_loader
from ..meeting import disagreement
from ..passes import STATE_VERSION, Pass, Settings, Source, digest_of, has_length
from ..peers import Peers
from ..randomness import seed_of
from ..reports import PROGRESS
from .order import Order, length_in, shuffled
from .plan import Plan, Progress
from .reading import Batches, Reader, Task, Tasks
from .sampling import Sampling


class Indices(Source):
    """`argument` says where the order comes from: `shuffle`, `sampler`, `batch_sampler` or none."""

    def __init__(
        self, dataset: Any, argument: str | None, sampler: Any, settings: Settings, peers: Peers
    ) -> None:
        self.dataset, self.argument, self.settings, self.peers = dataset, argument, settings, peers
        self._first_length = len(dataset) if has_length(dataset) else None
        self.seed = settings.seed if argument else None
        self.has_batches = argument == "batch_sampler"
        self.sampling: Sampling | None = None
        if sampler is not None:
            self.sampling = Sampling(sampler, dataset, settings.seed, self.has_batches)
        self.workers = Workers()
        # A sampler's `len` may be an estimate, so its latest order counts instead.
        self.drawn_steps: int | None = None

    @property
    def length(self) -> int | None:
        """With a sampler, the dataset may grow between epochs."""
        is_fixed = self.sampling is None or self._first_length is None
        return self._first_length if is_fixed else len(self.dataset)

    def steps(self) -> int:
        if self.drawn_steps is not None and (not self.sampling or self.sampling.has_length):
            return self.drawn_steps
        return self.plan(self.whole(self.sampling.length() if self.sampling else self.length)).steps

    def whole(self, length: int | None) -> list[range]:
        return [range(self.sampling.used_of(length or 0) if self.sampling else length or 0)]

    def plan(self, unfinished: list[range]) -> Plan:
        own = self.settings
        return Plan(unfinished, own.world_size, own.batch_size or 1, own.drop_last)

    def order(self, epoch: int, expected: str | None = None) -> Order:
        if self.sampling is None:
            return shuffled(self.length or 0, self.seed, epoch)
        order = self.sampling.draw(epoch)
        if expected in (None, order.digest):
            return order
        raise rankstore.InvalidArgumentError(
            f"the loader {self.settings.name!r} cannot resume: its sampler gives another order for "
            f"epoch {epoch} than when the state was saved. Give it the same seed and weights as "
            "then, or begin the next epoch with set_epoch"
        )

    def batches_of(self, epoch: int) -> Iterator[list[Any]]:
        """The indices of this rank's steps in a whole epoch."""
        order = self.order(epoch)
        plan = self.plan(self.whole(order.length))
        return map(self.dealer(plan, order), range(plan.steps))

    def dealer(self, plan: Plan, order: Order) -> Callable[[int], list[Any]]:
        """Gives the indices of a step. Persistent workers keep it, so it must not hold `self`."""
        rank, has_batches = self.settings.rank, self.has_batches

        def indices_of(step: int) -> list[Any]:
            items = order.at(plan.positions(step, rank, order.length))
            return items[0] if has_batches else items

        return indices_of

    def start(self, number: int, epoch: int) -> Pass:
        self.drawn_steps = None
        return _Pass(self, number, epoch, None if self.sampling else self.whole(self.length), None)

    def resume(self, number: int, epoch: int, state: Mapping[str, Any]) -> Pass:
        if "streams" in state:
            raise ValueError("it is for an iterable dataset, and this one is read by index")
        if state["length"] != self.length:
            raise ValueError(
                f"it is for a dataset of {state['length']} samples, and this has {self.length}"
            )
        saved = _describe(state.get("from"), state["seed"])
        if saved != (own := _describe(self.sampling and self.argument, self.seed)):
            raise ValueError(f"it was saved with {saved}, and this loader has {own}")
        digest = state["order"] if self.sampling else None
        if self.sampling and digest is None:
            return self.start(number, epoch)
        unfinished = [range(start, end) for start, end in state["unfinished"]]
        length = length_in(digest) if digest else self.length or 0
        bounds = [0, *(end for run in unfinished for end in (run.start, run.stop)), length]
        if bounds != sorted(bounds):
            raise ValueError("its unfinished ranges are out of order, or out of range")
        self.drawn_steps = self.plan(self.whole(length)).steps
        return _Pass(self, number, epoch, unfinished, digest)


def _describe(argument: object, seed: object) -> str:
    if argument:
        return f"a {argument} and seed={seed}"
    return "shuffle=False" if seed is None else f"shuffle=True and seed={seed}"


class _Pass(Pass):
    """Until a sampler has been drawn from, neither what is unfinished nor its digest is known."""

    def __init__(
        self,
        source: Indices,
        number: int,
        epoch: int,
        unfinished: list[range] | None,
        order_digest: str | None,
    ) -> None:
        self._source, self.number, self.epoch = source, number, epoch
        self._order: Order | None = None
        self._order_digest, self._progress = order_digest, Progress()
        self._plan = None if unfinished is None else source.plan(unfinished)
        own = source.settings
        shape = own.world_size, own.batch_size or 1, own.drop_last, own.keeps_order
        self._basis = digest_of(
            source.length, source.argument, source.seed, shape, epoch, unfinished
        )

    @property
    def count(self) -> int:
        return self._progress.count

    @property
    def digest(self) -> str:
        return f"{self._basis}-{self._order_digest}"

    @property
    def steps_before(self) -> int:
        if self._plan is None:
            return 0
        whole = self._source.drawn_steps
        return (self._source.steps() if whole is None else whole) - self._plan.steps

    @property
    def is_at_end(self) -> bool:
        return self._plan is not None and self.count == self._plan.steps

    def _trained(self) -> Progress:
        return self._progress.rewound_to(self.count - len(self.held))

    def fork(self) -> Pass:
        own = copy.copy(self)
        own._progress, own.held = self._trained(), ()
        if own._order is None and not own.is_at_end:
            source = self._source
            own._order = source.order(self.epoch, self._order_digest)
            own._order_digest = own._order.digest
            if own._plan is None:
                own._plan = source.plan(source.whole(own._order.length))
                source.drawn_steps = own._plan.steps
        return own

    def following(self, number: int) -> Pass:
        return self._source.start(number, self.epoch + 1)

    def batches(self, options: Options) -> Iterator[Any]:
        source, plan, order, before = self._source, self._plan, self._order, self._trained()
        if plan is None or order is None:
            return
        own, epoch = source.settings, self.epoch
        indices_of = source.dealer(plan, order)

        def make_tasks() -> Iterator[Task]:
            for step in before.left_of(plan.steps):
                seed = None
                if own.has_replicas:
                    seed = seed_of(own.seed, epoch, own.rank, plan.steps - step)
                yield Task(step, indices_of(step), seed)

        def prepare(loader: Any) -> Any:
            if loader is None:
                is_batched = own.batch_size is not None or source.has_batches
                batches = Batches(source.dataset, Reader(options["collate_fn"], is_batched))
                loader = plain_loader(batches, options, sampler=Tasks())
            loader.sampler.make = make_tasks
            return loader

        for step, batch in source.workers.fetch(prepare):
            self._progress.finish(step)
            yield batch

    def report(self) -> None:
        # In order, the number of a rank's batches says which they were.
        if (reports := self._source.peers.reports) and not self._source.settings.keeps_order:
            reports.send(self.number, PROGRESS, json.dumps([self.digest, vars(self._progress)]))

    def pause(self) -> None:
        """Each step's report has all that another rank needs."""

    def state(self) -> dict[str, Any]:
        source = self._source
        state: dict[str, Any] = {"version": 1, "length": source.length, "seed": source.seed}
        state["epoch"] = self.epoch
        if source.sampling:
            state |= {
                "version": STATE_VERSION,
                "from": source.argument,
                "order": self._order_digest,
            }
        return state | {"unfinished": self._plan and self._plan.unfinished(self._of_all_ranks())}

    def _of_all_ranks(self) -> list[Progress]:
        """Each rank's progress when it had trained on as many batches as this one has."""
        own, trained = self._source.settings, self._trained()
        if own.keeps_order or own.world_size == 1 or not trained.count:
            return [trained] * own.world_size
        count = trained.count

        def read(rank: int, report: bytes) -> Progress | None:
            digest, fields = json.loads(report)
            progress = Progress(**fields)
            if digest == self.digest and progress.count >= count:
                return progress.rewound_to(count)
            # One batch may have been a look at another epoch.
            if digest != self.digest and progress.count > 1:
                raise disagreement(own.name, (rank, digest), (own.rank, self.digest))
            return None

        reports = self._source.peers.met(self.digest, to_save=True)
        return reports.gather(self.number, count, trained, read, asks=False)

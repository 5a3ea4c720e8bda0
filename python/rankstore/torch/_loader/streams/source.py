import copy
import itertools
import json
import logging
import operator
from collections.abc import Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

import rankstore

from ..agreement import first_of_the_run
from ..fetching import Options, Workers, iterate, plain_loader
from ..passes import STATE_VERSION, Pass, Settings, Source, digest_of
from ..peers import Peers
from ..randomness import seed_of, seeds_of_the_program
from ..reports import ANSWER
from . import snapshots
from .feed import Feed, Item
from .history import History
from .lane import Opener
from .lengths import Lengths
from .position import Lane, Position
from .reading import Batches, Reader

_log = logging.getLogger("rankstore")


class Stream(Source):
    def __init__(self, dataset: Any, settings: Settings, peers: Peers) -> None:
        self.dataset, self.settings, self.peers = dataset, settings, peers
        self.lanes = max(1, settings.workers)
        self._workers, self._opener = Workers(), Opener()
        # The epoch for whose start the dataset's copies need no state loaded.
        self.live_epoch: int | None = None
        self._proposed_seeds = seeds_of_the_program(for_workers=settings.workers > 0)
        self._seeds: tuple[int, ...] = ()

    def steps(self) -> int:
        full, tail = divmod(len(self.dataset), self.settings.batch_size or 1)
        return full + (tail > 0 and not self.settings.drop_last)

    def start(self, number: int, epoch: int) -> Pass:
        self.live_epoch = None
        return _Pass(self, number, epoch, 0, [])

    def resume(self, number: int, epoch: int, state: Mapping[str, Any]) -> Pass:
        if "unfinished" in state:
            raise ValueError("it is for a dataset that is read by index, and this one is iterable")
        own, positions = self.settings, list(map(Position.from_lists, state["streams"]))
        if state["seed"] != own.seed:
            raise ValueError(f"it was saved with seed={state['seed']}, and this has {own.seed}")
        steps = operator.index(state["steps"]) if positions else 0
        for what, saved, now in [
            ("world_size", len(positions), own.world_size),
            *(("num_workers", len(position.lanes), self.lanes) for position in positions),
        ]:
            if positions and saved != now:
                is_anew = all(each.is_start for each in positions)
                if is_anew or not steps and hasattr(self.dataset, "set_epoch"):
                    return self.start(number, epoch)
                raise ValueError(
                    f"it was saved in epoch {epoch} with {what}={saved}, and this loader has "
                    f"{own.workers if what == 'num_workers' else now}. An iterable dataset splits "
                    "itself among ranks and workers, so what is left of it cannot be split anew. "
                    f"Resume with {what}={saved}"
                )
        if positions:
            _check_snapshots(positions[own.rank])
            self._seeds = positions[own.rank].seeds
        self.live_epoch = None
        return _Pass(self, number, epoch, steps, positions)

    def fetch(
        self, epoch: int, start: Position, options: Options
    ) -> Iterator[tuple[Position, list[Any]]]:
        """Yields each new position, with a list of the batch that led there, if one did."""
        position = start = start._replace(seeds=self._own_seeds())
        resumes, self.live_epoch = not start.is_start and epoch != self.live_epoch, None

        def prepare(loader: Any) -> Any:
            # Persistent workers can be told an epoch, but not a position.
            if loader is None or resumes:
                loader = self._loader(epoch, start, options, is_repeat=False)
            loader.dataset._rankstore_reader.turn_to(self.dataset, epoch, resumes)
            return loader

        for number, lane, *batch in filter(None, self._workers.fetch(prepare)):
            before, position = position, position.after(number, Lane(*lane))
            if not batch:
                position = position._replace(last=before.last)
            yield position, batch

    def repeat(self, epoch: int, options: Options) -> Iterator[Any]:
        """The stream from its start, again and again, and in order so that it can be resumed."""
        options = {name: value for name, value in options.items() if name != "in_order"}
        start = Position.start(self.lanes, self._own_seeds())
        while True:
            loader = self._loader(epoch, start, options, is_repeat=True)
            loader.dataset._rankstore_reader.turn_to(self.dataset, epoch, False)
            is_empty = True
            for _, _, *batch in iterate(loader):
                is_empty &= not batch
                yield from batch
            if is_empty:
                raise rankstore.InvalidArgumentError(
                    f"the loader {self.settings.name!r} has no batch for rank "
                    f"{self.settings.rank}: its stream gives none, and that of another rank does"
                )

    def _own_seeds(self) -> tuple[int, ...]:
        """They follow the program's seeding, since a dataset may need the same draws on all ranks,
        to shuffle before it splits itself, or other draws on each."""
        if not self._seeds:
            own, seeds = self.settings, json.dumps(self._proposed_seeds)
            if own.has_replicas:
                seeds = first_of_the_run(f"seeds/{own.name}/{own.rank}", seeds) or seeds
            self._seeds = tuple(json.loads(seeds))
        return self._seeds

    def _loader(self, epoch: int, start: Position, options: Options, is_repeat: bool) -> Any:
        own, given = self.settings, options["generator"]
        reader = Reader(own, options, start, self._opener, is_repeat)
        # `get_worker_info().seed` comes from this, and stays while a worker persists.
        turn = 0 if options["persistent_workers"] else epoch
        seed = seed_of(start.seeds, own.seed, turn, given and given.initial_seed())
        generator = torch.Generator().manual_seed(seed)
        return plain_loader(Batches(self.dataset, reader), options, generator=generator)


def _check_snapshots(position: Position) -> None:
    for lane in position.lanes:
        if lane.snapshot:
            snapshots.loads(lane.snapshot)


class _Pass(Pass):
    """`positions` has those of all ranks at `step`, or is empty for a new stream."""

    def __init__(
        self, source: Stream, number: int, epoch: int, step: int, positions: list[Position]
    ) -> None:
        own = source.settings
        self._source, self.number, self.epoch = source, number, epoch
        self._first_step, self._first_positions = step, positions
        start = positions[own.rank] if positions else Position.start(source.lanes)
        self._history = History(step, start, own.world_size > 1)
        self._digest = digest_of("stream", own.seed, own.world_size, source.lanes, epoch, step)
        self._lengths = Lengths(own, source.peers, number, self._digest)
        # Forks share the one feed in this, so that a look leaves its batch to the next loop.
        self._feeds: list[Feed] = []

    @property
    def count(self) -> int:
        return self._history.step - self._first_step

    @property
    def digest(self) -> str:
        return self._digest

    @property
    def steps_before(self) -> int:
        return self._first_step

    @property
    def is_at_end(self) -> bool:
        step = self._history.step
        return self.count > 0 and self._feeds[0].reaches(step) and self._feeds[0].at(step) is None

    def fork(self) -> Pass:
        own = copy.copy(self)
        own._history, own.held = self._history.until(self._history.step - len(self.held)), ()
        return own

    def following(self, number: int) -> Pass:
        if not (self._first_step or self._history.position.repeats):
            self._source.live_epoch = self.epoch + 1
        return _Pass(self._source, number, self.epoch + 1, 0, self._lengths.next_starts)

    def batches(self, options: Options) -> Iterator[Any]:
        history, source = self._history, self._source
        if not (self._feeds and self._feeds[0].reaches(history.step)):
            items = _items(
                source, self._lengths, self.epoch, history.step, history.position, options
            )
            self._feeds[:] = [Feed(history.step, items)]
        feed, is_first = self._feeds[0], True
        while item := feed.at(history.step):
            feed.drop_before(history.step - len(self.held) - 1)
            history.add(item.position)
            # A look may change the batch that it gets.
            is_exposed = is_first and isinstance(item.batch, MutableMapping | list)
            yield copy.copy(item.batch) if is_exposed else item.batch
            is_first = False

    def report(self) -> None:
        if reports := self._source.peers.reports:
            reports.answer_with(self.number, partial(self._history.answer, self._digest))

    def pause(self) -> None:
        if reports := self._source.peers.reports:
            answer = self._history.answer(self._digest, self._history.step - len(self.held))
            reports.send(self.number, ANSWER, answer or "", waits=False)

    def state(self) -> dict[str, Any]:
        step = self._history.step - len(self.held)
        positions = self._first_positions
        if step > self._first_step:
            positions = self._of_all_ranks(step)
        return {
            "version": STATE_VERSION,
            "seed": self._source.settings.seed,
            "epoch": self.epoch,
            "steps": step,
            "streams": [position.as_lists() for position in positions],
        }

    def _of_all_ranks(self, step: int) -> list[Position]:
        own, position = self._source.settings, self._history.until(step).position
        # A state that would not load must fail now, and not when it is needed.
        _check_snapshots(position)
        if own.world_size == 1:
            return [position]
        reports = self._source.peers.met(self._digest, to_save=True)

        def read(rank: int, answer: bytes) -> Position | None:
            digest, answered, saved = json.loads(answer)
            if (digest, answered) != (self._digest, step):
                return None
            if saved is None:
                raise RuntimeError(
                    f"{reports.cannot_save(step)}, and rank {rank} is too far ahead to know where "
                    "it was then; call state_dict() on all ranks, and have them wait for each other"
                )
            return Position.from_lists(saved)

        reports.send(self.number, ANSWER, self._history.answer(self._digest, step) or "")
        return reports.gather(self.number, step, position, read, asks=True)


def _items(
    source: Stream, lengths: Lengths, epoch: int, step: int, start: Position, options: Options
) -> Iterator[Item]:
    """The rank's own batches, and then repeats for as long as another rank has one of its own."""
    position = start
    if not start.repeats:
        for position, batch in source.fetch(epoch, start, options):
            if batch:
                step += 1
                lengths.tell(step)
                yield Item(batch[0], position)
    lengths.tell(step - start.repeats, position.carried_over())
    repeats = itertools.islice(source.repeat(epoch, options), start.repeats, None)
    while (longer := lengths.longer_than(step)) is not None:
        if position.repeats == start.repeats:
            _log.warning(
                "the loader %r repeats batches on rank %d, whose stream has ended after %d, "
                "while that of rank %d goes on",
                *(source.settings.name, source.settings.rank, step - start.repeats, longer),
            )
        step, position = step + 1, position._replace(repeats=position.repeats + 1)
        yield Item(next(repeats), position)

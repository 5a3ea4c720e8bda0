"""Times our loader beside torchdata's `StatefulDataLoader`, on samples that cost nothing."""

import collections
import importlib
import importlib.metadata
import itertools
import logging
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler

import rankstore.torch

RUNS, BATCH = 7, 64
LONG = 10_000_000
FORK = multiprocessing.get_context("fork")
Make = Callable[[], dict[str, Any]]


class Stream(IterableDataset):  # type: ignore[misc]
    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.length))


class Stateful(Stream):
    position = 0

    def __iter__(self) -> Iterator[int]:
        while self.position < self.length:
            self.position += 1
            yield self.position - 1

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def shuffled(length: int) -> dict[str, Any]:
    return {"dataset": range(length), "shuffle": True}


def weighted(length: int) -> dict[str, Any]:
    # Without a seed, the peer would resume in another order.
    generator = torch.Generator().manual_seed(0)
    sampler = WeightedRandomSampler(torch.arange(1, length + 1), length, generator=generator)
    return {"dataset": range(length), "sampler": sampler}


def distributed(length: int) -> dict[str, Any]:
    return {"dataset": range(length), "sampler": DistributedSampler(range(length), 1, 0)}


DATA: dict[str, Callable[[int], dict[str, Any]]] = {
    "`shuffle=True`": shuffled,
    "a weighted sampler": weighted,
    "a `DistributedSampler`": distributed,
    "a stream": lambda length: {"dataset": Stream(length)},
    "a stream with a state": lambda length: {"dataset": Stateful(length)},
}


def ours(**arguments: Any) -> Any:
    place: dict[str, Any] = {"name": "train", "rank": 0, "world_size": 1, "batch_size": BATCH}
    return rankstore.torch.ResumableLoader(store=rankstore.open("hash://"), **place, **arguments)


def peers(**arguments: Any) -> Any:
    module = importlib.import_module("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(batch_size=BATCH, **arguments)


def microseconds_for_a_batch(new: Callable[..., Any], make: Make, workers: int) -> float:
    loader, began = new(num_workers=workers, **make()), time.perf_counter()
    sizes = collections.Counter(map(len, loader))
    seconds = time.perf_counter() - began
    assert list(sizes) == [BATCH]
    return 1e6 * seconds / sizes[BATCH]


def deep_state(new: Callable[..., Any], make: Make) -> tuple[Any, list[int]]:
    """That after nine tenths of an epoch, and the batch that follows."""
    batches = iter(loader := new(**make()))
    collections.deque(itertools.islice(batches, LONG * 9 // 10 // BATCH), 0)
    return loader.state_dict(), next(batches).tolist()


def milliseconds_to_resume(new: Callable[..., Any], make: Make, saved: Any) -> float:
    loader, began = new(**make()), time.perf_counter()
    loader.load_state_dict(saved[0])
    batch = next(iter(loader))
    seconds = time.perf_counter() - began
    assert batch.tolist() == saved[1]
    return 1e3 * seconds


def in_a_fork(measure: Callable[[], float]) -> float:
    """So that no run inherits another's memory."""
    result = FORK.Value("d")
    child = FORK.Process(target=lambda: setattr(result, "value", measure()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return float(result.value)


def row(name: str, unit: str, sides: list[Callable[[], float]]) -> None:
    runs = [list(map(in_a_fork, sides)) for _ in range(RUNS)]
    own, peer = map(statistics.median, zip(*runs, strict=True))
    print(f"| {name} | {own:.4g} {unit} | {peer:.4g} {unit} | {peer / own:.2f}x |", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    # Each side imports something at its first use.
    for new in ours, peers:
        next(iter(new(dataset=range(1))))
    version = importlib.metadata.version("torchdata")
    print(f"\nMedians of {RUNS} runs. PyTorch {torch.__version__}, torchdata {version}.\n")
    print("| The loader | Ours | Peer | Peer / ours |\n|---|--:|--:|--:|")
    for name, data in DATA.items():
        for workers, batches in (0, 20_000), (2, 2000):
            measure = partial(microseconds_for_a_batch, make=partial(data, BATCH * batches))
            sides = [partial(measure, new, workers=workers) for new in (ours, peers)]
            row(f"A batch, {name}{', two workers' if workers else ''}", "µs", [*sides])
    for name, data in DATA.items():
        make = partial(data, LONG)
        resume = milliseconds_to_resume
        sides = [partial(resume, new, make, deep_state(new, make)) for new in (ours, peers)]
        row(f"Resuming, {name}", "ms", [*sides])


if __name__ == "__main__":
    main()

"""Random numbers that depend on a seed alone, for code that draws from the global generators."""

import hashlib
import importlib.util
import pickle
import random
from collections.abc import Callable
from typing import Any

import torch

# How to read and how to replace the state of each global generator.
_GLOBALS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (random.getstate, random.setstate),
    (torch.default_generator.get_state, torch.default_generator.set_state),
]
_numpy = importlib.util.find_spec("numpy") and importlib.import_module("numpy.random")
if _numpy:
    _GLOBALS.append((_numpy.get_state, _numpy.set_state))
    # This takes a hundredth of the time, and a stream pays it for each batch.
    if hasattr(_numpy, "set_bit_generator"):
        _GLOBALS[-1] = _numpy.get_bit_generator, _numpy.set_bit_generator


def seed_of(*parts: object) -> int:
    """It has 32 bits, the most that numpy takes."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def seeds_of_the_program(for_workers: bool) -> list[int]:
    """One for each global generator. They are equal on ranks that the program has seeded alike."""
    # PyTorch seeds all of a worker's generators from its own.
    if for_workers:
        return [seed_of(torch.initial_seed())] * 3
    of_python, _, of_numpy = state_of_globals()
    return [seed_of(of_python), seed_of(torch.initial_seed()), seed_of(of_numpy)]


def state_of_globals() -> tuple[object, object, object]:
    """It stays equal until something draws from one of them."""
    of_numpy = pickle.dumps(_numpy and _numpy.get_state())
    return random.getstate(), torch.default_generator.get_state().tolist(), of_numpy


class OwnRandom:
    """In a `with` block, the global generators are these. The program's own do not move."""

    def __init__(self, *seeds: int) -> None:
        """It takes one seed for all, or those of Python, PyTorch and numpy."""
        of_python, of_torch, of_numpy = seeds * 3 if len(seeds) == 1 else seeds
        self._absent = [get() for get, _ in _GLOBALS]
        if _numpy and isinstance(self._absent[-1], _numpy.BitGenerator):
            self._absent[-1] = _numpy.MT19937()
        with self:
            random.seed(of_python)
            torch.default_generator.manual_seed(of_torch)
            if _numpy:
                _numpy.seed(of_numpy)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self:
                return function(*arguments)

        return call

    def _swap(self, *_error: object) -> None:
        states, self._absent = self._absent, [get() for get, _ in _GLOBALS]
        for (_, put), state in zip(_GLOBALS, states, strict=True):
            put(state)

    __enter__ = __exit__ = _swap

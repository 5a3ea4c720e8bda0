"""Keeps one epoch of a user's sampler or stream from changing the next.

A resumed run has not been through the earlier epochs, and must give the same order without them.
"""

import contextlib
import copy
import operator
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from .randomness import seed_of

# A sampler's attributes of these names are the data, which it does not shuffle.
_DATA = "dataset", "data_source"


def parts_of(whole: Any) -> list[Any]:
    """A sampler or a stream, and those that it wraps."""
    parts = [whole] if hasattr(whole, "__dict__") else []
    for part in parts:
        for name, value in vars(part).items():
            is_several = isinstance(value, list | tuple) and value and _is_part(value[0], whole)
            for each in value if is_several else [value]:
                is_data = name in _DATA and not isinstance(whole, IterableDataset)
                if _is_part(each, whole) and not is_data and not any(each is p for p in parts):
                    parts.append(each)
    return parts


def _is_part(thing: Any, whole: Any) -> bool:
    if isinstance(whole, IterableDataset):
        return isinstance(thing, IterableDataset)
    is_data = isinstance(thing, Dataset) or hasattr(thing, "__getitem__")
    return hasattr(thing, "__iter__") and hasattr(thing, "__dict__") and not is_data


def numbers_of(part: Any) -> dict[str, int]:
    """Its attributes that could count epochs."""
    found = {
        name: value for owner in type(part).__mro__[::-1] for name, value in vars(owner).items()
    }
    found |= {**vars(part), "epoch": getattr(part, "epoch", None)}
    return {name: value for name, value in found.items() if type(value) is int}


class EpochSetter:
    def __init__(self) -> None:
        self._has_set = False

    def set(self, part: Any, epoch: int) -> int:
        """Gives the epoch that it has set. A program that makes a loader for each epoch has set
        that itself, and it stands for the loader's first."""
        if not hasattr(part, "set_epoch"):
            return epoch
        self._has_set |= epoch != 0
        before = {} if self._has_set else numbers_of(part)
        part.set_epoch(epoch)
        for name, own in before.items():
            if own > 0 and getattr(part, name) == 0:
                part.set_epoch(own)
                return own
        return epoch


@contextlib.contextmanager
def changed(thing: object, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(thing, name) for name in attributes}
    vars(thing).update(attributes)
    try:
        yield
    finally:
        vars(thing).update(before)


@contextlib.contextmanager
def own_generators(parts: list[Any], shift: int) -> Iterator[None]:
    """Lends them copies of their generators, which without a shift draw as the originals would."""
    with contextlib.ExitStack() as changes:
        copies: dict[int, Any] = {}
        for part in parts:
            lent = {
                name: copies.setdefault(id(own), shifted)
                for name, own in vars(part).items()
                if (shifted := _shifted(own, shift)) is not None
            }
            changes.enter_context(changed(part, lent))
        yield


def _shifted(own: Any, shift: int) -> Any:
    numpy = sys.modules.get("numpy.random")
    if isinstance(own, torch.Generator):
        return torch.Generator(own.device).manual_seed((own.initial_seed() + shift) % 2**64)
    makers: dict[type, Any] = {random.Random: random.Random}
    if numpy:
        makers |= {numpy.Generator: numpy.default_rng, numpy.RandomState: numpy.RandomState}
    if type(own) not in makers:
        return None
    twin = copy.deepcopy(own)
    return makers[type(own)](seed_of(twin.random(), shift)) if shift else twin


@contextlib.contextmanager
def orders_kept(parts: list[Any], *, is_deep: bool) -> Iterator[None]:
    """Undoes the shuffling of their lists. `is_deep` adds nested lists, arrays and tensors."""
    with contextlib.ExitStack() as undo:
        for part in parts:
            for name, value in vars(part).items():
                if is_deep and name in _DATA:
                    continue
                if type(value) is list or is_deep and _is_array(value):
                    undo.callback(_bind_again, part, name, value, is_deep)
                    undo.callback(_put_back, value, _copied(value))
                for nested in _sequences_within(value) if is_deep else ():
                    undo.callback(_put_back, nested, _copied(nested))
        yield


def _is_array(value: Any) -> bool:
    """Of indices, that is."""
    kind = str(getattr(value, "dtype", ""))
    return type(value).__name__ in ("ndarray", "Tensor") and value.ndim == 1 and "int" in kind


def _copied(sequence: Any) -> Any:
    return sequence.clone() if isinstance(sequence, torch.Tensor) else sequence.copy()


def _sequences_within(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
        if isinstance(first := next(iter(inner), None), list | dict) or _is_array(first):
            for each in inner:
                if type(each) is list or _is_array(each):
                    yield each
                yield from _sequences_within(each)


def _put_back(sequence: Any, before: Any) -> None:
    if type(sequence) is not list:
        if (sequence != before).any():
            sequence[:] = before
    elif len(sequence) == len(before) and not all(map(operator.is_, sequence, before)):
        if _has_the_same_items(sequence, before):
            sequence[:] = before


def _has_the_same_items(one: list[Any], other: list[Any]) -> bool:
    return set(map(id, one)) == set(map(id, other))


def _bind_again(part: object, name: str, before: Any, is_any_change_its_own: bool) -> None:
    """While a stream is open, the program too may give it another list."""
    now: Any = vars(part).get(name)
    if now is not before and type(now) is type(before) and len(now) == len(before):
        if is_any_change_its_own or _has_the_same_items(now, before):
            vars(part)[name] = before

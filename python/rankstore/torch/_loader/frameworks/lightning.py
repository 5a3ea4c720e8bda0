"""Lightning saves and loads a loader's state by itself, but counts batches in its own way."""

from collections.abc import Sized
from typing import Any

from .callers import caller


def held_batches() -> Sized | None:
    """If Lightning runs the loop, its list of the batches that it has read ahead."""
    fetcher = caller(".loops.fetchers", "__next__")
    return None if fetcher is None else getattr(fetcher, "batches", ())


def is_evaluating() -> bool:
    return caller(".loops.evaluation_loop", "run") is not None


def asks_for_length() -> bool:
    return caller("fabric.utilities.data", "sized_len", "dataloader") is not None


def _fit_loop() -> Any:
    return caller(".loops.fit_loop", "setup_data") or caller(".loops.fit_loop", "advance")


def epoch() -> int:
    loop = _fit_loop()
    return int(loop.epoch_progress.current.processed) if loop else 0


def unloaded_state(loader: object) -> Any:
    """Lightning loads none from the end of one of its epochs, though the loader may be midway."""
    loop = _fit_loop()
    if not (loop and loop._combined_loader_states_to_load):
        return None
    states = loop._combined_loader_states_to_load
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    for number, each in enumerate(stateful[: len(states)]):
        if each is loader:
            state, states[number] = states[number], None
            return state
    return None


def align(steps_before: int) -> None:
    """Lightning ends an epoch by its own count of batches, which was that of the saved run."""
    loop = caller(".loops.fit_loop", "_load_combined_loader_states")
    if loop is not None and len(loop._combined_loader.flattened) == 1:
        batches = loop.epoch_loop.batch_progress.current
        shift = steps_before - batches.ready
        for name in "ready", "started", "processed", "completed":
            setattr(batches, name, getattr(batches, name) + shift)

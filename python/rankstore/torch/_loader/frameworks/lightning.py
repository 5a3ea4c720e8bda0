"""Lightning saves and loads a loader's state by itself, but counts batches in its own way."""

from collections.abc import Sized

from .callers import caller


def held_batches() -> Sized:
    """Lightning's list of the batches that it has read ahead, as it does without a length."""
    held: Sized = getattr(caller(".loops.fetchers", "__next__"), "batches", ())
    return held


def align(steps_before: int) -> None:
    """Lightning ends an epoch by its own count of batches, which was that of the saved run."""
    loop = caller(".loops.fit_loop", "_load_combined_loader_states")
    if loop is not None and len(loop._combined_loader.flattened) == 1:
        batches = loop.epoch_loop.batch_progress.current
        shift = steps_before - batches.ready
        for name in "ready", "started", "processed", "completed":
            setattr(batches, name, max(0, getattr(batches, name) + shift))

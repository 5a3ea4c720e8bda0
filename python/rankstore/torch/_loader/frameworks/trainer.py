"""transformers' `Trainer` keeps no loader's state. It resumes by skipping a count of batches, which
is wrong out of order and on another number of ranks. So the loader takes that part over."""

import math
import warnings
import weakref
from typing import Any

import torch

from .callers import caller

# The state's key among `stateful_callbacks`, which the Trainer writes to `trainer_state.json`.
_KEY = "ResumableLoader"
_METHODS = "_save_checkpoint", "_init_training_state", "get_resumed_dataloader", "_run_epoch"


def asking_for_length() -> Any:
    """The Trainer asks its training loader's length just before it reads the checkpoint."""
    return caller("transformers.trainer", "set_initial_training_values")


def steps_of_a_stream(trainer: Any, estimate: int, lanes: int) -> int:
    """The Trainer ends an epoch at the length, so it gets one that no rank's stream reaches."""
    if trainer.args.max_steps > 0:
        raise TypeError("a stream's length is known only at its end")
    longest = trainer.accelerator.gather(torch.tensor([estimate], device=trainer.args.device))
    return int(longest.max()) + lanes


def attach(trainer: Any, loader: Any) -> None:
    if not all(hasattr(type(trainer), name) for name in _METHODS):
        warnings.warn(
            f"this version of transformers does not save the loader {loader.name!r}, so it resumes "
            "exactly only in order, and on as many ranks; upgrade transformers",
            stacklevel=2,
        )
        return
    resumption = _Resumption(trainer, loader)
    for name in _METHODS:
        setattr(trainer, name, getattr(resumption, name))


class _Resumption:
    """Its methods stand in for the Trainer's of the same names."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        # In a cycle with the Trainer, the loader's workers would take seconds to stop.
        self._owner, self._loader, self._class = weakref.ref(trainer), loader, type(trainer)
        self._has_loaded, self._epoch_shift = False, 0

    @property
    def _trainer(self) -> Any:
        return self._owner()

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        self._trainer.state.stateful_callbacks[_KEY] = self._loader.state_dict()
        return self._class._save_checkpoint(self._trainer, *arguments, **keywords)

    def _init_training_state(
        self, max_steps: int, updates_per_epoch: int, *arguments: Any
    ) -> tuple[int, int]:
        """Gives the epoch at which the Trainer begins, and the batches of it that are done."""
        trainer, loader = self._trainer, self._loader
        counted: tuple[int, int] = self._class._init_training_state(
            trainer, max_steps, updates_per_epoch, *arguments
        )
        saved = trainer.state.stateful_callbacks.get(_KEY)
        if saved is None or trainer.args.ignore_data_skip:
            return counted
        loader.load_state_dict(saved)
        self._has_loaded, before = True, loader._pass.steps_before
        if not loader._has_rest(loader._pass):
            loader.set_epoch(loader.epoch + 1)
            before = 0
        accumulated = trainer.args.gradient_accumulation_steps
        updates = before // accumulated
        # On another number of ranks, the updates so far are not those that these epochs would take.
        surplus = trainer.state.global_step - (loader.epoch * updates_per_epoch + updates)
        if trainer.args.max_steps < 0:
            trainer.state.max_steps += surplus
        elif surplus < 0:
            self._epoch_shift = math.ceil(-surplus / updates_per_epoch)
        return loader.epoch - self._epoch_shift, updates * accumulated

    def get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        if self._has_loaded:
            return loader
        return self._class.get_resumed_dataloader(self._trainer, loader, batches)

    def _run_epoch(self, *, epoch: int, epochs_trained: int, **keywords: Any) -> Any:
        shift = self._epoch_shift
        return self._class._run_epoch(
            self._trainer, epoch=epoch + shift, epochs_trained=epochs_trained + shift, **keywords
        )

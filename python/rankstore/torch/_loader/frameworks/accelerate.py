"""accelerate leaves the loader as it is, so the loader does what accelerate's wrapper would."""

import sys
from collections.abc import Iterator
from typing import Any

from ..passes import Pass, Settings
from .callers import caller


class _Loop:
    """What accelerate asks of the loader that is running, to end an accumulation with its epoch."""

    end_of_dataloader = False
    # accelerate then cuts nothing off what it gathers.
    remainder = 0


class Placement:
    def __init__(self, accelerator: Any) -> None:
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking, self._gradients = accelerator.non_blocking, accelerator.gradient_state

    def placed(self, batches: Iterator[Any], own: Pass) -> Iterator[Any]:
        loop, send = _Loop(), sys.modules["accelerate.utils"].send_to_device
        self._gradients._add_dataloader(loop)
        try:
            for batch in batches:
                loop.end_of_dataloader = own.is_at_end
                yield send(batch, self._device, self._non_blocking) if self._device else batch
        finally:
            self._gradients._remove_dataloader(loop)


def placement_for(settings: Settings) -> Placement | None:
    """Gives one while an `Accelerator` prepares the loader."""
    accelerator = caller("accelerate.accelerator", "prepare_data_loader")
    if accelerator is None:
        return None
    for option in "split_batches", "dispatch_batches":
        if getattr(accelerator, option):
            raise ValueError(
                f"the loader {settings.name!r} gives each rank its own batches, of batch_size "
                f"samples, so accelerate's {option} must be off"
            )
    parallelism = getattr(accelerator, "parallelism_config", None)
    replicas = parallelism.tp_size * parallelism.cp_size if parallelism else 1
    if replicas > 1 and settings.world_size * replicas != accelerator.num_processes:
        raise ValueError(
            f"accelerate has {replicas} processes work on each batch, so give the loader "
            f"{settings.name!r} rank=accelerator.process_index // {replicas} and "
            f"world_size={accelerator.num_processes // replicas}"
        )
    return Placement(accelerator)

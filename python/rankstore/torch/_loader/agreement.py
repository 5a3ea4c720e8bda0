"""Values that the processes of a job agree on without waiting for each other."""

import os

import torch.distributed as dist


def first_of_the_run(key: str, proposal: str) -> str | None:
    """The first proposal under that key, or `None` without a process group.

    It uses the process group's store, since only that is known to hold nothing of an earlier run.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    # torchrun may keep that store over a restart.
    key = f"rankstore/loader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{key}"
    first: bytes = dist.distributed_c10d._get_default_store().compare_set(key, "", proposal)
    return first.decode()

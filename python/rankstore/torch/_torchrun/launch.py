"""What an agent was launched to do, which also tells one job from another where no id does."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

# What torchrun calls a job that has no `--rdzv-id`.
NO_ID = "none"
# Kubernetes sets no variable by itself, so `deploy/kubernetes.yaml` sets this one.
_KUBERNETES_JOB = "JOB_UID"
_SCHEDULERS_JOBS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", _KUBERNETES_JOB)


@dataclass(frozen=True)
class Launch:
    """The defaults are for an agent that is not ours, and tells us nothing."""

    run_id: str
    # The workers' script and arguments.
    command: Sequence[str] | None = None
    shutdown_timeout: float = 30
    max_restarts: int | None = None
    # Whether the workers end with the agent's process.
    has_guard: bool = False

    @property
    def has_id(self) -> bool:
        return self.run_id != NO_ID

    @property
    def digest(self) -> str:
        """Stands for the command and the scheduler's job. It keeps the arguments off the store."""
        jobs = [os.environ.get(name, "").strip() for name in _SCHEDULERS_JOBS]
        return hashlib.sha256(json.dumps([self.command, jobs]).encode()).hexdigest()[:12]

    def job_name(self, is_store_on_an_agent: bool) -> str:
        """A store that an agent hosts is for its job, and any other may be for many."""
        return self.run_id if self.has_id or is_store_on_an_agent else f"{NO_ID}-{self.digest}"

    def objection(self, succeeded: str | None, has_waited: bool) -> str | None:
        """Why the success of the launch `succeeded` is not this one's, which has run nothing."""
        if not self.has_id:
            return "without an --rdzv-id, nothing says that it was a spare of that job"
        if self.command is None or succeeded != self.digest:
            return "that job had another script, other arguments or another job of the scheduler"
        # Only Kubernetes starts a node by itself, to replace one, when the job may just have ended.
        if not has_waited and not os.environ.get(_KUBERNETES_JOB, "").strip():
            return "that job had succeeded before this node came"
        return None

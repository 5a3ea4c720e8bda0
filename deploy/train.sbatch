#!/bin/bash
# Usage: sbatch --nodes 8 train.sbatch train.py ARGUMENTS...
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
# Slurm would end the job when it loses a node.
#SBATCH --no-kill
set -euo pipefail

# A free port lets jobs share a machine. The server's first line names it.
coproc server { exec rankstore serve --listen "${RANKSTORE_LISTEN:-0.0.0.0:0}"; }
trap 'kill "$server_PID"' EXIT
read -r listening <&"${server[0]}"
endpoint=tcp://$SLURMD_NODENAME:${listening##*:}
echo "If the job hangs, run: rankstore status $endpoint"

# If this node is lost, nothing else would end the job.
run_agent() {
  (
    while rankstore --timeout 60s check "$endpoint" probe || (($? == 1)); do sleep 20; done
    scancel "$SLURM_JOB_ID"
  ) &>/dev/null &
  trap 'kill $!' EXIT
  torchrun "$@"
}
export -f run_agent
export endpoint

srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c 'run_agent "$@"' agent \
  --rdzv-backend rankstore --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" \
  --nnodes "${MIN_NODES:-$SLURM_JOB_NUM_NODES}:${MAX_NODES:-$SLURM_JOB_NUM_NODES}" \
  --nproc-per-node "${WORKERS_PER_NODE:-auto}" --max-restarts 3 "$@"

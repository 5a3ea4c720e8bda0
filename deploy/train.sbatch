#!/bin/bash
# Usage: sbatch --nodes 8 train.sbatch train.py ARGUMENTS...
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
# Slurm would end the job when it loses a node.
#SBATCH --no-kill
set -euo pipefail
min_nodes=${MIN_NODES:-$SLURM_JOB_NUM_NODES}

# Once this script has ended, Slurm kills what is left of the job. So it outlasts a SIGTERM, while workers save.
trap : TERM
# torchrun would kill them after 30 s, however long Slurm waits.
kill_wait=$(scontrol show config | sed -n 's/^KillWait *= *\([0-9]*\).*/\1/p')
grace_time=$(scontrol show partition "$SLURM_JOB_PARTITION" | sed -n 's/.*GraceTime=\([0-9]*\).*/\1/p')
grace=$((${kill_wait:-0} + ${grace_time:-0}))
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-$((grace > 30 ? grace : 30))}

# Only this job gets in. The token goes through no command line, and its file is for your eyes alone.
export RANKSTORE_TOKEN=${RANKSTORE_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
token_file=$(mktemp "$PWD/rankstore-$SLURM_JOB_ID-XXXX.token" || mktemp)
echo "$RANKSTORE_TOKEN" >"$token_file"

# A free port lets jobs share a machine. The server's first line names it. With SIGTERM ignored, it serves on too.
coproc server {
  trap '' TERM
  exec rankstore serve --listen "${RANKSTORE_LISTEN:-0.0.0.0:0}"
}
trap 'rm -f "$token_file"; kill -KILL $(jobs -p) 2>/dev/null || true' EXIT
read -r listening <&"${server[0]}"
endpoint=tcp://$SLURMD_NODENAME:${listening##*:}
echo "If the job hangs, run: RANKSTORE_TOKEN=\$(cat ${token_file@Q}) rankstore status $endpoint"

# With --no-kill, Slurm requeues nothing by itself.
give_up() {
  echo "$1, so the job cannot go on" >&2
  if [[ $(scontrol show job "$SLURM_JOB_ID") == *Requeue=0* ]]; then
    scancel "$SLURM_JOB_ID"
  else
    scontrol requeue "$SLURM_JOB_ID"
  fi
}

# Prints the nodes that Slurm has left the job, and fails if it does not say.
nodes_left() {
  local list
  list=$(squeue --noheader --jobs "$SLURM_JOB_ID" --states RUNNING --format %N)
  [[ -n $list ]] && scontrol show hostnames "$list"
}

has_too_few_nodes() {
  local nodes
  nodes=$(nodes_left) && (($(wc -l <<<"$nodes") < min_nodes))
}

(
  until has_too_few_nodes; do sleep 10; done
  give_up "Fewer than $min_nodes nodes are left"
) &

# This script is lost with its node, so each agent looks out for that. It asks Slurm only while the server is silent.
run_agent() {
  while sleep 10 && kill -0 $$ 2>/dev/null; do
    rankstore --timeout 10s check "$endpoint" probe 2>/dev/null || (($? == 1)) && continue
    if nodes=$(nodes_left) && ! grep -qxF "$first_node" <<<"$nodes"; then give_up "$first_node is lost"; fi
  done >/dev/null 2>&1 &
  exec torchrun "$@"
}
agent="$(declare -f give_up nodes_left run_agent); run_agent \"\$@\""
export endpoint first_node=$SLURMD_NODENAME

srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 bash -c "$agent" agent \
  --rdzv-backend rankstore --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" \
  --nnodes "$min_nodes:${MAX_NODES:-$SLURM_JOB_NUM_NODES}" \
  --nproc-per-node "${WORKERS_PER_NODE:-auto}" --max-restarts 3 "$@" && exit

# srun fails after the loss of any node, so the store must say whether the training did.
[[ $(rankstore --timeout 10s jobs "$endpoint") == succeeded* ]] && exit
if has_too_few_nodes; then give_up "Fewer than $min_nodes nodes are left"; fi
exit 1

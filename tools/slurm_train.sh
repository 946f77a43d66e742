#!/usr/bin/env bash
# Trains on N GPUs under Slurm. GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS adjust the request.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 PARTITION CONFIG N [train options]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
per_node=${GPUS_PER_NODE:-$(($3 < 8 ? $3 : 8))}
read -ra extra <<<"${SRUN_ARGS:-}"
exec srun --partition "$1" --ntasks "$3" --ntasks-per-node "$per_node" --gres "gpu:$per_node" \
    --cpus-per-task "${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 "${extra[@]}" \
    "$PYTHON" -m mmconsistent train "$2" --launcher slurm "${@:4}"

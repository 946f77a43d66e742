#!/usr/bin/env bash
# Trains on N processes. For several nodes, run it on each with NNODES, NODE_RANK and MASTER_ADDR set.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG N [train options]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
launch "$2" train "$1" "${@:3}"

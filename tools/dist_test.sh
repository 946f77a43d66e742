#!/usr/bin/env bash
# Scores a checkpoint on N processes.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT N [test options]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
launch "$3" test "$1" "$2" "${@:4}"

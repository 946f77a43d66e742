#!/usr/bin/env bash
# Scores a checkpoint on N processes.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG MODEL N [test options], or $0 MODEL N --data PATH" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
if [[ $3 == -* ]]; then
    launch "$2" test "$1" "${@:3}"
else
    launch "$3" test "$1" "$2" "${@:4}"
fi

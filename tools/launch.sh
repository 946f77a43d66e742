# Shared by the launchers: picks the Python, and starts N ranks on this node.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"

# $PYTHON, else the active environment if it has MMDetection, else the one that `make setup` made.
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    if [ -x "$ROOT/.venv/bin/python" ] && ! python3 -c 'import mmdet' 2>/dev/null; then
        PYTHON="$ROOT/.venv/bin/python"
    fi
fi

launch() {
    local ranks=$1
    shift
    if ! [[ $ranks =~ ^[1-9][0-9]*$ ]]; then
        echo "error: N is the number of processes on this node, not '$ranks'" >&2
        exit 2
    fi
    local options=(--nnodes "${NNODES:-1}" --nproc-per-node "$ranks")
    if [ "${NNODES:-1}" -gt 1 ]; then
        options+=(--node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" --master-port "${PORT:-29500}")
    fi
    exec "$PYTHON" -m mmconsistent.cli.launch "${options[@]}" -m mmconsistent "$@"
}

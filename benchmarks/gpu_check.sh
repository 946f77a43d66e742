#!/usr/bin/env bash
# On a machine with a GPU, torch and no network: the GPU tests, a few steps of every recipe, and the speed benchmark.
# Each part has a time limit, which together come to eight minutes. docs/speed.md says how to fill WHEELS.
set -euo pipefail

if [ $# -ne 3 ]; then
    echo "usage: benchmarks/gpu_check.sh WHEELS COCO OUT" >&2
    exit 2
fi
mkdir -p "$3"
wheels=$(realpath "$1") coco=$(realpath "$2") out=$(realpath "$3")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: torch sees no GPU")'

# What the machine lacks goes into a folder of its own, so its environment stays as it is.
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
export HF_HUB_OFFLINE=1
timeout 60 "$python" -m pip install --quiet --no-index --no-compile --find-links "$wheels" --prefix "$prefix" \
    -r requirements/runtime.txt pytest pytest-xdist hypothesis
packages=$(find "$prefix" -maxdepth 4 -name '*-packages' | paste -sd:)
export PYTHONPATH=$PWD${packages:+:$packages}

failed=0
part() {
    local name=$1 limit=$2
    shift 2
    timeout "$limit" "$python" "$@" 2>&1 | tee "$out/$name.log" || { echo "$name failed or ran out of time"; failed=1; }
}
recipes='every_recipe or every_config or every_detection_config or recipes_for_stock or recipe_for_gpus'
part tests 200 -m pytest --quiet --numprocesses 6 -k "test_gpu or $recipes" tests/test_gpu.py tests/*/test_recipes.py
part speed 220 -m benchmarks.speed --coco "$coco" --out "$out/speed.json" --only step loading --steps 20
exit $failed

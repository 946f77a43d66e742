"""Measures training speed and writes JSON. Run it from the repository's root, on an idle machine."""

import argparse
import json
import platform
from importlib.metadata import version
from pathlib import Path

import cv2
import torch

from benchmarks.speed import counts, loading, maths, scale, steps

PARTS = {
    "counts": counts.measure,
    "padding": counts.padding,
    "asa": maths.assigner,
    "gmm": maths.thresholds,
    "scoring": maths.scoring,
    "loading": loading.measure,
    "step": steps.measure,
    "start": scale.coco_sized_start,
    "files": scale.many_files,
}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, required=True, help="COCO 2017, or a few hundred of its images")
    parser.add_argument("--out", type=Path, required=True, help="rewritten after each part; other parts in it stay")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--image-size", type=int, default=1333 if on_gpu else 400, help="of the whole step")
    parser.add_argument("--steps", type=int, default=40 if on_gpu else 8, help="timed steps of each contender")
    args = parser.parse_args()

    cv2.setNumThreads(0)
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    machine = {
        "device": torch.cuda.get_device_name() if on_gpu else platform.machine(),
        "threads": torch.get_num_threads(),
        **{name: version(name) for name in ("torch", "mmdet", "scikit-learn")},
    }
    for name in args.only:
        results[name] = PARTS[name](args) | {"machine": machine}
        args.out.write_text(json.dumps(results, indent=2) + "\n")
        print(name, json.dumps(results[name], indent=2), flush=True)


if __name__ == "__main__":
    main()

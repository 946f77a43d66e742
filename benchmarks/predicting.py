"""Times `mmconsistent predict` from the command line, on a CPU, against its targets. Run it on an idle machine.

A folder's floor is the bare network on one image at a time, plus decoding. The folders hold links to the photos.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch

import mmconsistent
from mmconsistent.data.images import find_images

FLOOR_IMAGES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a detector, such as RUN/fast.pth")
    parser.add_argument("photos", help="a folder of images")
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 10_000], help="the folders' sizes")
    parser.add_argument("--rounds", type=int, default=3, help="the median is taken; large folders run once")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    clock, photos, numbers = _cpu_seconds if args.cpu_time else time.perf_counter, find_images(args.photos), count()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mmconsistent.export(args.checkpoint, "onnx", exported := folder / "model.onnx")

        def python(arguments: Callable[[], list], code: int = 0, rounds: int = args.rounds) -> float:
            return median(_timed(clock, lambda: _run(arguments(), code)) for _ in range(rounds))

        def predict(model: object, source: object, out: Path | None = None, rounds: int = args.rounds) -> float:
            command = ["-m", "mmconsistent", "predict", model, source, "--out"]
            return python(lambda: [*command, out or folder / f"{next(numbers)}.json"], 2 if out else 0, rounds)

        (taken := folder / "taken.json").touch()
        imports = python(lambda: ["-c", "import torch, timm"])
        print(f"{'':46}{'Seconds':>9}{'Target':>9}")
        _row("The output exists", predict(args.checkpoint, photos[0], taken), 1)
        _row("One image, ONNX file", onnx_start := predict(exported, photos[0]), 1.5)
        _row("One image, checkpoint", start := predict(args.checkpoint, photos[0]), 1.5 * imports, imports, "imports")
        for size in args.counts:
            (links := folder / f"{size}_images").mkdir()
            for number, photo in enumerate(islice(cycle(photos), size)):
                (links / f"{number}{Path(photo).suffix}").symlink_to(photo)
            for kind, model, one in (("ONNX file", exported, onnx_start), ("checkpoint", args.checkpoint, start)):
                floor = size * _floor(clock, mmconsistent.load(model), photos[: min(size, FLOOR_IMAGES)])
                seconds = predict(model, links, rounds=args.rounds if size <= FLOOR_IMAGES else 1)
                _row(f"{size:,} images, {kind}", seconds, 1.2 * floor, floor, "floor")
                _row("  without the start-up", (seconds - one) * size / max(size - 1, 1), 1.2 * floor, floor, "floor")


@torch.no_grad()
def _floor(clock: Callable[[], float], model: mmconsistent.Model, photos: list[str]) -> float:
    """Seconds an image."""
    predictor = model.predictor
    if model.runs_in_torch:
        inputs = [predictor.detector.prepare([view])[0] for photo in photos for view in model.read(photo)]
        network = predictor.detector.candidates
    else:
        inputs = [view.image for photo in photos for view in model.read(photo)]
        network = lambda image: predictor.runtime.run(image, ["scores"])  # noqa: E731
    network(inputs[0])
    decoding = _timed(clock, lambda: [predictor.framing.photo(photo).size for photo in photos])
    return (decoding + _timed(clock, lambda: [len(network(image)) for image in inputs])) / len(photos)


def _run(arguments: list, code: int) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode != code:
        raise SystemExit(done.stderr)


def _timed(clock: Callable[[], float], work: Callable[[], object]) -> float:
    started = clock()
    work()
    return clock() - started


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _row(name: str, seconds: float, target: float, base: float | None = None, base_name: str = "") -> None:
    ratio = f"  {seconds / base:.2f} times the {base_name}, {base:.2f} s" if base else ""
    print(f"{name:46}{seconds:9.2f}{target:9.2f}  {'met' if seconds <= target else 'missed':6}{ratio}", flush=True)


if __name__ == "__main__":
    main()

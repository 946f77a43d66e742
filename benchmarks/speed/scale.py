"""Start-up time and worker memory on generated data sets of full size.

python -m benchmarks.speed.scale --photos 20000
"""

import argparse
import io
import json
import os
import tempfile
import time
from argparse import Namespace
from contextlib import closing, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from mmengine.config import Config
from PIL import Image

from benchmarks.speed.timing import private_megabytes, seconds
from mmconsistent.data.once import doing_once
from mmconsistent.engine.earlier_run import store_split, training_data
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import plan
from mmconsistent.workflows.scenes import write_scenes

COCO_SIZES = {"train": (118_287, 860_000), "val": (5000, 36_781)}


def coco_sized_start(args: Namespace) -> dict:
    """From the config to the first batch. Each box has a mask of COCO's mean length, which the reader must skip."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "annotations").mkdir()
        for split, (images, boxes) in COCO_SIZES.items():
            _write_jpegs(root / f"{split}2017", images, (64, 48))
            _write_labels(root / f"annotations/instances_{split}2017.json", images, boxes)
        settings = {"model.detector.backbone.weights": None, "model.unlabeled.start_step": 0}
        recipe = load_recipe("consistent_teacher_coco10", data_root=root, work_dir=root / "run", cfg_options=settings)
        megabytes = (root / "annotations/instances_train2017.json").stat().st_size / 1e6
        return _start(recipe)[1] | {"labels_megabytes": megabytes}


def many_files(args: Namespace) -> dict:
    """The demo's network, with the search for copies of validation images that `fit` makes."""
    results = {}
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_scenes(root / "labels", train=24, val=8)
            _write_jpegs(root / "photos", count, (32, 32))
            settings = {
                "data.percent": 100,
                "data.unlabeled.images": str(root / "photos"),
                "model.unlabeled.start_step": 0,
            }
            runner, start = _start(
                load_recipe("demo", data_root=root / "labels", work_dir=root / "run", cfg_options=settings)
            )
            runner.call_hook("before_train")
            with closing(runner.steps()) as steps:
                durations = [seconds(lambda steps=steps: next(steps)) for _ in range(15)]
            results[str(count)] = start | {"step_ms": 1000 * float(np.median(durations))}
    return results


def repeated_start(photos: int, size: tuple[int, int]) -> dict[str, float]:
    """The CPU time of all that `fit` does with the files before it trains, with an empty cache and then a full one."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        root = Path(folder)
        write_scenes(root / "labels", train=240, val=60)
        _write_photos(root / "photos", photos, size)
        plan("tiny", FitData("detection", [root / "labels"]), {})  # for its imports
        first, second = (_fit_start(root, root / name) for name in ("first", "second"))
    return {"first_seconds": first, "second_seconds": second, "speed_up": first / second}


@doing_once()
def _fit_start(root: Path, work_dir: Path) -> float:
    started, data = time.process_time(), FitData("detection", [root / "labels"], unlabeled=[root / "photos"])
    with redirect_stdout(io.StringIO()):
        data.check(work_dir)
    splits = training_data(plan("tiny", data, {}))
    store_split(splits, splits.split_hash(), work_dir)
    return time.process_time() - started


def _write_photos(folder: Path, count: int, size: tuple[int, int]) -> None:
    """Different pictures, with the grain that gives a JPEG a photo's size."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    grain = rng.integers(16, size=(*size[::-1], 3), dtype=np.uint8)
    for number in range(count):
        pixels = cv2.resize(rng.integers(240, size=(9, 12, 3), dtype=np.uint8), size) + grain
        cv2.imwrite(str(folder / f"{number:012}.jpg"), pixels, (cv2.IMWRITE_JPEG_QUALITY, 90))


def _start(recipe: Config) -> tuple[StepRunner, dict[str, float]]:
    started = time.perf_counter()
    runner = StepRunner(recipe, log_level="ERROR")
    runner.load_or_resume()
    source = runner.train_loop.stage.source
    source.prepare(runner.model)

    def load(step: int) -> float:
        source.load(step, 0, source.micro_batches)
        return private_megabytes()

    with closing(prefetch(load, range(60), workers=1)) as memory:
        next(memory)
        first_batch = time.perf_counter() - started
        return runner, {"first_batch_seconds": first_batch, "worker_private_megabytes": max(memory)}


def _write_jpegs(folder: Path, count: int, size: tuple[int, int]) -> None:
    folder.mkdir()
    content = io.BytesIO()
    Image.new("RGB", size, "teal").save(content, "JPEG")
    for number in range(count):
        (folder / f"{number:012}.jpg").write_bytes(content.getvalue())


def _write_labels(path: Path, images: int, boxes: int) -> None:
    rng = np.random.default_rng(0)
    mask = json.dumps([rng.uniform(100, 500, 52).round(2).tolist()], separators=(",", ":"))
    columns = rng.integers(images, size=boxes), rng.integers(1, 81, boxes), rng.uniform(4, 24, (boxes, 4)).round(2)
    annotations = (
        f'{{"segmentation":{mask},"area":{box[2] * box[3] / 2},"iscrowd":0,"image_id":{image},"bbox":{box},'
        f'"category_id":{label},"id":{number}}}'
        for number, (image, label, box) in enumerate(zip(*(column.tolist() for column in columns), strict=True))
    )
    rest = {
        "images": [{"id": n, "file_name": f"{n:012}.jpg", "width": 64, "height": 48} for n in range(images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(1, 81)],
    }
    path.write_text(f'{json.dumps(rest)[:-1]}, "annotations": [{",".join(annotations)}]}}')


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a first and a second start of `fit` on generated photos.")
    parser.add_argument("--photos", type=int, default=20_000, help="unlabelled ones, beside 300 labelled")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    args = parser.parse_args()
    for name, value in repeated_start(args.photos, tuple(args.size)).items():
        print(f"{name}: {value:.1f}")


if __name__ == "__main__":
    main()

"""Start-up time and worker memory on generated data sets of full size."""

import io
import json
import tempfile
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import numpy as np
from mmengine.config import Config
from PIL import Image

from benchmarks.speed.timing import private_megabytes, seconds
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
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

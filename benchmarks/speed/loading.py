"""Decoding and augmenting at the recipe's full sizes, and how evenly those sizes load eight ranks.

python -m benchmarks.speed.loading --coco data/coco
"""

import argparse
import json
import time
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from mmengine.config import Config
from rich.console import Console
from rich.table import Table
from scipy.stats import ks_2samp

from benchmarks.speed.stock import stock_loader
from benchmarks.speed.timing import in_turn, one_thread
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.registry import BATCHES, DATA, build
from mmconsistent.inference.cutting import resized_sizes
from mmconsistent.recipes import load_recipe

BATCHES_A_ROUND = 24  # of 1 + 4 images
TIMED_PASSES = 96
POOLS = {"labeled": 11_828, "unlabeled": 106_459}  # of COCO 10%
STEPS = range(100_000, 101_000)  # far from those on which the padded shapes are chosen
VIEWS = {"labeled": 3, "weak": 1, "strong": 3}  # a pixel's work; a backward pass costs two forward ones
SIZINGS = {
    "a size for each image": {"shared_size": False},
    "for each pass": {"shared_size": True},
    "for each step, any shape": {"shared_size": "step", "padded_shapes": None},
    "for each step (the recipe)": {},
}


@one_thread()
def measure(args: Namespace) -> dict:
    recipe = load_recipe("consistent_teacher_coco10", data_root=args.coco)
    source, steps = build(BATCHES, recipe.batches, data=build(DATA, recipe.data), seed=0), count()
    stock = iter(stock_loader(recipe, workers=0))

    def load_ours() -> None:
        for _ in range(BATCHES_A_ROUND):
            source.load(next(steps), 0, source.micro_batches)

    def load_stock() -> None:
        for _ in range(BATCHES_A_ROUND):
            next(stock)

    return in_turn(load_ours, load_stock, 3) | {"images": 5 * BATCHES_A_ROUND} | pass_cost(source)


def pass_cost(source: Any) -> dict[str, float]:
    """A worker's CPU time for 1 + 4 images, handing them over included."""
    loaded = prefetch(partial(_stamped_pass, source), range(TIMED_PASSES + 5), workers=1)
    stamps = [stamp for stamp, _ in loaded]
    return {"worker_cpu_ms_a_pass": 1000 * (stamps[-1] - stamps[4]) / TIMED_PASSES}


def _stamped_pass(source: Any, step: int) -> tuple[float, dict]:
    return time.process_time(), source.load(step, 0, source.micro_batches)


def balance(recipe: Config) -> dict[str, dict[str, float]]:
    """The recipe's own draws for pools of COCO's size, whose shapes are sampled from the images at hand."""
    root, rng = Path(recipe.data.root), np.random.default_rng(0)
    records = (json.loads((root / part.labels).read_bytes())["images"] for part in (recipe.data.train, recipe.data.val))
    shapes = np.array([(image["width"], image["height"]) for images in records for image in images])
    data = SimpleNamespace(tiling=1, **{pool: _Pool(rng.choice(shapes, size)) for pool, size in POOLS.items()})
    drawn = {
        name: _draw(build(BATCHES, {**recipe.batches, **settings}, data=data, seed=0), rng)
        for name, settings in SIZINGS.items()
    }
    return {name: _summary(own, drawn["a size for each image"]) for name, own in drawn.items()}


class _Pool:
    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes, self.paths = sizes, range(len(sizes))

    def __len__(self) -> int:
        return len(self.sizes)


def _draw(source: Any, rng: np.random.Generator) -> dict[str, SimpleNamespace]:
    """For each kind of view, the ``original`` and ``resized`` (steps, ranks, images, 2), and the ``padded``."""
    ranks, drawn = source.micro_batches, {}
    sizes = [[source.sizes_of(step, rank, ranks) for rank in range(ranks)] for step in STEPS]
    for kind, name in enumerate(VIEWS):
        pool, view = "labeled" if name == "labeled" else "unlabeled", getattr(source, f"{name}_view")
        images = np.array([source.images_of(pool, step) for step in STEPS]).reshape(len(STEPS), ranks, -1)
        shared = np.array([[own[kind].short_side or 0 for own in step] for step in sizes])[..., None]
        sides = np.where(shared, shared, rng.integers(*view.short_side, images.shape, endpoint=True))
        original = getattr(source.data, pool).sizes[images]
        resized = resized_sizes(original, view.long_side, sides[..., None])
        least = np.maximum(resized.max(2), [[own[kind].canvas for own in step] for step in sizes])
        drawn[name] = SimpleNamespace(original=original, resized=resized, padded=-(-least // 32) * 32)
    return drawn


def _summary(drawn: dict[str, SimpleNamespace], released: dict[str, SimpleNamespace]) -> dict[str, float]:
    work = sum(VIEWS[name] * own.resized.shape[2] * own.padded.prod(2) for name, own in drawn.items())  # (steps, ranks)
    unpadded = sum(VIEWS[name] * own.resized.prod(3).sum(2) for name, own in drawn.items())
    shapes = {
        (rank, own.resized.shape[2], *size)
        for own in drawn.values()
        for step in own.padded.tolist()
        for rank, size in enumerate(step)
    }

    def scales(views: dict[str, SimpleNamespace]) -> np.ndarray:
        return np.concatenate([(own.resized / own.original).ravel()[::2] for own in views.values()])

    return {
        "slowest rank / mean": work.max(1).sum() / work.mean(1).sum(),
        "padded shapes, a rank": np.bincount([shape[0] for shape in shapes]).max().item(),
        "padded / unpadded": work.sum() / unpadded.sum(),
        "slowest rank / unpadded": work.max(1).sum() / unpadded.mean(1).sum(),
        "mean scale": scales(drawn).mean(),
        "scales' KS distance": ks_2samp(scales(drawn), scales(released), method="asymp").statistic,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, required=True, help="COCO 2017, or a few hundred of its images")
    recipe = load_recipe("consistent_teacher_coco10", data_root=parser.parse_args().coco)
    cv2.setNumThreads(0)
    results = balance(recipe)
    table = Table("", *results)
    for row in next(iter(results.values())):
        table.add_row(row, *(f"{own[row]:.4g}" for own in results.values()))
    Console().print(table)
    for name, value in pass_cost(build(BATCHES, recipe.batches, data=build(DATA, recipe.data), seed=0)).items():
        print(f"{name}: {value:.1f}")


if __name__ == "__main__":
    main()

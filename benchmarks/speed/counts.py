"""What would slow a GPU down, counted without one: waits, operations and padded pixels, for one rank's step."""

from argparse import Namespace
from collections import Counter
from contextlib import closing
from itertools import islice

from benchmarks.speed.steps import (
    PASSES,
    batch_source,
    floor_steps,
    one_device_recipe,
    our_steps,
    stock_images,
    stock_steps,
    work,
)
from benchmarks.speed.stock import stock_loader
from mmconsistent.detection.detectors.kinds import build_detector
from mmconsistent.recipes import load_recipe
from tests.pretend.device import IS_POSSIBLE, counting
from tests.pretend.processes import PretendRanks

IMAGE_SIZE = 96  # the counts do not depend on it
COUNTED_STEPS = 2
PADDED_STEPS = 64
CONTENDERS = {"ours": our_steps, "stock": stock_steps, "floor": floor_steps}


def measure(args: Namespace) -> dict:
    if not IS_POSSIBLE:
        return {"skipped": 'The pretend device needs a recent torch, and CUDA_VISIBLE_DEVICES="".'}
    with PretendRanks(1) as on_pretend_device:
        results = {name: on_pretend_device(_count, args, name, 1) for name in CONTENDERS}
        for name in ("ours", "stock"):
            results[f"{name}_with_twice_the_images"] = on_pretend_device(_count, args, name, 2)
    return results


def _count(args: Namespace, name: str, multiple: int) -> dict:
    images = {"batches.labeled": multiple, "batches.unlabeled": 4 * multiple}
    recipe = one_device_recipe(args.coco, IMAGE_SIZE, 1 + COUNTED_STEPS, images)
    with closing(CONTENDERS[name](recipe)) as steps:
        next(steps)  # it also makes the optimiser's state
        with counting() as tally:
            for _ in range(COUNTED_STEPS):
                next(steps)
    return {
        "waits": tally.waits.total() / COUNTED_STEPS,
        "operations": tally.launches.total() / COUNTED_STEPS,
        "operations_on_the_host": tally.on_host / COUNTED_STEPS,
        "most_waits": {line: count / COUNTED_STEPS for line, count in tally.waits.most_common(4)},
    }


def padding(args: Namespace) -> dict:
    """The pixels that go through the network over those of the images, at the recipe's sizes. Weighted as ``work``."""
    recipe = load_recipe("consistent_teacher_coco10", data_root=args.coco)
    detector, source = build_detector(recipe.model.detector, ["any"]), batch_source(recipe)
    own, stock = Counter(), Counter()
    for step in range(PADDED_STEPS):
        batch = source.load(step, 0, source.micro_batches)
        own["images"] += work({name: [view.image for view in batch[name]] for name in PASSES})
        own["padded"] += work({name: list(detector.prepare(batch[name])[0]) for name in PASSES})
    for images in map(stock_images, islice(stock_loader(recipe, workers=0), PADDED_STEPS)):
        stock["images"] += work(images)
        for name, branch in images.items():  # MMDetection pads each branch by itself
            height, width = detector.input_format.padded_size(*(max(one.shape[i] for one in branch) for i in (1, 2)))
            stock["padded"] += PASSES[name] * len(branch) * height * width
    return {"ours": own["padded"] / own["images"], "stock": stock["padded"] / stock["images"], "steps": PADDED_STEPS}

"""Scores the ways to choose what to label next: from 5% of a set's labels, each adds another 5% and trains on.

To be quick it trains only the first stage of `fit detection`'s tiny recipe, and all runs share the frozen maps. Each
finished row is added to WORK_DIR/results.json, and the same command again continues the rest.

    python -m benchmarks.label_next data/hardhat --folds 4 5 --work-dir work_dirs/label_next
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import mmconsistent
from benchmarks.accuracy.folds import write_fold
from mmconsistent.backbones import FrozenBackbones
from mmconsistent.data.choosing import LEAST_DOUBT, by_worth, sketch
from mmconsistent.data.writers import write_json
from mmconsistent.detection import DetectionData
from mmconsistent.engine.config import read_config
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe

PERCENT, IMAGE_SIZE = 5, 256
FIRST_STEPS, FURTHER_STEPS = 300, 200
WAYS = ("select", "chance", "spread")


def train(fold: Path, name: str, labels: list[str], steps: int, init: Path | None = None) -> dict[str, float]:
    recipe = read_config("few_labels_tiny")
    recipe.model.detector = recipe.model.pop("other_detectors").vit
    recipe.stages = {"vit": recipe.stages.vit}
    recipe.stages.vit.model.pop("student")
    recipe.data.update(percent=100, drop_val_copies=False, train={"labels": labels}, val={"labels": "val.json"})
    recipe.data.root = str(fold)
    shutil.rmtree(fold / name, ignore_errors=True)
    recipe = load_recipe(recipe, work_dir=fold / name, max_iters=steps, image_size=IMAGE_SIZE, init=init)
    recipe.train_cfg.update(val_interval=steps, checkpoint_interval=steps, workers=0)
    runner = StepRunner(recipe, log_level="WARNING")
    runner.evaluator.figures = lambda model: {}
    runner.train()
    labeled = runner.data.labeled
    return {"images": len(labeled), "boxes": len(labeled.boxes), "mAP": runner.evaluation.scores["mAP"]}


def spread(doubts: np.ndarray, sketches: np.ndarray, labelled: np.ndarray, found: np.ndarray) -> Iterator[int]:
    """A rival: the doubt, times the whole distance, times how rare the (N, C) classes found are among those chosen."""
    gaps, chosen, objects = cdist(sketches, labelled).min(axis=1), np.ones(found.shape[1]), found.sum(axis=1)
    while True:
        rarity = np.where(objects > 0, found @ np.sqrt(chosen.mean() / chosen) / objects.clip(min=1), 1)
        yield (best := int(((doubts + LEAST_DOUBT) * gaps * rarity).argmax()))
        gaps, chosen = np.minimum(gaps, cdist(sketches, sketches[[best]])[:, 0]), chosen + found[best]


def choices(fold: Path, count: int) -> dict[str, list[str]]:
    """The names of the images that each way chooses. It sees none of their labels."""
    model = mmconsistent.load(fold / "start")
    for module in model.predictor.detector.network.modules():
        if isinstance(module, FrozenBackbones):
            module.store_maps()
    predictions = mmconsistent.predict(model, fold / "unlabeled")
    paths, doubts = [one.path for one in predictions], np.array([one.uncertainty for one in predictions])
    found = np.array([[one.names.count(name) for name in model.classes] for one in predictions])
    sketches = sketch(paths)[1], sketch(sorted(map(str, (fold / "labeled").iterdir())))[1]
    orders = {
        "select": by_worth(doubts, *sketches),
        "chance": np.random.default_rng(1).permutation(len(paths)),
        "spread": spread(doubts, *sketches, found),
    }
    return {way: [Path(paths[row]).name for row in islice(order, count)] for way, order in orders.items()}


def score(way: str, data: DetectionData, fold: Path) -> dict[str, float]:
    if way == "start":
        write_fold(data, fold)
        return train(fold, "start", ["labeled.json"], FIRST_STEPS)
    if not (chosen := fold / "choices.json").exists():
        write_json(chosen, choices(fold, len(data.labeled)))
    names, everything = json.loads(chosen.read_text())[way], data.splitter.listed
    (added := fold / "added.json").unlink(missing_ok=True)
    write_json(added, everything.subset([Path(path).name in names for path in everything.paths]).to_coco())
    return train(fold, "next", ["labeled.json", added.name], FURTHER_STEPS, init=fold / "start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--folds", type=int, nargs="+", required=True)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    args = parser.parse_args()

    results = json.loads(file.read_text()) if (file := args.work_dir / "results.json").exists() else {}
    for way, number in product(("start", *args.ways), args.folds):
        if way not in (rows := results.setdefault(f"fold{number}", {})):
            data = DetectionData(args.data_root, IMAGE_SIZE, percent=PERCENT, fold=number)
            rows[way] = score(way, data, args.work_dir.absolute() / f"fold{number}")
            file.write_text(json.dumps(results, indent=2))
    for name, rows in results.items():
        for way, row in rows.items():
            print(f"{name}  {way:14}{row['images']:4} images {row['boxes']:5} boxes {100 * row['mAP']:6.1f} mAP")


if __name__ == "__main__":
    main()

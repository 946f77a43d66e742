"""Training with and without the unlabelled images, to learn whether they helped."""

import copy
import json
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, master_only

from mmconsistent.data.outputs import written_atomically
from mmconsistent.detection.scoring.significance import Difference, map_difference
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.runner import StepRunner
from mmconsistent.reports.page import write_report
from mmconsistent.reports.run_files import BASELINE_FOLDER, METRICS_FILE, read_metrics

DISPLACED_BEST = "best_with_unlabeled.pth"


def labeled_only(recipe: Config) -> Config:
    """The same split, steps, labelled batches and EMA, in a sub-folder of the run."""
    baseline = copy.deepcopy(recipe)
    baseline.merge_from_dict({"batches.unlabeled": 0, "model.unlabeled.weight": 0.0})
    baseline.work_dir = str(Path(recipe.work_dir, BASELINE_FOLDER))
    return baseline


def train_and_compare(recipe: Config) -> None:
    """Train both ways. metrics.json gains ``comparison`` and ``verdict``, and best.pth becomes the better model."""
    runner = StepRunner(recipe)
    runner.train()
    baseline = StepRunner(labeled_only(recipe))
    baseline.train()

    evaluator: Any = runner.evaluator
    detections = [
        evaluator.detect_all(restore_model(load_checkpoint(path)).to(current_device()).predictor)
        for path in (_own_best(runner.folder), baseline.folder.best)
    ]
    _record(runner.folder, baseline.folder, map_difference(evaluator.data.val, *detections))
    barrier()


def verdict(with_unlabeled: float, labels_alone: float, difference: Difference) -> str:
    if difference.interval is None or difference.interval[0] <= 0 <= difference.interval[1]:
        outcome = "The unlabelled images made no clear difference"
    else:
        outcome = "The unlabelled images helped" if difference.value > 0 else "The unlabelled images hurt"
    interval = "too few validation images for an interval"
    if difference.interval is not None:
        interval = "95% interval {:+.1f} to {:+.1f}".format(*(100 * end for end in difference.interval))
    return (
        f"{outcome}: {100 * with_unlabeled:.1f} mAP with them and {100 * labels_alone:.1f} on the labels alone, "
        f"each at its best step ({100 * difference.value:+.1f}; {interval}). best.pth is the "
        f"{'semi-supervised' if difference.value >= 0 else 'labelled-only'} model."
    )


def _own_best(folder: RunFolder) -> Path:
    """The run's own best model, which an earlier comparison may have put aside."""
    is_own = load_checkpoint(folder.best).meta.config["batches"]["unlabeled"] > 0
    return folder.best if is_own else folder.path / DISPLACED_BEST


@master_only
def _record(folder: RunFolder, baseline: RunFolder, difference: Difference) -> None:
    metrics, baseline_metrics = read_metrics(folder.path), read_metrics(baseline.path)
    scores = metrics["best"]["score"], baseline_metrics["best"]["score"]
    metrics["verdict"] = verdict(*scores, difference)
    metrics["comparison"] = {
        "with_unlabeled": scores[0],
        "labeled_only": scores[1],
        "difference": difference.value,
        "interval": difference.interval,
        "best": "with_unlabeled" if difference.value >= 0 else "labeled_only",
    }
    own_best = _own_best(folder)
    if difference.value >= 0:
        own_best.replace(folder.best)
    else:
        _copy(own_best, folder.path / DISPLACED_BEST)
        _copy(baseline.best, folder.best)
    folder.write_text(METRICS_FILE, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    write_report([folder.path])


def _copy(source: Path, target: Path) -> None:
    with written_atomically(target) as file:
        file.write(source.read_bytes())

"""Whether the unlabelled images helped, and making the better model best.pth. It is the same for every task."""

import json
from pathlib import Path
from typing import Any

from mmengine.dist import master_only

from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.reports.page import write_report
from mmconsistent.reports.run_files import METRICS_FILE, read_metrics
from mmconsistent.scoring.significance import Difference

DISPLACED_BEST = "best_with_unlabeled.pth"


def verdict(with_unlabeled: float, labels_alone: float, difference: Difference, score: str = "mAP") -> str:
    if difference.interval is None or difference.interval[0] <= 0 <= difference.interval[1]:
        outcome = "The unlabelled images made no clear difference"
    else:
        outcome = "The unlabelled images helped" if difference.value > 0 else "The unlabelled images hurt"
    interval = "too few validation images for an interval"
    if difference.interval is not None:
        interval = "95% interval {:+.1f} to {:+.1f}".format(*(100 * end for end in difference.interval))
    return (
        f"{outcome}: {100 * with_unlabeled:.1f} {score} with them and {100 * labels_alone:.1f} on the labels alone, "
        f"each at its best step ({100 * difference.value:+.1f}; {interval})."
    )


def own_best(folder: RunFolder) -> Path:
    """The run's own best model, which an earlier comparison may have put aside."""
    is_own = load_checkpoint(folder.best).meta.config["batches"]["unlabeled"] > 0
    return folder.best if is_own else folder.path / DISPLACED_BEST


@master_only
def deliver(
    folder: RunFolder, own: Checkpoint, baseline: Checkpoint, difference: Difference, score: str = "mAP"
) -> None:
    if own_wins := difference.value >= 0:
        save_checkpoint(folder.best, own)
        (folder.path / DISPLACED_BEST).unlink(missing_ok=True)
    else:
        save_checkpoint(folder.path / DISPLACED_BEST, own)
        save_checkpoint(folder.best, baseline)
    scores = own.meta.scores[score], baseline.meta.scores[score]
    comparison = {
        "with_unlabeled": scores[0],
        "labeled_only": scores[1],
        "steps": {"with_unlabeled": own.meta.step, "labeled_only": baseline.meta.step},
        "difference": difference.value,
        "interval": difference.interval,
        "best": "with_unlabeled" if own_wins else "labeled_only",
    }
    best = {"step": own.meta.step, "score": scores[0]}
    publish(folder, {"best": best, "verdict": verdict(*scores, difference, score), "comparison": comparison})


@master_only
def publish(folder: RunFolder, results: dict[str, Any]) -> None:
    metrics = read_metrics(folder.path) | results | {"delivered": folder.delivered()}
    folder.write_text(METRICS_FILE, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    write_report([folder.path])

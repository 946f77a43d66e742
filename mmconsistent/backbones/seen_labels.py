"""The labels that a backbone was pre-trained on, so that no run gets hidden or validation labels through it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config
from safetensors import safe_open

from mmconsistent.data.thumbnails import read_thumbnails
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint
from mmconsistent.engine.earlier_run import trained_images, training_data
from mmconsistent.engine.registry import DATA, build
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.errors import UserError

FOLD_KEY = "labelled_fold"  # in an exported file's metadata


class LabelledFold(NamedTuple):
    percent: float
    fold: int
    classes: list[str]  # they tell one data set from another, wherever it lies
    images: Sequence[int] = ()  # the digests of the labelled files


def fold_of_run(checkpoint: Checkpoint) -> LabelledFold | None:
    """None unless the run is a pre-training on a share of a detection set."""
    meta, data = checkpoint.meta, checkpoint.meta.config["data"]
    if "percent" not in data or "detector" in meta.config["model"]:
        return None
    trained = trained_images(checkpoint)
    images = [] if trained is None else np.intersect1d(trained.digests, trained.labelled).tolist()
    return LabelledFold(data["percent"], data.get("fold", 1), list(meta.classes), images)


def refuse_seen_labels(weights: Path, recipe: Config) -> None:
    """Raises if the backbone has learnt labels that the recipe hides, or validates on."""
    if (seen := _fold_in(weights)) is None:
        return
    _refuse_another_fold(weights, seen, recipe.data)
    if seen.images and not (recipe.get("resume") and _has_started(recipe)):
        _refuse_seen_validation(weights, seen, recipe)


def _has_started(recipe: Config) -> bool:
    """Such a run keeps the split that was checked at its start."""
    return bool(RunFolder(recipe.work_dir).checkpoints())


def _refuse_seen_validation(weights: Path, seen: LabelledFold, recipe: Config) -> None:
    paths: Sequence[str] = ()
    with suppress(UserError):  # as below
        paths = training_data(recipe).val.paths  # type: ignore[attr-defined]
    if count := np.isin(read_thumbnails(paths)["digest"], np.array(seen.images, np.uint64)).sum():
        raise UserError(
            f"{weights} has learnt the labels of {count} of this run's {len(paths)} validation images, so the scores "
            "would be too high. Validate on images that it has not seen, or pre-train it again on today's labels."
        )


def _refuse_another_fold(weights: Path, seen: LabelledFold, data: Mapping[str, Any]) -> None:
    percent, fold = data.get("percent", 100), data.get("fold", 1)
    if percent == 100 or (seen.percent, seen.fold) == (percent, fold):
        return
    classes = None
    with suppress(UserError):  # a table may be made away from the data, and a run reports the fault itself
        classes = sorted(build(DATA, data).classes)
    if classes == sorted(seen.classes):
        raise UserError(
            f"{weights} has learnt the labels of data.percent={seen.percent:g} data.fold={seen.fold}, but this run has "
            f"data.percent={percent:g} data.fold={fold} and hides others. Give both the same values. A sweep takes a "
            "file for each fold, as in --backbones 'supcon_{percent}_{fold}.safetensors'."
        )


def _fold_in(weights: Path) -> LabelledFold | None:
    if weights.suffix.lower() == ".safetensors" and weights.is_file():
        with safe_open(weights, "pt") as file:
            text = (file.metadata() or {}).get(FOLD_KEY)
        try:
            return None if text is None else LabelledFold(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise UserError(f"The metadata of {weights} is damaged ({error!r}). Export it again.") from error
    with suppress(UserError):  # timm's own weights, or another tool's file
        return fold_of_run(load_checkpoint(weights))
    return None

"""Scoring a trained model: on any labelled set, or on a config's validation set."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from mmconsistent.data.data_root import move_root
from mmconsistent.data.formats import has_split
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.source import Task as LabelKind
from mmconsistent.data.images import StrPath
from mmconsistent.data.outputs import naming_errors
from mmconsistent.data.writers import refuse_existing
from mmconsistent.engine.config import check_fixed_size, read_config
from mmconsistent.engine.distributed import join_job
from mmconsistent.engine.evaluation import ScoringRequest, labels_beside
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.scoring import adopt_trained_settings, score_checkpoint
from mmconsistent.engine.tasks import Task, find_task
from mmconsistent.errors import UserError
from mmconsistent.recipes import apply_cfg_options, load_recipe

PARTS = ("val", "test", "train")  # a set's first of these is scored


@torch.no_grad()
def test(
    model: StrPath,
    data: StrPath,
    *,
    images: StrPath | None = None,
    split: str | None = None,
    out: StrPath | None = None,
    image_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    missing_labels: str = "auto",
    launcher: str = "none",
) -> dict[str, Any]:
    """Score any model that ``load`` opens on a labelled set, and return what ``mmconsistent test`` prints.

    Args:
        images: The folder of the images, where they are not in a usual place.
        split: The part to score. By default "val", else "test", else all that there is.
        out: A new file for a detector's boxes, as COCO results.
        image_size: The long side to look at, in place of the model's own.
        rename: The set's name for some of the model's classes. The others are matched by name.
        missing_labels: What an image without labels is, as in ``read_detection``.
    """
    join_job(launcher)
    checkpoint = open_model(str(model))
    task = find_task(checkpoint.meta.task)
    if image_size is not None:
        if image_size < task.least_image_size:
            raise UserError(f"--image-size must be at least {task.least_image_size}, not {image_size}.")
        check_fixed_size(checkpoint.meta.config["model"], image_size)
    if split is None:
        kind: LabelKind = "detection" if task.finds_boxes else "classification"
        split = next((part for part in PARTS if has_split(data, part, kind)), None)
    folder = None if images is None else absolute(images)
    request = ScoringRequest(Path(data), folder, split, missing_labels, rename or {}, image_size, _free(out, task))
    evaluation = task.score(checkpoint, request)
    return _with_warnings({"data": str(data), "split": split or "all", **evaluation.scores, **evaluation.details})


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from any test file that imports it


def evaluate(
    config: str | Path | Config,
    model: StrPath,
    *,
    data_root: str | Path | None = None,
    image_size: int | None = None,
    out: StrPath | None = None,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score any model that ``load`` opens on the config's validation set.

    The model's settings, the image size and the fold are the checkpoint's, so that it is scored as it was trained.
    """
    join_job(launcher)
    recipe = config if isinstance(config, Config) else read_config(config)  # it may register the model's types
    checkpoint = open_model(str(model))
    recipe = load_recipe(recipe)
    if data_root is not None:
        move_root(recipe.data, data_root, replaced=cfg_options or ())
    adopt_trained_settings(recipe, checkpoint, image_size)
    apply_cfg_options(recipe, cfg_options or {})
    return _with_warnings(score_checkpoint(recipe, checkpoint, _free(out, find_task(checkpoint.meta.task))))


def _free(out: StrPath | None, task: Task) -> Path | None:
    """Refuses now what could not be written after the scoring."""
    if out is None:
        return None
    path = Path(out)
    if not task.finds_boxes:
        raise UserError("--out writes a detector's boxes. For a classifier's answers, use `mmconsistent predict`.")
    if path.suffix.lower() != ".json" or path.is_dir():
        raise UserError(f"--out takes a new .json file, not '{out}'.")
    for file in (path, labels_beside(path)):
        refuse_existing(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming_errors(path), tempfile.TemporaryFile(dir=path.parent, suffix=".partial"):
        barrier()  # no rank may find the first rank's file
    return path


def _with_warnings(results: dict[str, Any]) -> dict[str, Any]:
    warnings = []
    if unknown := results.get("classes_model_lacks"):
        shared = next(name for name in results if name.endswith("_shared_classes"))
        warnings.append(
            f"the model lacks {', '.join(map(repr, unknown))}, which it therefore misses. {shared} is the score "
            "without. If it has another name for one, use --data with --rename MODEL_CLASS=SET_CLASS."
        )
    if count := results.get("images_trained_on"):
        unseen = [f" {name} is the score on the others." for name in results if name.endswith("_unseen_images")]
        warnings.append(f"the model was trained on {count:,} of these images, which flatters it.{''.join(unseen)}")
    if count := results.get("images_without_labels"):
        warnings.append(f"{count:,} images have no labels and were left out.")
    for warning in warnings if is_main_process() else ():
        print(f"warning: {warning}", file=sys.stderr)
    return results

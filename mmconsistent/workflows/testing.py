"""Scoring a trained model: on any labelled set, or on a config's validation set."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmconsistent.data.formats import has_split
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.source import Task as LabelKind
from mmconsistent.data.images import StrPath
from mmconsistent.data.outputs import naming_errors
from mmconsistent.data.writers import refuse_existing
from mmconsistent.engine.evaluation import Evaluation, ScoringRequest, labels_beside
from mmconsistent.engine.opening import check_named, open_model
from mmconsistent.errors import UserError
from mmconsistent.inference.exported import ExportedClassifier, ExportedDetector, is_exported, open_runtime
from mmconsistent.inference.options import check_detector_options

if TYPE_CHECKING:
    from mmengine.config import Config

PARTS = ("val", "test", "train")  # a set's first of these is scored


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
    check_named(model)
    if not Path(data).exists():
        raise UserError(f"{data}: no such file or folder.")
    file = _free(out)

    def request_for(finds_boxes: bool) -> ScoringRequest:
        _check_takes_out(file, finds_boxes)
        folder = None if images is None else absolute(images)
        part = split or first_part(data, finds_boxes)
        return ScoringRequest(Path(data), folder, part, missing_labels, rename or {}, image_size, file)

    request, evaluation = (_score_export if is_exported(model) else _score_model)(model, request_for, launcher)
    results = {"data": str(data), "split": request.split or "all", **evaluation.scores, **evaluation.details}
    return _with_warnings(results)


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from any test file that imports it


def evaluate(
    config: "str | Path | Config",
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
    check_named(model)
    file = _free(out)

    from mmengine.config import Config

    from mmconsistent.data.data_root import move_root
    from mmconsistent.engine.config import read_config
    from mmconsistent.engine.distributed import join_job
    from mmconsistent.engine.scoring import adopt_trained_settings, score_checkpoint
    from mmconsistent.engine.tasks import find_task
    from mmconsistent.recipes import apply_cfg_options, load_recipe

    join_job(launcher)
    recipe = config if isinstance(config, Config) else read_config(config)  # it may register the model's types
    checkpoint = open_model(str(model))
    recipe = load_recipe(recipe)
    if data_root is not None:
        move_root(recipe.data, data_root, replaced=cfg_options or ())
    adopt_trained_settings(recipe, checkpoint, image_size)
    apply_cfg_options(recipe, cfg_options or {})
    _check_takes_out(file, find_task(checkpoint.meta.task).finds_boxes)
    return _with_warnings(score_checkpoint(recipe, checkpoint, file))


def first_part(data: StrPath, finds_boxes: bool) -> str | None:
    kind: LabelKind = "detection" if finds_boxes else "classification"
    return next((part for part in PARTS if has_split(data, part, kind)), None)


def is_first_rank() -> bool:
    return not _has_ranks() or int(os.environ.get("RANK", 0)) == 0


def _has_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _score_model(
    model: StrPath, request_for: Callable[[bool], ScoringRequest], launcher: str
) -> tuple[ScoringRequest, Evaluation]:
    import torch

    from mmconsistent.engine.config import check_fixed_size
    from mmconsistent.engine.distributed import join_job
    from mmconsistent.engine.tasks import find_task

    join_job(launcher)
    checkpoint = open_model(str(model))
    task = find_task(checkpoint.meta.task)
    request = request_for(task.finds_boxes)
    if request.image_size is not None:
        if request.image_size < task.least_image_size:
            raise UserError(f"--image-size must be at least {task.least_image_size}, not {request.image_size}.")
        check_fixed_size(checkpoint.meta.config["model"], request.image_size)
    with torch.no_grad():
        return request, task.score(checkpoint, request)


def _score_export(
    model: StrPath, request_for: Callable[[bool], ScoringRequest], launcher: str
) -> tuple[ScoringRequest, Evaluation]:
    from mmconsistent.scoring.classifiers import read_samples
    from mmconsistent.scoring.detectors import score_detector
    from mmconsistent.workflows.measuring import Measuring

    if launcher != "none" or _has_ranks():
        raise UserError("An exported file is scored in one process. Use `mmconsistent test` without a launcher.")
    runtime = open_runtime(model)
    request = request_for(finds_boxes := runtime.facts["task"] == "detection")
    check_detector_options(image_size=request.image_size)
    if finds_boxes:
        detector = ExportedDetector(runtime, image_size=request.image_size)
        return request, score_detector(request, Measuring(detector, request.rename).on_boxes)
    classifier = ExportedClassifier(runtime, image_size=request.image_size)
    return request, Measuring(classifier, request.rename).on_classes(read_samples(request))


def _check_takes_out(out: Path | None, finds_boxes: bool) -> None:
    if out and not finds_boxes:
        raise UserError("--out writes a detector's boxes. For a classifier's answers, use `mmconsistent predict`.")


def _free(out: StrPath | None) -> Path | None:
    """Refuses now what could not be written after the scoring."""
    if out is None:
        return None
    path = Path(out)
    if path.suffix.lower() != ".json" or path.is_dir():
        raise UserError(f"--out takes a new .json file, not '{out}'.")
    for file in (path, labels_beside(path)):
        refuse_existing(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming_errors(path), tempfile.TemporaryFile(dir=path.parent, suffix=".partial"):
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
    for warning in warnings if is_first_rank() else ():
        print(f"warning: {warning}", file=sys.stderr)
    return results

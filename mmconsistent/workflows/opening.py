"""Opening what a user names as a model."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

from mmconsistent.data.images import StrPath, walk_files
from mmconsistent.engine.opening import open_model
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import BoxPredictor
from mmconsistent.inference.exported import exported_predictor, is_exported, open_runtime
from mmconsistent.inference.options import check_detector_options
from mmconsistent.workflows.models import ClassificationModel, DetectionModel, Model

EXAMPLES_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def load(
    model: StrPath | None = None,
    *more_models: StrPath,
    threshold: float | None = None,
    flips: bool = False,
    image_size: int | None = None,
    examples: StrPath | None = None,
    device: str | int | None = None,
) -> Model:
    """Open a run folder's best.pth, a checkpoint, an exported file, or another library's detector.

    Args:
        more_models: Further classifiers, such as other folds, whose probabilities are averaged in.
        threshold: For a detector, one score threshold in place of the run's per-class ones.
        flips: For a classifier, also average over the mirrored image.
        image_size: For a detector, the long side to look at in place of the one that it was scored at.
        examples: A folder with a few images of each class, among which images are then classified. ``model`` is a
            few-shot model, a timm name or a backbone file; by default it is DINOv2-S.
        device: "cpu", "cuda" or "cuda:1". By default a checkpoint takes the GPU if there is one, and an exported
            file the CPU.
    """
    if model is None:
        if examples is None:
            raise UserError("Name a model, or give `examples` to classify by.")
        model = EXAMPLES_BACKBONE
    sources = (model, *more_models)
    check_detector_options(threshold, image_size)
    predictor: Any
    if examples is not None:
        if more_models or flips or threshold is not None or image_size is not None:
            raise UserError("--examples takes one model, and none of --flips, --threshold and --image-size.")
        from mmconsistent.openworld.fewshot.predictor import FewShotPredictor

        predictor = FewShotPredictor(str(model), Path(examples), device)
    elif is_exported(model) and not more_models:
        predictor = exported_predictor(open_runtime(model, device), threshold, flips, image_size)
    else:
        checkpoints = [open_model(str(path)) for path in sources]
        from mmconsistent.engine.tasks import find_task  # it needs torch

        predictor = find_task(checkpoints[0].meta.task).predictor(checkpoints, threshold, flips, image_size, device)
    loaded = DetectionModel(predictor) if isinstance(predictor, BoxPredictor) else ClassificationModel(predictor)
    loaded.identity = {
        "model": [_fingerprint(source) for source in sources],
        "--threshold": threshold,
        "--flips": flips,
        "--image-size": image_size,
        "--examples": examples and _fingerprint(examples),
    }
    return loaded


def _fingerprint(source: StrPath) -> int | str:
    """A checksum of a file, a run's best.pth, or a folder's files with their names. Anything else is a name."""
    path = best if (best := Path(source, "best.pth")).is_file() else Path(source)
    if not path.exists():
        return str(source)
    if path.suffix.lower() == ".xml":  # OpenVINO keeps the weights beside it
        path = path.with_suffix(".bin")
    checksum = 0
    for name in map(Path, sorted(walk_files(path))) if path.is_dir() else [path]:
        checksum = zlib.crc32(bytes(name.relative_to(path)), checksum)
        if name.is_file():
            with name.open("rb") as file:
                for block in iter(partial(file.read, 2**24), b""):
                    checksum = zlib.crc32(block, checksum)
    return checksum

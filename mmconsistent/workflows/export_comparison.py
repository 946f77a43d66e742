"""An exported file's score and speed, beside the original's."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from mmconsistent.data.class_matching import match_classes
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.images import StrPath
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.earlier_run import data_after
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import BoxPredictor
from mmconsistent.scoring.classifiers import read_samples
from mmconsistent.scoring.detectors import read_truth
from mmconsistent.workflows.measuring import Measuring
from mmconsistent.workflows.testing import first_part

COMPARED_VIEWS = 100  # images or tiles of the run's validation set, so that an export stays short
LEAST_COMPARED_IMAGES = 5
_BLANK_RUNS = 3


class Labelled(NamedTuple):
    images: DetectionSet | ClassificationSet
    description: str


def comparison_set(
    checkpoint: Checkpoint, original: Any, data: StrPath | None, images: StrPath | None
) -> Labelled | None:
    """The user's set, or else some of the run's validation images if they are still there."""
    finds_boxes = isinstance(original, BoxPredictor)
    if data is not None:
        request = ScoringRequest(
            Path(data), absolute(images) if images else None, first_part(data, finds_boxes), "auto", {}, None, None
        )
        own = read_truth(request)[0] if finds_boxes else read_samples(request)
        match_classes(original.classes, own.classes, own.labels)
        return Labelled(own, f"the {len(own):,} images of {data}")
    if not checkpoint.meta.split_hash:  # another library's model
        return None
    with suppress(UserError, OSError):  # the data is on another machine
        run_data = data_after(checkpoint, "score", {**checkpoint.meta.config["data"], "classes": original.classes})
        val = getattr(run_data, "val" if finds_boxes else "val_set", None)
        if isinstance(val, DetectionSet if finds_boxes else ClassificationSet) and len(val):
            tiles = len(original.read(val.paths[0])) if finds_boxes else 1
            count = min(len(val), max(LEAST_COMPARED_IMAGES, COMPARED_VIEWS // tiles))
            some = val.subset(np.linspace(0, len(val) - 1, count).round().astype(int))
            match_classes(original.classes, some.classes, some.labels)
            if all(Path(path).is_file() for path in some.paths):
                return Labelled(some, f"{count} of the run's {len(val):,} validation images")
    return None


def compare(predictors: Mapping[str, Any], labelled: Labelled | None) -> str:
    """A table with a row for each predictor."""
    width, lines = max(map(len, predictors)), []
    for name, predictor in predictors.items():
        measuring = Measuring(predictor)
        score = _measure(measuring, labelled)
        lines.append(f"  {name:{width}}  {score}{1000 * median(measuring.seconds):8.1f} ms an image")
    if labelled is None:
        return "\n".join(["On a blank picture (for scores too, give labelled images with --data):", *lines])
    return "\n".join([f"On {labelled.description}, one at a time and without decoding:", *lines])


def _measure(measuring: Measuring, labelled: Labelled | None) -> str:
    predictor = measuring.predictor
    if labelled is not None:
        if isinstance(labelled.images, DetectionSet):
            return f"{100 * measuring.on_boxes(labelled.images)[0].scores['mAP']:5.1f} mAP"
        return f"{100 * measuring.on_classes(labelled.images).scores['accuracy']:5.1f}% right"
    finds_boxes = isinstance(predictor, BoxPredictor)
    side = predictor.framing.image_size if finds_boxes else predictor.image_size
    blank = np.full((side, side, 3), 128, np.uint8)
    for _ in range(_BLANK_RUNS):
        measuring.timed(
            *((predictor.find, predictor.prepare(blank)) if finds_boxes else (predictor.probabilities, blank))
        )
    return ""

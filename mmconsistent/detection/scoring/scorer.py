"""Running a detector over a labelled set, and scoring what it finds. Training's validation and ``test`` share it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from mmengine.dist import get_dist_info, is_main_process
from mmengine.structures import InstanceData

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList, UnreadableImage
from mmconsistent.data.samplers import share_of
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Detector
from mmconsistent.detection.inference.detect import detect
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.distributed import current_device, gather_lists
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.scoring import was_trained_on
from mmconsistent.engine.whole_set import each_batch
from mmconsistent.scoring.box_metrics import COCO_BOX_LIMIT, box_limit
from mmconsistent.scoring.detectors import evaluate_boxes, in_labels_of_set, match_to, score_detector

Find = Callable[[list[list[View]]], list[InstanceData]]  # images, as ``Framing`` gives them -> the boxes of each


@dataclass(frozen=True)
class BoxScorer:
    """Every rank makes the same calls, and gets the same results.

    Attributes:
        truth: An upright set. Its classes are matched with a detector's by name.
        rename: The truth's name for some of the detector's classes.
    """

    truth: DetectionSet
    framing: Framing
    batch_size: int = 8
    rename: Mapping[str, str] | None = None

    def evaluate(self, model: ConsistentTeacher) -> tuple[Evaluation, np.ndarray]:
        """The scores of the model's predicting detector, and the detections behind them."""
        match, detector = match_to(self.truth, model.predictor.classes, self.rename), self._roomy(model.predictor)
        detections = self.detect_all(detector)
        settings = {
            "image_size": self.framing.image_size,
            "scored_model": model.predict_with,
            "scored_detector": model.students[-1],
            "score_threshold": detector.post_processor.score_thr,
            "max_boxes": detector.post_processor.max_per_img,
        }
        return evaluate_boxes(self.truth, detections, match, settings), detections

    def detect_all(self, detector: Detector) -> np.ndarray:
        """Rows as ``score_boxes`` takes them, with the truth's labels. Boxes of classes that it lacks are dropped."""
        match = match_to(self.truth, detector.classes, self.rename)
        rows = find_rows(self.truth.paths, self.framing, partial(detect, self._roomy(detector)), self.batch_size)
        return in_labels_of_set(rows, match)

    def _roomy(self, detector: Detector) -> Detector:
        """With room for the truth's fullest image. A copy gets it, since these labels must not change training."""
        if (limit := box_limit(self.truth)) > max(COCO_BOX_LIMIT, detector.post_processor.max_per_img):
            detector = detector.twin()
            detector.widen_limits(max_boxes=limit)
        return detector


def score_checkpoint(checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
    framing = Framing.of(checkpoint.meta.config["data"], checkpoint.meta.pixel_range)
    if request.image_size:
        framing = framing.resized(request.image_size)

    def evaluate(truth: DetectionSet) -> tuple[Evaluation, np.ndarray]:
        return BoxScorer(truth, framing, rename=request.rename).evaluate(restore_model(checkpoint).to(current_device()))

    request = request if is_main_process() else replace(request, out=None)
    return score_detector(request, evaluate, partial(was_trained_on, checkpoint))


def find_rows(
    paths: PathList, framing: Framing, find: Find, batch_size: int, skip_unreadable: bool = False
) -> np.ndarray:
    """(K, 7) what ``find`` gives for all the images, in their order. Each image is seen by exactly one rank."""
    rank, ranks = get_dist_info()
    own, batch_size = share_of(len(paths), rank, ranks), math.ceil(batch_size / framing.tiling**2)
    batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
    rows = [np.zeros((0, 7))]
    load = partial(_read_batch, paths, framing, batches, skip_unreadable)
    with closing(each_batch(load, range(len(batches)), "Scoring")) as read:
        for views in read:
            for index, found in zip(views, find(list(views.values())), strict=True):
                rows.append(np.column_stack([np.full(len(found), index), found.bboxes, found.scores, found.labels]))
    return np.concatenate(gather_lists(rows))


def _read_batch(
    paths: PathList, framing: Framing, batches: Sequence[range], skip_unreadable: bool, number: int
) -> dict[int, list[View]]:
    views = {}
    for index in batches[number]:
        with suppress(UnreadableImage) if skip_unreadable else nullcontext():
            views[index] = framing.read(paths[index])
    return views

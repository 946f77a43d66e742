"""Scoring a detector on the validation set."""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import cached_property

import numpy as np
from mmengine.dist import get_dist_info
from mmengine.structures import InstanceData
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import UnreadableImage
from mmconsistent.data.samplers import share_of
from mmconsistent.detection.data.sets import DetectionData
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Detector
from mmconsistent.detection.inference.detect import detect
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.detection.scoring.diagnostics import inconsistency, pseudo_box_quality
from mmconsistent.detection.scoring.figures import confidence_iou_map, prediction_sheets, pseudo_box_sheet
from mmconsistent.detection.scoring.metrics import score_boxes
from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.registry import EVALUATORS


@EVALUATORS.register_module()
class DetectionEvaluator(Evaluator):
    """COCO's metrics of the model's predicting detector, which is the teacher unless the config says otherwise.

    Args:
        score_student: Also report ``student_mAP``. It never decides best.pth.
        probe_images: How many unlabelled images the diagnostics look at; 0 for none.
    """

    main_score = "mAP"

    def __init__(
        self, data: DetectionData, batch_size: int = 8, score_student: bool = False, probe_images: int = 100
    ) -> None:
        self.probe_images = probe_images
        self._earlier_pseudo_boxes: np.ndarray | None = None
        self.data, self.batch_size, self.score_student = data, batch_size, score_student
        self.detections = np.zeros((0, 7), np.float32)  # of the latest evaluation, as score_boxes takes them
        self.thresholds: list[float] = []

    def evaluate(self, model: ConsistentTeacher) -> Evaluation:
        self.detections = self.detect_all(model.predictor)
        scores, per_class, self.thresholds = score_boxes(self.data.val, self.detections)
        if self.score_student:
            scores["student_mAP"] = score_boxes(self.data.val, self.detect_all(model.learner.student)).scores["mAP"]
        details = {
            "scored_model": model.predict_with,
            "score_threshold": model.predictor.post_processor.score_thr,
            "class_thresholds": dict(zip(model.classes, self.thresholds, strict=True)),
            "per_class": per_class,
        }
        return Evaluation(scores, details)

    def diagnostics(self, model: ConsistentTeacher) -> dict[str, float]:
        """The pseudo boxes on fixed unlabelled images: against hidden labels, and against the previous evaluation's."""
        if not (self.probe_images and model.schedule.weight > 0 and model.pseudo_filter.has_thresholds):
            return {}
        if len(probe := self._probe) == 0:
            return {}
        rows = self._rows(
            probe, lambda images: [model.pseudo_boxes_of(views[0]) for views in images], skip_unreadable=True
        )
        values = {f"pseudo_box_quality/{name}": value for name, value in pseudo_box_quality(probe, rows).items()}
        if self._earlier_pseudo_boxes is not None:
            values["inconsistency/teacher"] = inconsistency(probe, self._earlier_pseudo_boxes, rows)
        self._earlier_pseudo_boxes = rows
        return values

    def detect_all(self, detector: Detector) -> np.ndarray:
        return self._rows(self.data.val, lambda images: detect(detector, images))

    def figures(self, model: ConsistentTeacher) -> dict[str, Image.Image]:
        figures = prediction_sheets(self.data.val, self.detections, self.thresholds)
        if model.schedule.weight > 0 and (sheet := pseudo_box_sheet(model, self.data)):
            figures["Pseudo boxes on unlabelled images, with the teacher's scores"] = sheet
        return figures | {
            "Confidence against IoU on validation images": confidence_iou_map(self.data.val, self.detections)
        }

    @cached_property
    def _probe(self) -> DetectionSet:
        return self.data.probe(self.probe_images)

    def _rows(
        self,
        images: DetectionSet,
        find: Callable[[list[list[View]]], list[InstanceData]],
        skip_unreadable: bool = False,
    ) -> np.ndarray:
        """Each image is seen by exactly one rank."""
        own = share_of(len(images), *get_dist_info())

        def load(start: int) -> dict[int, list[View]]:
            views = {}
            for index in range(start, min(start + self.batch_size, own.stop)):
                with suppress(UnreadableImage) if skip_unreadable else nullcontext():
                    views[index] = self.data.framing.read(images.paths[index])
            return views

        rows = [np.zeros((0, 7))]
        with closing(prefetch(load, own[:: self.batch_size])) as batches:
            for views in batches:
                for index, found in zip(views, find(list(views.values())), strict=True):
                    rows.append(np.column_stack([np.full(len(found), index), found.bboxes, found.scores, found.labels]))
        return np.concatenate(gather_lists(rows))

"""Scoring a detector on the validation set."""

from contextlib import closing

import numpy as np
from mmdet.models import SingleStageDetector
from mmengine.dist import get_dist_info
from PIL import Image

from mmconsistent.data.samplers import share_of
from mmconsistent.detection.data import DetectionData, read_photo
from mmconsistent.detection.detector import detect
from mmconsistent.detection.figures import prediction_sheets, pseudo_box_sheet
from mmconsistent.detection.metrics import score_boxes
from mmconsistent.detection.teacher_student import ConsistentTeacher
from mmconsistent.detection.views import View, plain_view
from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.registry import EVALUATORS


@EVALUATORS.register_module()
class DetectionEvaluator(Evaluator):
    """COCO's metrics of the model's predicting detector, which is the teacher unless the config says otherwise.

    Args:
        score_student: Also report ``student_mAP``. It never decides best.pth.
    """

    main_score = "mAP"

    def __init__(self, data: DetectionData, batch_size: int = 8, score_student: bool = False) -> None:
        self.data, self.batch_size, self.score_student = data, batch_size, score_student
        self.detections = np.zeros((0, 7), np.float32)  # of the latest evaluation, as score_boxes takes them
        self.thresholds: list[float] = []

    def evaluate(self, model: ConsistentTeacher) -> Evaluation:
        self.detections = self.detect_all(model.predictor)
        scores, per_class, self.thresholds = score_boxes(self.data.val, self.detections)
        if self.score_student:
            scores["student_mAP"] = score_boxes(self.data.val, self.detect_all(model.student)).scores["mAP"]
        details = {
            "scored_model": model.predict_with,
            "score_threshold": model.detector_config.get("test_cfg", {}).get("score_thr", 0.05),
            "class_thresholds": dict(zip(model.classes, self.thresholds, strict=True)),
            "per_class": per_class,
        }
        return Evaluation(scores, details)

    def detect_all(self, detector: SingleStageDetector) -> np.ndarray:
        """Each image is seen by exactly one rank."""
        own = share_of(len(self.data.val), *get_dist_info())

        def load(start: int) -> list[View]:
            return [self._view(index) for index in range(start, min(start + self.batch_size, own.stop))]

        rows = []
        with closing(prefetch(load, own[:: self.batch_size])) as batches:
            found_per_image = (found for views in batches for found in detect(detector, views))
            for index, found in zip(own, found_per_image, strict=True):
                rows.append(np.column_stack([np.full(len(found), index), found.bboxes, found.scores, found.labels]))
        return np.concatenate(gather_lists(rows))

    def figures(self, model: ConsistentTeacher) -> dict[str, Image.Image]:
        figures = prediction_sheets(self.data.val, self.detections, self.thresholds)
        if model.schedule.weight > 0 and (sheet := pseudo_box_sheet(model, self.data)):
            figures["Pseudo boxes on unlabelled images, with the teacher's scores"] = sheet
        return figures

    def _view(self, index: int) -> View:
        photo = read_photo(self.data.val, index, self.data.image_size)
        return plain_view(photo, self.data.image_size, self.data.short_side)

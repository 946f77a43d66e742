"""Scoring a detector on the validation set."""

from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.data.box_sizes import SIZES, count_by_size
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection.data.sets import DetectionData
from mmconsistent.detection.detectors.base import Detector
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.detection.scoring.diagnostics import inconsistency, pseudo_box_quality
from mmconsistent.detection.scoring.figures import (
    confidence_iou_map,
    precision_recall_figure,
    prediction_sheets,
    pseudo_box_sheet,
)
from mmconsistent.detection.scoring.scorer import BoxScorer, find_rows
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS
from mmconsistent.reports.pictures import confusion_figure
from mmconsistent.scoring.box_metrics import box_confusion, mean_ap, precision_curves
from mmconsistent.scoring.results import write_results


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
        self._kept = self.detections  # those that reach their class's threshold

    def evaluate(self, model: ConsistentTeacher) -> Evaluation:
        evaluation, self.detections = self._scorer.evaluate(model)
        thresholds = np.array(list(evaluation.details["class_thresholds"].values()))
        self._kept = self.detections[self.detections[:, 5] >= thresholds[self.detections[:, 6].astype(int)]]
        self._confusion = box_confusion(self.data.val, self._kept)
        evaluation.details["outcomes"] = _outcomes(self._confusion)
        evaluation.details["tables"] = {"Object size": _scores_by_size(self.data.val, evaluation.scores)}
        if self.score_student:
            evaluation.scores["student_mAP"] = mean_ap(self.data.val, self.detect_all(model.learner.student))
        return evaluation

    def diagnostics(self, model: ConsistentTeacher) -> dict[str, float]:
        """The pseudo boxes on fixed unlabelled images: against hidden labels, and against the previous evaluation's."""
        if not (self.probe_images and model.schedule.weight > 0 and model.pseudo_filter.has_thresholds):
            return {}
        if len(probe := self._probe) == 0:
            return {}
        rows = find_rows(
            probe.paths,
            self.data.framing,
            lambda images: [model.pseudo_boxes_of(views) for views in images],
            self.batch_size,
            skip_unreadable=True,
        )
        values = {f"pseudo_box_quality/{name}": value for name, value in pseudo_box_quality(probe, rows).items()}
        if self._earlier_pseudo_boxes is not None:
            values["inconsistency/teacher"] = inconsistency(probe, self._earlier_pseudo_boxes, rows)
        self._earlier_pseudo_boxes = rows
        return values

    def detect_all(self, detector: Detector) -> np.ndarray:
        return self._scorer.detect_all(detector)

    def write_results(self, out: Path) -> dict[str, str]:
        """The latest evaluation's detections, as COCO results."""
        return write_results(self.data.val, self.detections, out, *self.data.val_source())

    def figures(self, model: ConsistentTeacher) -> dict[str, Image.Image]:
        val = self.data.val
        figures = prediction_sheets(val, self._kept) | {
            "Confusion matrix at the thresholds": confusion_figure(self._confusion, [*val.classes, "(nothing)"]),
            "Precision against recall, at IoU 0.5": precision_recall_figure(precision_curves(val, self.detections)),
            "Confidence against IoU on validation images": confidence_iou_map(val, self.detections),
        }
        if model.schedule.weight > 0 and (sheet := pseudo_box_sheet(model, self.data)):
            figures["Pseudo boxes on unlabelled images, with the teacher's confidence"] = sheet
        return figures

    @cached_property
    def _probe(self) -> DetectionSet:
        return self.data.probe(self.probe_images)

    @property
    def _scorer(self) -> BoxScorer:
        return BoxScorer(self.data.val, self.data.framing, self.batch_size)


def _outcomes(confusion: np.ndarray) -> dict[str, int]:
    found, paired = int(confusion[:-1, :-1].trace()), int(confusion[:-1, :-1].sum())
    missed, false = int(confusion[:, -1].sum()), int(confusion[-1].sum())
    return {"found": found, "wrong_class": paired - found, "missed": missed, "false": false}


def _scores_by_size(truth: DetectionSet, scores: dict[str, float]) -> dict[str, dict[str, float]]:
    return {
        f"{size}, {SIZES[size]}": {"boxes": count, "AP": scores[f"coco/AP_{size}"], "AR": scores[f"coco/AR_{size}"]}
        for size, count in count_by_size(truth.areas[~truth.crowd]).items()
        if f"coco/AP_{size}" in scores
    }

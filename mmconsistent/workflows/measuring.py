"""Running a loaded model over a labelled set, one image at a time, for its scores and its speed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmconsistent.data.class_matching import match_classes
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.progress_bar import with_bar
from mmconsistent.engine.evaluation import Evaluation
from mmconsistent.inference.squares import decoded_side
from mmconsistent.scoring.classifiers import evaluate_answers
from mmconsistent.scoring.detectors import evaluate_boxes, in_labels_of_set, match_to


@dataclass
class Measuring:
    """``predictor`` is a ``BoxPredictor``, or has the interface of ``ClassifierPredictor``."""

    predictor: Any
    rename: Mapping[str, str] | None = None
    seconds: list[float] = field(default_factory=list)  # of each image, from its decoded pixels to its result

    def on_boxes(self, truth: DetectionSet) -> tuple[Evaluation, np.ndarray]:
        """The scores, and the detections behind them."""
        predictor, rows = self.predictor, []
        match = match_to(truth, predictor.classes, self.rename)
        for index in with_bar(range(len(truth)), "Scoring"):
            found = self.timed(predictor.find, predictor.read(truth.paths[index]))
            rows.append(np.column_stack([np.full(len(found.scores), index), *found]))
        detections = in_labels_of_set(np.concatenate(rows), match)
        settings = {"image_size": predictor.framing.image_size, "score_threshold": predictor.min_score}
        return evaluate_boxes(truth, detections, match, settings | {"max_boxes": predictor.max_boxes}), detections

    def on_classes(self, samples: ClassificationSet) -> Evaluation:
        predictor, size = self.predictor, self.predictor.image_size
        match = match_classes(predictor.classes, samples.classes, samples.labels, self.rename)
        samples = replace(samples, pixel_range=predictor.pixel_ranges[0])
        images = (samples.read(index, decoded_side(size)) for index in with_bar(range(len(samples)), "Scoring"))
        answers = np.array([self.timed(predictor.probabilities, image).argmax() for image in images])
        return evaluate_answers(samples, answers, predictor.classes, match, size)

    def timed(self, run: Any, image: Any) -> Any:
        started = time.perf_counter()
        (result,) = run([image])
        self.seconds.append(time.perf_counter() - started)
        return result

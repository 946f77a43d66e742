"""Trained detectors and classifiers behind the one interface that ``predict`` needs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import draw_boxes
from mmconsistent.data.images import image_size, read_image
from mmconsistent.data.writers import refuse_existing, relative_to_file, write_csv, write_detections
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.classification.predictor import ClassifierPredictor
    from mmconsistent.detection.inference.predictor import DetectorPredictor
    from mmconsistent.openworld.fewshot.predictor import FewShotPredictor

DRAWN_LONG_SIDE = 1600


@dataclass(frozen=True)
class Prediction:
    """One image's objects, or its classes, best first."""

    path: str
    names: list[str]
    scores: np.ndarray  # (K,)
    boxes: np.ndarray | None  # (K, 4) x1, y1, x2, y2 in the upright image's pixels; None from a classifier
    uncertainty: float  # from 0 to 1; the higher, the more the image is worth labelling


class Model(ABC):
    classes: tuple[str, ...]

    def __call__(self, image: np.ndarray) -> Prediction:
        """Predict on one uint8 RGB array, (H, W, 3)."""
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise UserError("A model takes a uint8 RGB array of shape (H, W, 3). For files, use mmconsistent.predict.")
        return self.predict_prepared({"": self.prepare(image)})[0]

    def draw(self, prediction: Prediction) -> Image.Image:
        picture = Image.fromarray(read_image(prediction.path, min_long_side=DRAWN_LONG_SIDE))
        picture.thumbnail((DRAWN_LONG_SIDE, DRAWN_LONG_SIDE))
        if prediction.boxes is None:  # a frame with the likeliest class
            boxes = np.array([[0, 0, *picture.size]])
        else:
            boxes = prediction.boxes * np.tile(np.divide(picture.size, image_size(prediction.path)), 2)
        names = prediction.names[: len(boxes)]
        captions = [f"{name} {score:.2f}" for name, score in zip(names, prediction.scores, strict=False)]
        return draw_boxes(picture, boxes, captions, [self.classes.index(name) for name in names])

    @abstractmethod
    def prepare(self, image: np.ndarray) -> Any: ...

    @abstractmethod
    def read(self, path: str) -> Any:
        """Like ``prepare``, from a file."""

    @abstractmethod
    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]: ...

    @abstractmethod
    def choose_format(self, out: Path, format: str | None) -> str:
        """The format that ``out`` is written in. Raises UserError if the two do not suit each other or this model."""

    @abstractmethod
    def write(self, predictions: Sequence[Prediction], out: Path, format: str, input_root: Path) -> None: ...


class DetectionModel(Model):
    def __init__(self, predictor: "DetectorPredictor") -> None:
        self.predictor, self.classes = predictor, predictor.classes

    def prepare(self, image: np.ndarray) -> Any:
        return self.predictor.prepare(image)

    def read(self, path: str) -> Any:
        return self.predictor.read(path)

    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]:
        return [
            Prediction(
                path, [self.classes[label] for label in found.labels], found.scores, found.boxes, found.uncertainty
            )
            for path, found in zip(prepared, self.predictor.detect(list(prepared.values())), strict=True)
        ]

    def choose_format(self, out: Path, format: str | None) -> str:
        format = format or ("csv" if out.suffix.lower() == ".csv" else "coco")
        refuse_existing(out, format)
        return format

    def write(self, predictions: Sequence[Prediction], out: Path, format: str, input_root: Path) -> None:
        label_of = {name: label for label, name in enumerate(self.classes)}
        detections = DetectionSet.build(
            classes=self.classes,
            paths=[prediction.path for prediction in predictions],
            sizes=[image_size(prediction.path) for prediction in predictions],
            owners=np.repeat(np.arange(len(predictions)), [len(prediction.names) for prediction in predictions]),
            boxes=np.concatenate([prediction.boxes for prediction in predictions if prediction.boxes is not None]),
            labels=[label_of[name] for prediction in predictions for name in prediction.names],
        )
        scores = np.concatenate([prediction.scores for prediction in predictions])
        write_detections(detections, scores, out, format, input_root=input_root)


class ClassificationModel(Model):
    def __init__(self, predictor: "ClassifierPredictor | FewShotPredictor") -> None:
        self.predictor, self.classes = predictor, predictor.classes

    def prepare(self, image: np.ndarray) -> np.ndarray:
        return image

    def read(self, path: str) -> np.ndarray:
        return read_image(path, min_long_side=2 * self.predictor.image_size)

    def predict_prepared(self, prepared: Mapping[str, np.ndarray]) -> list[Prediction]:
        predictions = []
        for path, probabilities in zip(prepared, self.predictor.probabilities(list(prepared.values())), strict=True):
            order = np.argsort(-probabilities, kind="stable")
            ranked = probabilities[order]
            predictions.append(
                Prediction(path, [self.classes[i] for i in order], ranked, None, float(1 - ranked[0] + ranked[1]))
            )
        return predictions

    def choose_format(self, out: Path, format: str | None) -> str:
        if format not in (None, "csv", "kaggle") or out.suffix.lower() != ".csv":
            raise UserError("A classifier writes a .csv file, in the format csv or kaggle.")
        return format or "csv"

    def write(self, predictions: Sequence[Prediction], out: Path, format: str, input_root: Path) -> None:
        from mmconsistent.classification.submission import write_submission

        if format == "kaggle":
            chosen = np.array([[name == prediction.names[0] for name in self.classes] for prediction in predictions])
            write_submission(out, [prediction.path for prediction in predictions], chosen, self.predictor.label_numbers)
            return
        rows = [(relative_to_file(p.path, out), p.names[0], round(float(p.scores[0]), 5)) for p in predictions]
        write_csv(out, ("image", "label", "score"), rows)

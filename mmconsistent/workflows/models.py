"""Trained detectors and classifiers behind the one interface that ``predict`` needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import draw_boxes
from mmconsistent.data.images import as_rgb, image_size, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.writers import Part, refuse_existing, refuse_unfit, relative_to_file, write_csv, write_in_parts
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.classification.predictor import ClassifierPredictor
    from mmconsistent.detection.inference.predictor import DetectorPredictor
    from mmconsistent.openworld.fewshot.predictor import FewShotPredictor

DRAWN_LONG_SIDE = 1600
IMAGES_PER_PART = 256


@dataclass(frozen=True)
class Prediction:
    """One image's objects, or its classes, best first."""

    path: str
    names: list[str]
    scores: np.ndarray  # (K,)
    boxes: np.ndarray | None  # (K, 4) x1, y1, x2, y2 in the upright image's pixels; None from a classifier
    uncertainty: float  # from 0 to 1; the higher, the more the image is worth labelling
    size: tuple[int, ...] = ()  # the upright image's width and height


class Model(ABC):
    """What ``mmconsistent.load`` returns.

    Attributes:
        pixel_ranges: Those that it was trained with. Only an ensemble has more than one.
        read: Like ``prepare``, from a file. It holds no network, so that it can be sent to a worker process.
        identity: What it was loaded from, and with which options. An interrupted run continues only with the same.
    """

    classes: tuple[str, ...]
    pixel_ranges: Sequence[PixelRange]
    read: Callable[[str], Any]
    identity: Mapping[str, Any] = MappingProxyType({})

    def __call__(self, image: np.ndarray) -> Prediction:
        """Predict on one grey or RGB array, (H, W) or (H, W, 3). Deep values are read as those of a file are."""
        is_image = (
            isinstance(image, np.ndarray) and image.size and image.ndim > 1 and image.shape[2:] in ((), (1,), (3,))
        )
        has_range = all(isinstance(values, list | tuple) for values in self.pixel_ranges)
        if not is_image or not (image.dtype in (np.uint8, np.uint16) or (has_range and image.dtype.kind in "uif")):
            raise UserError(
                "A model takes a uint8 or uint16 array of shape (H, W, 3), in RGB, or (H, W); and other numbers only "
                "if it was trained on deep images. For files, use mmconsistent.predict."
            )
        return replace(self.predict_prepared({"": self.prepare(image)})[0], size=image.shape[1::-1])

    def draw(self, prediction: Prediction) -> Image.Image:
        pixels = read_image(prediction.path, min_long_side=DRAWN_LONG_SIDE, pixel_range=self.pixel_ranges[0])
        picture = Image.fromarray(pixels)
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
    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]: ...

    @abstractmethod
    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        """The format that ``out`` is written in. Raises UserError unless it suits the name, model and images."""

    @abstractmethod
    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        """It may go through the predictions several times, and never holds them all."""


class DetectionModel(Model):
    def __init__(self, predictor: "DetectorPredictor") -> None:
        self.predictor, self.classes = predictor, predictor.classes
        self.pixel_ranges, self.read = [predictor.framing.pixel_range], predictor.framing.read

    def prepare(self, image: np.ndarray) -> Any:
        return self.predictor.prepare(as_rgb(image, self.pixel_ranges[0]))

    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]:
        return [
            Prediction(
                path, [self.classes[label] for label in found.labels], found.scores, found.boxes, found.uncertainty
            )
            for path, found in zip(prepared, self.predictor.detect(list(prepared.values())), strict=True)
        ]

    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        format = format or ("csv" if out.suffix.lower() == ".csv" else "coco")
        refuse_unfit(out, format, self.classes, images)
        return format

    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        write_in_parts(partial(self._parts, predictions), out, format, input_root=input_root)

    def _parts(self, predictions: Iterable[Prediction]) -> Iterator[Part]:
        label_of = {name: label for label, name in enumerate(self.classes)}
        remaining, first_id = iter(predictions), 1
        while part := list(islice(remaining, IMAGES_PER_PART)):
            detections = DetectionSet.build(
                classes=self.classes,
                paths=[prediction.path for prediction in part],
                sizes=[prediction.size for prediction in part],
                owners=np.repeat(np.arange(len(part)), [len(prediction.names) for prediction in part]),
                boxes=np.concatenate([prediction.boxes for prediction in part if prediction.boxes is not None]),
                labels=[label_of[name] for prediction in part for name in prediction.names],
                image_ids=first_id + np.arange(len(part)),
            )
            first_id += len(part)
            yield detections, np.concatenate([prediction.scores for prediction in part])


class ClassificationModel(Model):
    """A prepared image is its pixels under each of the ``pixel_ranges``."""

    def __init__(self, predictor: "ClassifierPredictor | FewShotPredictor") -> None:
        self.predictor, self.classes, self.pixel_ranges = predictor, predictor.classes, predictor.pixel_ranges
        self.read = partial(_read_under_ranges, min_long_side=2 * predictor.image_size, ranges=self.pixel_ranges)

    def prepare(self, image: np.ndarray) -> list[np.ndarray]:
        return [as_rgb(image, pixel_range) for pixel_range in self.pixel_ranges]

    def predict_prepared(self, prepared: Mapping[str, list[np.ndarray]]) -> list[Prediction]:
        predictions = []
        per_range = zip(*prepared.values(), strict=True)
        for path, probabilities in zip(prepared, self.predictor.probabilities(*per_range), strict=True):
            order = np.argsort(-probabilities, kind="stable")
            ranked = probabilities[order]
            predictions.append(
                Prediction(path, [self.classes[i] for i in order], ranked, None, float(1 - ranked[0] + ranked[1]))
            )
        return predictions

    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        from mmconsistent.data.submission import submission_names

        if format not in (None, "csv", "kaggle") or out.suffix.lower() != ".csv":
            raise UserError("A classifier writes a .csv file, in the format csv or kaggle.")
        if format == "kaggle":
            submission_names(images)
        refuse_unfit(out, "csv", self.classes, images)
        return format or "csv"

    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        from mmconsistent.data.submission import write_submission

        if format == "kaggle":
            chosen = np.array([np.array(self.classes) == prediction.names[0] for prediction in predictions])
            refuse_existing(out)
            write_submission(out, [prediction.path for prediction in predictions], chosen, self.predictor.label_numbers)
            return
        rows = ((relative_to_file(p.path, out), p.names[0], round(float(p.scores[0]), 5)) for p in predictions)
        write_csv(out, ("image", "label", "score"), rows)


def _read_under_ranges(path: str, min_long_side: int, ranges: Sequence[PixelRange]) -> list[np.ndarray]:
    return [read_image(path, min_long_side=min_long_side, pixel_range=pixel_range) for pixel_range in ranges]

"""Trained detectors and classifiers behind one interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import as_rgb, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.submission import submission_names, write_submission
from mmconsistent.data.writers import Part, refuse_existing, refuse_unfit, relative_to_file, write_csv, write_in_parts
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import BoxPredictor
from mmconsistent.inference.options import check_classifier_options
from mmconsistent.inference.prediction import Prediction
from mmconsistent.inference.squares import decoded_side
from mmconsistent.workflows import streaming
from mmconsistent.workflows.inputs import check_counts

IMAGES_PER_PART = 256


class Model(ABC):
    """What ``mmconsistent.load`` returns.

    Attributes:
        pixel_ranges: Those that it was trained with. Only an ensemble has more than one.
        read: Like ``prepare``, from a file. It holds no network, so that it can be sent to a worker process.
        identity: What it was loaded from, and with which options. An interrupted run continues only with the same.
    """

    predictor: Any
    classes: tuple[str, ...]
    pixel_ranges: Sequence[PixelRange]
    read: Callable[[str], Any]
    identity: Mapping[str, Any] = MappingProxyType({})

    def __call__(
        self, source: Any, threshold: float | None = None, device: str | int | None = None, **options: int
    ) -> Any:
        """A ``Prediction`` for one image, and a list of them for a list. Anything else is as in ``stream``.

        An image is a path, a PIL image, or a grey or RGB array, (H, W) or (H, W, 3).
        """
        predictions = self.stream(source, threshold, device, **options)
        if streaming.is_one_image(source):
            return next(predictions)
        return list(predictions) if isinstance(source, list | tuple | np.ndarray) else predictions

    def stream(
        self,
        source: Any,
        threshold: float | None = None,
        device: str | int | None = None,
        *,
        every: int = 1,
        batch_size: int = 8,
    ) -> Iterator[Prediction]:
        """A prediction for each image of a folder, a video or any iterable, as it is read. Nothing is written.

        Args:
            threshold: For a detector, one score threshold for this call.
            device: Where the model moves to, and then stays.
            every: Takes every n-th frame of a video.
        """
        check_counts(every, batch_size)
        if device is not None:
            self.predictor.to(device)
        return streaming.stream(self if threshold is None else self._at(threshold), source, every, batch_size)

    def __repr__(self) -> str:
        names = ", ".join(self.classes[:10]) + (", ..." if len(self.classes) > 10 else "")
        return f"<{type(self).__name__} of {len(self.classes)} classes: {names}>"

    @property
    def runs_in_torch(self) -> bool:
        return not hasattr(self.predictor, "runtime")

    def prepare(self, image: np.ndarray) -> Any:
        """What ``predict_prepared`` takes for an array. Deep values are read as those of a file are."""
        return self.prepare_pixels(*(as_rgb(image, pixel_range) for pixel_range in self.pixel_ranges))

    @abstractmethod
    def prepare_pixels(self, *versions: np.ndarray) -> Any:
        """From uint8 RGB, under each of the ``pixel_ranges``."""

    @abstractmethod
    def _at(self, threshold: float) -> "Model": ...

    @abstractmethod
    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]: ...

    @abstractmethod
    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        """The format that ``out`` is written in. Raises UserError unless it suits the name, model and images."""

    @abstractmethod
    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        """It may go through the predictions several times, and never holds them all."""

    def _prediction(
        self, path: str, labels: np.ndarray, scores: np.ndarray, boxes: np.ndarray | None, uncertainty: float
    ) -> Prediction:
        names = [self.classes[label] for label in labels.tolist()]
        return Prediction(path, names, scores, boxes, uncertainty, class_ids=labels, pixel_range=self.pixel_ranges[0])


class DetectionModel(Model):
    def __init__(self, predictor: BoxPredictor) -> None:
        self.predictor, self.classes = predictor, predictor.classes
        self.pixel_ranges, self.read = [predictor.framing.pixel_range], predictor.framing.read

    def prepare_pixels(self, *versions: np.ndarray) -> Any:
        return self.predictor.prepare(versions[0])

    def _at(self, threshold: float) -> Model:
        other = copy.copy(self)
        other.predictor = self.predictor.with_threshold(threshold)
        return other

    def predict_prepared(self, prepared: Mapping[str, Any]) -> list[Prediction]:
        return [
            self._prediction(path, found.labels, found.scores, found.boxes, found.uncertainty)
            for path, found in zip(prepared, self.predictor.detect(list(prepared.values())), strict=True)
        ]

    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        format = format or ("csv" if out.suffix.lower() == ".csv" else "coco")
        refuse_unfit(out, format, self.classes, images)
        return format

    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        write_in_parts(partial(self._parts, predictions), out, format, input_root=input_root)

    def _parts(self, predictions: Iterable[Prediction]) -> Iterator[Part]:
        remaining, first_id = iter(predictions), 1
        while part := list(islice(remaining, IMAGES_PER_PART)):
            detections = DetectionSet.build(
                classes=self.classes,
                paths=[prediction.path for prediction in part],
                sizes=[prediction.size for prediction in part],
                owners=np.repeat(np.arange(len(part)), [len(prediction.names) for prediction in part]),
                boxes=np.concatenate([prediction.boxes for prediction in part if prediction.boxes is not None]),
                labels=np.concatenate([prediction.class_ids for prediction in part]),
                image_ids=first_id + np.arange(len(part)),
            )
            first_id += len(part)
            yield detections, np.concatenate([prediction.scores for prediction in part])


class ClassificationModel(Model):
    """A prepared image is its pixels under each of the ``pixel_ranges``."""

    def __init__(self, predictor: Any) -> None:
        """``predictor`` has the interface of ``ClassifierPredictor``."""
        self.predictor, self.classes, self.pixel_ranges = predictor, predictor.classes, predictor.pixel_ranges
        self.read = partial(
            _read_under_ranges, min_long_side=decoded_side(predictor.image_size), ranges=self.pixel_ranges
        )

    def prepare_pixels(self, *versions: np.ndarray) -> list[np.ndarray]:
        return list(versions)

    def _at(self, threshold: float) -> Model:
        check_classifier_options(threshold)
        return self

    def predict_prepared(self, prepared: Mapping[str, list[np.ndarray]]) -> list[Prediction]:
        predictions = []
        per_range = zip(*prepared.values(), strict=True)
        for path, probabilities in zip(prepared, self.predictor.probabilities(*per_range), strict=True):
            order = np.argsort(-probabilities, kind="stable")
            ranked = probabilities[order]
            predictions.append(self._prediction(path, order, ranked, None, float(1 - ranked[0] + ranked[1])))
        return predictions

    def choose_format(self, out: Path, format: str | None, images: Sequence[str]) -> str:
        if format not in (None, "csv", "kaggle") or out.suffix.lower() != ".csv":
            raise UserError("A classifier writes a .csv file, in the format csv or kaggle.")
        if format == "kaggle":
            submission_names(images)
        refuse_unfit(out, "csv", self.classes, images)
        return format or "csv"

    def write(self, predictions: Iterable[Prediction], out: Path, format: str, input_root: Path) -> None:
        if format == "kaggle":
            chosen = np.array([np.array(self.classes) == prediction.names[0] for prediction in predictions])
            refuse_existing(out)
            write_submission(out, [prediction.path for prediction in predictions], chosen, self.predictor.label_numbers)
            return
        rows = ((relative_to_file(p.path, out), p.names[0], round(float(p.scores[0]), 5)) for p in predictions)
        write_csv(out, ("image", "label", "score"), rows)


def _read_under_ranges(path: str, min_long_side: int, ranges: Sequence[PixelRange]) -> list[np.ndarray]:
    return [read_image(path, min_long_side=min_long_side, pixel_range=pixel_range) for pixel_range in ranges]

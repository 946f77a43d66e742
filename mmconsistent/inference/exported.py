"""The files that ``export`` wrote, as detectors and classifiers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmconsistent.data.images import StrPath
from mmconsistent.data.pixel_range import BY_DEPTH
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import BoxPredictor
from mmconsistent.inference.cutting import ArrayCutting, ArrayView
from mmconsistent.inference.merging import Found, join_views
from mmconsistent.inference.options import check_classifier_options, check_detector_options
from mmconsistent.inference.runtime import Runtime
from mmconsistent.inference.squares import resize_square


def is_exported(model: StrPath) -> bool:
    return Path(model).suffix.lower() in (".onnx", ".xml") and not Path(model).is_dir()


def open_runtime(model: StrPath, device: str | int | None = None) -> Runtime:
    if not (path := Path(model)).is_file():
        raise UserError(f"There is no {path}.")
    if path.suffix.lower() == ".xml":
        from mmconsistent.inference.openvino_runtime import OpenVINORuntime

        return OpenVINORuntime(path, device)
    from mmconsistent.inference.onnx_runtime import OnnxRuntime

    return OnnxRuntime(path, device)


def exported_predictor(
    runtime: Runtime, threshold: float | None = None, flips: bool = False, image_size: int | None = None
) -> "ExportedDetector | ExportedClassifier":
    if runtime.facts["task"] == "detection":
        check_detector_options(threshold, image_size, flips=flips)
        return ExportedDetector(runtime, threshold, image_size)
    check_classifier_options(threshold, image_size)
    return ExportedClassifier(runtime, flips)


class ExportedDetector(BoxPredictor):
    """The defaults of the facts are for files of earlier releases."""

    def __init__(self, runtime: Runtime, threshold: float | None = None, image_size: int | None = None) -> None:
        self.runtime, facts = runtime, runtime.facts
        self.classes, self.thresholds = tuple(facts["classes"]), np.array(facts["thresholds"])
        self.min_score, self.max_boxes = facts.get("score_threshold", 0.0), facts.get("max_boxes", 100)
        sides = facts["long_side"], facts["short_side"]
        self.framing = ArrayCutting(*sides, facts.get("pixel_range", BY_DEPTH), facts.get("tiling", 1.0))
        if image_size:
            _check_size(runtime, image_size)
            self.framing = self.framing.resized(image_size)
        if threshold is not None:
            self.set_threshold(threshold)

    def set_threshold(self, threshold: float) -> None:
        if 0 <= threshold < (lowest := self.runtime.facts.get("lowest_score", 0)):
            raise UserError(f"{self.runtime.path} keeps no box under {lowest:g}, so the threshold cannot be lower.")
        super().set_threshold(threshold)

    def to(self, device: str | int | None) -> None:
        self.runtime.to(device)

    def find(self, images: Sequence[Sequence[ArrayView]]) -> list[Found]:
        min_side = self.runtime.facts.get("min_box_side", 0)
        return [join_views(views, list(map(self._look, views)), min_side, self.max_boxes) for views in images]

    def network_input(self, view: ArrayView) -> np.ndarray:
        """The view's image, padded as the network would pad it, so that a runtime meets few shapes."""
        divisor, own = self.runtime.fixed_side or self.runtime.facts.get("size_divisor", 1), view.image.shape[1:]
        if (size := tuple(-(-side // divisor) * divisor for side in own)) == own:
            return view.image
        image = np.empty((3, *size), np.float32)
        image[:] = np.reshape(self.runtime.facts.get("pad_colour", (0, 0, 0)), (3, 1, 1))
        image[:, : own[0], : own[1]] = view.image
        return image

    def _look(self, view: ArrayView) -> Found:
        found = Found(*self.runtime.run(self.network_input(view), Found._fields))
        return found.take(found.scores > self.min_score)


class ExportedClassifier:
    """It has the interface of ``ClassifierPredictor``."""

    def __init__(self, runtime: Runtime, flips: bool = False, image_size: int | None = None) -> None:
        self.runtime, self.flips, facts = runtime, flips, runtime.facts
        self.classes, self.image_size = tuple(facts["classes"]), image_size or facts["image_size"]
        self.pixel_ranges = [facts.get("pixel_range", BY_DEPTH)]
        self.label_numbers = facts.get("label_numbers", list(range(len(self.classes))))
        _check_size(runtime, self.image_size)

    def to(self, device: str | int | None) -> None:
        self.runtime.to(device)

    def probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """(N, C) for uint8 RGB images of any sizes."""
        rows = []
        for square in (resize_square(image, self.image_size).transpose(2, 0, 1) for image in images):
            views = (square, square[..., ::-1]) if self.flips else (square,)
            rows.append(np.mean([self.runtime.run(view, ["probabilities"])[0] for view in views], axis=0))
        return np.array(rows, np.float32).reshape(-1, len(self.classes))


def _check_size(runtime: Runtime, image_size: int) -> None:
    if runtime.fixed_side not in (None, image_size):
        raise UserError(f"{runtime.path} takes images of {runtime.fixed_side} pixels only, not of {image_size}.")
